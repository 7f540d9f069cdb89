"""Sentence embeddings against sentence-transformers' own `encode`."""

import ast
import collections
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
from export_model.folder.reports import write_report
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


HARD_TEXTS = [*TEXTS, "", "  spaces around  ", "Ça coûte 5 €, 你好 🙂", "[SEP] inside", "UPPER"]
SAME_GRAPH = {
    "as exported": {},
    "left": {"tokenizer_config.json": {"truncation_side": "left", "padding_side": "left"}},
    "length": {TRANSFORMER: {"max_seq_length": 20}},
    "tokenizer's length": {
        TRANSFORMER: {"tokenizer_args": {"model_max_length": 12}, "max_seq_length": 40}
    },
    "processing": {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 19}}}},
    "split special tokens": {"tokenizer_config.json": {"split_special_tokens": True}},
    "cased": {TRANSFORMER: {"do_lower_case": False}},
}


def with_files_of(source, folder, copy):
    """Return a copy of an export, with the files that `source` would get beside the same graph."""
    shutil.copytree(folder, copy)
    for name, content in specify(Request("transformers", str(source))).files.items():
        (copy / name).write_bytes(content.encode() if isinstance(content, str) else content)
    write_report(copy, export_model.read_report(copy))
    return copy


@pytest.mark.parametrize("case", SAME_GRAPH)
def test_the_embedder_equals_encode(export, tmp_path, case):
    source = shutil.copytree(export[1], tmp_path / "source")
    for name, changes in SAME_GRAPH[case].items():
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | changes))
    ours = export_model.Embedder(with_files_of(source, export[2], tmp_path / "out"))
    theirs = SentenceTransformer(str(source), device="cpu")
    for options in ({}, {"batch_size": 3, "prompt_name": "query"}, {"prompt": "Say: "}):
        actual, expected = ours.encode(HARD_TEXTS, **options), theirs.encode(HARD_TEXTS, **options)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_embedder_follows_transformers_where_that_ignores_the_tokenizer_file(export, tmp_path):
    source = shutil.copytree(export[1], tmp_path / "source")
    stale = json.loads((source / "tokenizer.json").read_text()) | {"pre_tokenizer": None}
    (source / "tokenizer.json").write_text(json.dumps(stale))
    folder = with_files_of(source, export[2], tmp_path / "out")
    assert json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]
    expected = SentenceTransformer(str(source), device="cpu").encode(HARD_TEXTS)
    np.testing.assert_allclose(
        export_model.Embedder(folder).encode(HARD_TEXTS), expected, atol=1e-5
    )
    shutil.copy(source / "tokenizer.json", folder)
    with pytest.raises(export_model.InputError, match="has changed since the export"):
        export_model.Embedder(folder)


@pytest.mark.parametrize("load", [export_model.Embedder, export_model.load_pipeline])
def test_a_default_prompt_that_the_graph_does_not_have_is_refused(export, tmp_path, load):
    path = shutil.copytree(export[2], tmp_path / "out") / MODEL
    path.write_text(json.dumps(json.loads(path.read_text()) | {"default_prompt_name": "document"}))
    with pytest.raises(export_model.InputError, match="default prompt built in"):
        load(path.parent)


def test_the_embedder_takes_one_text_or_none_and_refuses_the_rest(export):
    theirs, _, folder = export
    ours = export_model.Embedder(folder)
    np.testing.assert_allclose(ours.encode(TEXTS[0]), theirs.encode(TEXTS[0]), atol=1e-5)
    assert ours.encode([]).shape == (0, 8)
    assert np.array_equal(ours.encode(np.array(TEXTS)), ours.encode(iter(TEXTS)))
    for phrase, call in {
        "leaves out the prompt": lambda: ours.encode("a", prompt_name="document"),
        "no prompt named": lambda: ours.encode("a", "other"),
        "Item 1 is a NoneType": lambda: ours.encode(["a", None]),
        "bytes is not a text": lambda: ours.encode(b"a"),
        "set has no order": lambda: ours.encode({"a", "b"}),
        "UserDict is not a text": lambda: ours.encode(collections.UserDict(text="a")),
        "is a table": lambda: ours.encode(type("Frame", (list,), {"columns": ["text"]})(["text"])),
        "lone surrogate": lambda: ours.encode("\udcff"),
        "batch_size is 0": lambda: ours.encode("a", batch_size=0),
        "max_length is 1": lambda: export_model.Embedder(folder, max_length=1),
        "not a text classifier": lambda: export_model.Classifier(folder),
    }.items():
        with pytest.raises(export_model.InputError, match=phrase):
            call()


@pytest.mark.slow
def test_the_embedder_applies_a_chat_template(tmp_path):
    source = saved(tmp_path, **CASES["chat"]())
    export_json("transformers", "--model", source, "--no-validate", "-o", tmp_path / "out")
    ours, theirs = export_model.Embedder(tmp_path / "out"), SentenceTransformer(str(source))
    for name in (None, "document"):
        expected = theirs.encode(HARD_TEXTS, prompt_name=name)
        np.testing.assert_allclose(ours.encode(HARD_TEXTS, name), expected, atol=1e-5)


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
