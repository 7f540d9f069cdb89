"""What `package` writes, and what it refuses."""

import dataclasses
import json
import re
import shutil

import huggingface_hub
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers as tf
from helpers import answer, assert_close, assert_refused, cli, contents, export_json
from hub_sources import CPU, TEXT, TEXTS, edited
from markdown_it import MarkdownIt
from sentence_transformers import SentenceTransformer

import export_model
from export_model.hub import graphs, optimum, sentence_transformers, transformers_js
from export_model.hub.exports import open_exports
from export_model.report import Port


def test_the_layout_has_the_usual_names_and_nothing_private(export, source, tmp_path):
    result = export_json(
        "package", export("mean", "--int8"), export("mean"), "-o", tmp_path / "repo"
    )
    files = {name.as_posix(): data for name, data in contents(tmp_path / "repo").items()}
    graph_files = ["model.onnx", "model_quantized.onnx"]
    assert files.keys() == {
        *("README.md", "LICENSE", "export_model.json", "config.json", "tokenizer.json"),
        *("tokenizer_config.json", "modules.json", "sentence_bert_config.json"),
        *("config_sentence_transformers.json", "1_Pooling/config.json"),
        *(f"onnx/{name}{end}" for name in graph_files for end in ("", "_data")),
    }
    assert [name for name, data in files.items() if b"private-folder" in data] == []
    assert json.loads(files["export_model.json"]) | {"folder": result["folder"]} == result
    assert json.loads(files["config.json"])["transformers.js_config"] == {
        "dtype": "fp32",
        "use_external_data_format": dict.fromkeys(graph_files, 1),
    }
    card = huggingface_hub.RepoCard(files["README.md"].decode())
    assert card.data["license"] == "apache-2.0" and "base_model" not in card.data
    assert card.data["pipeline_tag"] == "sentence-similarity"
    for each in result["exports"]:
        assert each["packaged_verdict"].startswith("Passed")
        assert f"| {each['precision']} | {each['verdict'][:30]}" in card.text
    assert "| sequence | at most 96 |" in card.text
    original = SentenceTransformer(str(source("mean")), device="cpu")
    tokens = tf.AutoTokenizer.from_pretrained(tmp_path / "repo")(TEXTS, padding=True)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    states = answer(tmp_path / "repo/onnx/model.onnx", *map(tokens.get, names))
    assert_close(states[1], original.encode(TEXTS[1], output_value="token_embeddings"), 1e-4)


def test_a_package_is_replaced_unless_that_would_lose_something(export, repository, tmp_path):
    output = shutil.copytree(repository("mean"), tmp_path / "repo")
    for name in (".git/HEAD", "README.md", "onnx/theirs.onnx"):
        copy = shutil.copytree(output, tmp_path / "copy")
        (copy / name).parent.mkdir(exist_ok=True)
        with (copy / name).open("a") as file:
            file.write("mine")
        before = contents(copy)
        result = cli("package", export("mean"), "-o", copy)
        assert_refused(result, name.removesuffix("/HEAD"), "Nothing was changed")
        assert contents(copy) == before
        shutil.rmtree(copy)
    for folder in (export("mean"), export("mean") / "repo"):
        assert_refused(cli("package", export("mean"), "-o", folder), "is inside, the export")
    assert_refused(cli("package", export("mean"), "-o", export("mean", "--int8")), "did not write")
    export_model.package(str(export("mean", "--int8")), output)
    assert [path.name for path in output.glob("onnx/*.onnx")] == ["model_quantized.onnx"]
    assert '"dtype": "q8"' in (output / "config.json").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["repo"]


def test_a_wrong_edit_fails_and_leaves_the_earlier_package(
    export, repository, tmp_path, monkeypatch
):
    """The kernel's own rotation is wrong for a padded batch once it has lost its token counts."""
    output = shutil.copytree(repository("mean"), tmp_path / "repo")
    monkeypatch.setattr(graphs, "_unfuse_rotary_embedding", lambda node: None)
    result = cli("package", export("llama", *CPU), "-o", output)
    assert_refused(result, "Validation failed", "Nothing was packaged", status=1)
    assert contents(output) == contents(repository("mean"))


