"""Sentence embeddings against sentence-transformers' own `encode`."""

import ast
import html
import json
import re
import shutil
import string

import numpy as np
import pytest
import tiny_transformers
import torch
import transformers as tf
from helpers import assert_refused, cli, export_json, snr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import export_model
from export_model.inference.transformers.loading import build_pipeline, proxy_model
from export_model.kinds import Request
from export_model.models.transformers.bundle import specify
from export_model.models.transformers.parity import TorchRunner

TASK = "feature-extraction"
TEXTS = ["I loved it.", "A Much longer text, which is cut at the model's own length. " * 4, "No"]
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
PROMPTS = {"prompts": {"query": "Ask: ", "document": "A passage: "}, "default_prompt_name": "query"}
POOLS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def cased_tokenizer():
    letters = [*string.ascii_letters, *(f"##{x}" for x in string.ascii_letters), *".,:"]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    return tf.BertTokenizer({x: i for i, x in enumerate(names)}, do_lower_case=False)


def saved(folder, layers=None, tokenizer=cased_tokenizer, edits=()):
    for part in (tiny_transformers.bert(), tokenizer()):
        part.save_pretrained(folder / "base")
    first = modules.Transformer(str(folder / "base"))
    model = SentenceTransformer(modules=[first, *(layers or [modules.Pooling(32)])], device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    for name, changes in dict(edits).items():
        path = folder / "model" / name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder / "model"


def on_tokens(cls, *sizes):
    return cls(*sizes, module_input_name="token_embeddings")


CASES = {
    "chat": lambda: {
        "tokenizer": lambda: tiny_transformers.tokenizer(chat_template=tiny_transformers.CHAT),
        "layers": [modules.Pooling(32, "lasttoken")],
        "edits": {MODEL: PROMPTS},
    },
    "tokenizer's length": lambda: {
        "edits": {TRANSFORMER: {"tokenizer_args": {"model_max_length": 12}, "max_seq_length": 40}}
    },
    "longer than the tokenizer's": lambda: {
        "edits": {
            "tokenizer_config.json": {"model_max_length": 30},
            TRANSFORMER: {"max_seq_length": 70},
        }
    },
    "no length": lambda: {"edits": {"tokenizer_config.json": {"model_max_length": 10**30}}},
    "processing": lambda: {
        "edits": {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 9}}}}
    },
    "on tokens": lambda: {
        "layers": [
            on_tokens(modules.Dense, 32, 16),
            on_tokens(modules.Normalize),
            modules.Pooling(16),
            on_tokens(modules.Normalize),
            modules.Dense(16, 8, use_residual=True),
        ]
    },
    "config names a head": lambda: {
        "edits": {"config.json": {"architectures": ["BertForMaskedLM"]}}
    },
}


@pytest.mark.parametrize("case", CASES)
def test_the_captured_function_and_the_text_settings_equal_encode(tmp_path, case):
    """Without the export itself, which validation compares with this function."""
    source = saved(tmp_path, **CASES[case]())
    spec, folder = specify(Request("transformers", str(source))), tmp_path / "out"
    for name, content in spec.files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    pipeline = build_pipeline(proxy_model(TorchRunner(spec), TASK, folder), TASK, folder)
    expected = SentenceTransformer(str(source), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(pipeline(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(pipeline(TEXTS, batch_size=3), expected, atol=1e-5)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("sentences")
    pooling = modules.Pooling(32, POOLS, include_prompt=False)
    edits = {MODEL: PROMPTS | {"truncate_dim": 8}, TRANSFORMER: {"do_lower_case": True}}
    source = saved(root, [pooling, modules.Dense(192, 24), modules.Normalize()], edits=edits)
    export_json("transformers", "--model", source, "-o", root / "out")
    return SentenceTransformer(str(source), device="cpu"), source, root / "out"


def test_the_pipeline_and_the_page_equal_encode(export, capsys):
    theirs, _, folder = export
    ours = export_model.load_pipeline(folder)
    np.testing.assert_allclose(ours(TEXTS, batch_size=2), theirs.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(
        ours("", prompt="Say: "), theirs.encode("", prompt="Say: "), atol=1e-5
    )
    with pytest.raises(export_model.InputError, match="leaves out the prompt"):
        ours("a", prompt_name="document")
    capsys.readouterr()
    page = (folder / "report.html").read_text()
    exec(html.unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1]), {"folder": folder})
    shown = ast.literal_eval(capsys.readouterr().out)
    np.testing.assert_allclose(shown, theirs.encode("I loved it."), atol=1e-5)


def test_the_saved_tokenizer_lowers_and_truncates_by_itself(export):
    theirs, _, folder = export
    texts = [f"Ask: {text}" for text in TEXTS]
    tokens = tf.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, truncation=True, return_tensors="np"
    )
    actual = export_model.load(folder)(dict(tokens))["sentence_embedding"]
    np.testing.assert_allclose(actual, theirs.encode(TEXTS), atol=1e-5)


def test_sentence_transformers_builds_the_same_model_from_the_folder(export, tmp_path):
    theirs, source, folder = export
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.copy(source / "model.safetensors", copy)
    actual = SentenceTransformer(str(copy), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(actual, theirs.encode(TEXTS), atol=1e-6)


@pytest.mark.parametrize(
    ("edits", "module", "cause"),
    [
        ({TRANSFORMER: {"config_args": {"is_decoder": True}}}, None, "is_decoder"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, None, "fill-mask"),
        ({}, "own_code.Pooling", "remote code"),
        ({}, "sentence_transformers.models.LSTM", "LSTM"),
    ],
)
def test_what_cannot_be_made_equal_is_refused(tmp_path, edits, module, cause):
    source = saved(tmp_path, edits=edits)
    steps = json.loads((source / "modules.json").read_text())
    steps[1]["type"] = module or steps[1]["type"]
    (source / "modules.json").write_text(json.dumps(steps))
    assert_refused(cli("transformers", "--model", source, "-o", tmp_path / "out"), cause)


@pytest.mark.slow
def test_the_pooled_output_alone_serves_the_pipeline(export, tmp_path):
    theirs, source, _ = export
    flags = "--outputs", "sentence_embedding", "--int8", "-o", tmp_path / "out"
    report = export_json("transformers", "--model", source, *flags)
    assert [port["name"] for port in report["outputs"]] == ["sentence_embedding"]
    assert "no 'last_hidden_state'" in " ".join(report["notes"])
    assert snr(export_model.load_pipeline(tmp_path / "out")(TEXTS), theirs.encode(TEXTS)) > 25