def test_exports_that_do_not_belong_together_are_refused(export, small_export, tmp_path):
    folder, int8 = export("mean"), export("mean", "--int8")
    report = export_model.read_report(int8)
    revised = dataclasses.replace(report.source, revision="abc")
    failed = dataclasses.replace(report.validation, passed=False)
    damaged = shutil.copytree(int8, tmp_path / "damaged")
    (damaged / "tokenizer.json").write_text("{}")
    for other, phrase, status in [
        (folder, "are both fp32", 2),
        (export("llama", *CPU), "one is of mean, and the other of llama", 2),
        (edited(int8, tmp_path / "a", source=revised), "revision", 2),
        (edited(int8, tmp_path / "b", {"config.json": {"x": 1}}), "their config.json differs", 2),
        (edited(int8, tmp_path / "c", validation=failed), "failed its validation", 1),
        (edited(int8, tmp_path / "d", validation=None), "was not validated", 2),
        (edited(int8, tmp_path / "e", source_sha256=None), "did not record which weights", 2),
        (damaged, "changed since they were validated: tokenizer.json", 2),
        (small_export, "of the kind module", 2),
        (tmp_path / "absent", "There is no folder", 2),
    ]:
        assert_refused(
            cli("package", folder, other, "-o", tmp_path / "repo"), phrase, status=status
        )
    assert not (tmp_path / "repo").exists()


@pytest.mark.slow
def test_a_folder_that_was_trained_further_is_another_model(export, source, tmp_path):
    """The change is far below what int8 allows, and neither the name nor a config shows it."""
    later = shutil.copytree(source("mean"), tmp_path / "mean")
    model = tf.BertModel.from_pretrained(later)
    model.embeddings.word_embeddings.weight.data += torch.randn(260, 32) / 500
    model.save_pretrained(later)
    export_json("transformers", "--model", later, "--fp16", "--provider=cpu", "-o", tmp_path / "b")
    result = cli("package", export("mean"), tmp_path / "b", "-o", tmp_path / "repo")
    assert_refused(result, "weights changed between them")


@pytest.mark.parametrize(
    ("files", "fields", "phrase"),
    [
        ({}, {"optimize_for": "cuda"}, "it is built for cuda"),
        ({}, {"scheme": "bf16"}, "has no file name"),
        ({}, {"task": "depth-estimation"}, "depth-estimation, which cannot be packaged"),
        ({}, {"outputs": [], "source_outputs": ["x"]}, "reads the output 'last_hidden_state'"),
        ({}, {"outputs": [Port("last_hidden_state", "float32", [])]}, "'sentence_embedding'"),
        ({"config.json": {"model_type": "t5"}}, {}, "needs more than one graph"),
        ({"config.json": {"model_type": "x"}}, {"task": "fill-mask"}, "no fill-mask model of the"),
        ({"sentence_bert_config.json": {"processing_kwargs": {"a": 1}}}, {}, "processing_kwargs"),
    ],
)
def test_a_model_that_transformers_js_lacks_is_refused(export, tmp_path, files, fields, phrase):
    folder = edited(export("mean"), tmp_path / "export", files, **fields)
    assert_refused(cli("package", folder, "-o", tmp_path / "repo"), phrase)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("[batch, n] input_ids", "[1, n] input_ids", "shape of 'input_ids' is fixed"),
        ("[batch, n] input_ids", "[batch, 128] input_ids", "shape of 'input_ids' is fixed"),
        ("input_ids", "bbox", "no value for the input 'bbox'"),
        ("float[", "float16[", "'y' is float16"),
        ("float[", "double[", "no float64"),
        ("Cast", "com.microsoft.NhwcConv", "no CPU kernel for com.microsoft.NhwcConv"),
        ('"": 20', '"": 27', "opsets up to 26"),
        ("ir_version: 10", "ir_version: 14", "IR versions up to 13"),
    ],
)
def test_a_graph_that_transformers_js_cannot_run_is_refused(export, old, new, phrase):
    text = '<ir_version: 10, opset_import: ["": 20]> g (int64[batch, n] input_ids) => (float[batch, n] y) { y = Cast<to = 1>(input_ids) }'
    (opened,) = open_exports([export("mean")])
    transformers_js.require_graphs(opened, {"model.onnx": ir.from_onnx_text(text)})
    model = ir.from_onnx_text(text.replace(old, new))
    with pytest.raises(export_model.InputError, match=phrase):
        transformers_js.require_graphs(opened, {"model.onnx": model})


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]}, "another order"),
        ("1_Pooling/config.json", {"use_residual": True}, "use_residual"),
        (
            "1_Pooling/config.json",
            {"module_input_name": "token_embeddings"},
            "only to the sentence",
        ),
    ],
)
def test_a_setting_that_version_5_would_lose_is_kept_and_named(
    export, tmp_path, name, changes, phrase
):
    (opened,) = open_exports([edited(export("mean"), tmp_path / "export", {name: changes})])
    assert phrase in sentence_transformers.why_unsupported(opened)
    assert sentence_transformers.version_5_configs(opened) == {}


def test_a_client_that_cannot_run_it_is_named_and_gets_no_code(export, tmp_path):
    changes = {"config.json": {"hidden_size": 32}}
    folder = edited(export("llama", *CPU), tmp_path / "export", changes)
    result = cli("package", folder, "-o", tmp_path / "repo")
    card = (tmp_path / "repo" / "README.md").read_text()
    assert "a head's size" in result.stdout and "a head's size" in card and "```python" not in card
    assert "licence is unknown" in result.stdout and "Unknown" in card
    assert "needs a batch size of 1, or one new token" in card and "| batch_size |" in card
    export_json("package", folder, "--license", "mit", "-o", tmp_path / "repo")
    assert huggingface_hub.RepoCard.load(tmp_path / "repo" / "README.md").data["license"] == "mit"


@pytest.mark.parametrize(
    ("model_type", "phrase"), [("nanochat", "needs transformers 4"), ("olmo", "key-value heads")]
)
def test_a_model_type_that_optimum_cannot_run(export, tmp_path, model_type, phrase):
    changes = {"config.json": {"model_type": model_type}}
    (opened,) = open_exports([edited(export("llama", *CPU), tmp_path / "export", changes)])
    assert phrase in optimum.why_unsupported(opened)


def test_token_types_that_transformers_js_would_drop_are_refused(export, tmp_path):
    """A single text's are all zero, so only a task that takes pairs is affected."""
    generic = {"tokenizer_config.json": {"tokenizer_class": "TokenizersBackend"}}
    pairs = edited(export("reranker"), tmp_path / "pairs", generic)
    assert_refused(cli("package", pairs, "-o", tmp_path / "repo"), "zeros as token_type_ids")
    transformers_js.require_model(*open_exports([edited(export("mean"), tmp_path / "a", generic)]))


def test_text_from_a_checkpoint_stays_text_in_the_card(export, tmp_path):
    text = (
        'a"\n---\nb: [x](y) <img src=x> *b* `c` | _d_ &amp; \\ \u2028 \U0001f600 http://e.invalid'
    )
    source = export_model.read_report(export("mean")).source
    source = dataclasses.replace(source, name=text, revision="abc", license={"license": text})
    export_model.package([edited(export("mean"), tmp_path / "a", source=source)], tmp_path / "repo")
    card = huggingface_hub.RepoCard((tmp_path / "repo" / "README.md").read_text("utf-8"))
    shown = text.replace("\n", "\\n").replace("\u2028", "\\u2028")
    assert card.data["license"] == card.data["base_model"] == shown
    tokens = MarkdownIt().enable("table").parse(card.text)
    cells = [token.children for token in tokens if token.children and "img" in token.content]
    assert [[(x.type, x.content.removesuffix(" in ONNX")) for x in cell] for cell in cells] == [
        [("text", shown)]
    ] * 3


@pytest.mark.slow
def test_a_merged_decoder_has_the_clients_interface_and_keeps_its_domain(export, repository):
    folder = repository("bart") / "onnx"
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        onnx.checker.check_model(folder / name, full_check=True)
    graph = ir.load(folder / "decoder_model_merged.onnx").graph
    cache = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    assert [value.name for value in graph.inputs] == [
        *("input_ids", "encoder_attention_mask", "encoder_hidden_states", "use_cache_branch"),
        *(f"past_key_values.{name}" for name in cache),
    ]
    assert [value.name for value in graph.outputs] == ["logits", *(f"present.{x}" for x in cache)]
    assert {value.shape[0].value for value in graph.inputs[4:]} == {"batch_size"}
    for packaged, own in [("encoder_model", "encoder/model"), ("decoder_model_merged", "model")]:
        paths = folder / f"{packaged}.onnx", export("bart", *TEXT) / f"{own}.onnx"
        kept, wanted = (re.findall(b'Requires: [^"]+', path.read_bytes()) for path in paths)
        assert kept == wanted != []
    one_token = np.ones((1, 1), np.int64)
    assert answer(folder / "encoder_model.onnx", one_token, one_token) == "Requires: sequence >= 2"
