"""`validate --inputs`: an export against its source model, on the user's data."""

import dataclasses
import json
import shutil

import huggingface_hub
import numpy as np
import onnx_ir as ir
import pytest
import tiny_transformers
import torch
import transformers as tf
from helpers import assert_refused, cli, edit_json, export_json, parse, snr

import export_model
from export_model.data.items import Item, Modality
from export_model.folder.reports import write_report
from export_model.report import Check, Comparison
from export_model.report.notes import collecting_notes
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import DEFAULT_LIMITS
from export_model.workflow.user_data import comparison, labels

TEXTS = ["I loved it.", "never again", "so-so", "Что это?", "a Zebra\x1b[2J\nran", "fine " * 40]
NAMES = list(tiny_transformers.LABELS)


def save_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def texts(tmp_path):
    return save_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def classifier(tiny_export):
    return tiny_export("classifier")[:2]


def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / f"{folder.name}-copy")


def with_wrong_embedding(folder, tmp_path, letter="Z"):
    """Copy an export as if it had been written with one token's embedding wrong."""
    folder = copy(folder, tmp_path)
    tensors = (x.const_value for x in ir.load(folder / "model.onnx").graph.initializers.values())
    table = next(x for x in tensors if tuple(x.shape) == (260, 32))
    rows = np.memmap(folder / "model.onnx.data", np.float32, "r+", table.offset, (260, 32))
    rows[tiny_transformers.tokenizer().convert_tokens_to_ids(letter)] *= -1
    rows.flush()
    write_report(folder, export_model.read_report(folder))
    return folder


def test_pairs_and_labels_give_the_accuracy_of_transformers_pipeline(classifier, tmp_path):
    source, folder = classifier
    rows = [
        {"text": text, "label": [0, NAMES[1], "ENTAILMENT", 1.0][i % 4]}
        for i, text in enumerate(TEXTS)
    ]
    rows[1]["text_pair"] = "or so"
    file = save_rows(tmp_path / "a.jsonl", [*rows, {"text": "no label"}, rows[0]])
    result = export_json("validate", folder, "--inputs", file, "--model", source)["validation"]
    items = sorted(result["items"], key=lambda item: item["line"])
    assert [item["text"] for item in items] == [*TEXTS, "no label", TEXTS[0]]
    assert [item["line"] for item in items if item["truncated"]] == [6]
    classify = tf.pipeline("text-classification", str(source))
    inputs = [{k: x for k, x in row.items() if k != "label"} for row in [*rows, rows[0]]]
    predicted = [x["label"] for x in classify(inputs, truncation=True, max_length=96)]
    labelled = [item for item in items if item["label"]]
    assert [item["source_label"] for item in labelled] == predicted
    share = np.mean([a == NAMES[b] for a, b in zip(predicted, [0, 1, 0, 1, 0, 1, 0], strict=True)])
    assert result["accuracy"] == {"labelled": 7, "source": share, "exported": share, "changed": 0}


def test_one_wrong_item_fails_and_comes_first(classifier, tmp_path, monkeypatch):
    source, folder = classifier[0], with_wrong_embedding(classifier[1], tmp_path)
    rows = [{"text": f"plain {index}"} for index in range(40)]
    file = save_rows(tmp_path / "a.jsonl", [*rows[:30], {"text": TEXTS[4]}, *rows[30:]])
    monkeypatch.setattr(comparison, "_ROUND_BYTES", 2000)
    result = cli("validate", folder, "--inputs", file, "--model", source)
    assert_refused(result, "a.jsonl, line 31", status=1)
    assert "Failed: 40 of 41 items passed" in result.stdout
    assert r"'a Zebra\x1b[2J\nran'" in result.stdout and "\x1b" not in result.output
    with pytest.raises(export_model.ValidationError) as error:
        export_model.validate(folder, samples=file, model=source)
    worst, *others = error.value.report.validation.items
    assert (worst.line, worst.text, worst.status) == (31, TEXTS[4], "failed")
    assert {item.status for item in others} == {"passed"}


def test_the_exports_accuracy_is_its_own(classifier, tmp_path):
    source, folder = classifier[0], copy(classifier[1], tmp_path)
    model = ir.load(folder / "model.onnx")
    logits = model.graph.outputs[0]
    negated = ir.node("Neg", [logits])
    model.graph.append(negated)
    logits.name, model.graph.outputs[0] = "unused", negated.outputs[0]
    negated.outputs[0].name, negated.outputs[0].type = "logits", logits.type
    (folder / "model.onnx").write_bytes(ir.to_proto(model).SerializeToString())
    classify = tf.pipeline("text-classification", str(source))
    rows = [{"text": text, "label": classify(text)[0]["label"]} for text in TEXTS[:4]]
    file = save_rows(tmp_path / "a.jsonl", rows)
    result = cli("validate", folder, "--inputs", file, "--model", source, "--json")
    assert_refused(result, "checksums: model.onnx", status=1)
    accuracy = json.loads(result.stdout)["validation"]["accuracy"]
    assert accuracy == {"labelled": 4, "source": 1, "exported": 0, "changed": 4}


def test_an_item_outside_the_domain_is_reported_and_fails(classifier, texts, tmp_path):
    source, folder = classifier[0], copy(classifier[1], tmp_path)
    edit_json(folder / "report.json", axis_rules={"sequence": {"limit": 50}})
    result = cli("validate", folder, "--inputs", texts, "--model", source)
    assert_refused(result, "line 6 is outside the export's domain", "at most 50", status=1)
    assert "5 of 6 items passed, 1 outside the export's domain" in result.stdout


def test_only_the_model_that_was_exported_is_a_source(classifier, texts, tmp_path):
    source, folder = classifier

    def validate(model):
        return cli("validate", folder, "--inputs", texts, "--model", model)

    assert_refused(cli("validate", folder, "--inputs", texts), "does not say where", "--model")
    assert_refused(cli("validate", folder, "--model", source), "Add --inputs")
    other, model = copy(source, tmp_path), tf.BertForSequenceClassification.from_pretrained(source)
    (other / "model.safetensors").unlink()
    model.save_pretrained(other, max_shard_size="20kB")
    assert validate(other).exit_code == 0
    edit_json(other / "config.json", layer_norm_eps=0.1)
    assert_refused(validate(other), "is not the model", "on a saved sample")
    model.bert.embeddings.word_embeddings.weight.data[3] += 1  # a token that no sample has
    model.save_pretrained(other, max_shard_size="20kB")
    assert_refused(validate(other), "is not the model", "its weights differ")
    lower = shutil.copytree(source, tmp_path / "lower")
    edit_json(lower / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert_refused(validate(lower), "give different inputs", "line 1")


def test_a_report_cannot_name_code_to_run(classifier, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    folder, commit = copy(classifier[1], tmp_path), "0" * 40
    np.savez("a.npz", **np.load(folder / "reference" / "inputs_0.npz"))
    for kind, source, phrase in [
        ("FILE.py:FACTORY", {"name": "own.py:build", "revision": commit}, "does not say where"),
        ("transformers", {"name": "own.py:build", "revision": commit}, "not written by"),
        ("transformers", {"name": str(classifier[0]), "revision": commit}, "not written by"),
        (
            "transformers",
            {"name": "a/b", "revision": commit, "subfolder": "../c"},
            "not written by",
        ),
        ("custom.user_code:specify_factory", {"name": "own.py:build"}, "only by the pipeline's"),
    ]:
        edit_json(folder / "report.json", kind=kind, model="own.py:build", source=source)
        assert_refused(cli("validate", folder, "--inputs", "a.npz"), phrase)
    assert not (tmp_path / "ran").exists()


def test_a_report_names_a_hub_model_even_if_that_path_exists(
    classifier, texts, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "onnx" / "x").mkdir(parents=True)
    folder, commit, asked = copy(classifier[1], tmp_path), "0" * 40, []
    snapshot = shutil.copytree(classifier[0], tmp_path / commit)

    def download(hub_id, revision, **_):
        asked.append((hub_id, revision))
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    edit_json(folder / "report.json", source={"name": "onnx/x", "revision": commit})
    assert export_model.validate(folder, "cpu", samples=texts).validation.passed
    assert set(asked) == {("onnx/x", commit)}


def test_the_same_lora_is_required(classifier, texts, tmp_path):
    source, folder = classifier[0], copy(classifier[1], tmp_path)
    lora = {"file": "style.safetensors", "scale": 0.8, "sha256": "0" * 64}
    command = ("validate", folder, "--inputs", texts, "--model", source)
    assert_refused(cli(*command, "--lora", texts), "without a LoRA")
    edit_json(folder / "report.json", source={"name": "model", "loras": [lora]})
    assert_refused(cli(*command), "--lora style.safetensors:0.8")
    assert_refused(cli(*command, "--lora", f"{texts}:0.8"), "other LoRA files")


@pytest.mark.parametrize(
    ("names", "given", "expected"),
    [
        (["no", "yes"], ["YES", "0", "1.0", "false"], [1, 0, 1, 0]),
        (["1", "2", "3"], ["1", "3", "2.0"], [0, 2, 1]),
        (["1", "2", "3"], ["0", "1", "2"], [0, 1, 2]),
        (["1", "2", "3"], ["0", "3"], "line 1, has the label '0'"),
        (["no", "yes"], ["yes", "2"], "line 2, has the label '2'"),
    ],
)
def test_labels_are_names_or_ids(names, given, expected):
    items = {Item(Modality.TEXT, "a.csv", line): x for line, x in enumerate(given, 1)}
    if isinstance(expected, str):
        with pytest.raises(export_model.InputError, match=expected):
            labels._class_ids(items, names)
    else:
        assert list(labels._class_ids(items, names).values()) == expected


@pytest.mark.parametrize(
    ("given", "mapping"),
    [
        (["2", "1", "2.0"], ": 1 is '2 stars', 2 is '3 stars'."),
        (["1 star", "2"], ": 2 is '3 stars'."),
        (["1 star", "3 Stars"], None),
    ],
)
def test_a_note_says_which_class_each_id_was_taken_for(given, mapping):
    items = {Item(Modality.TEXT, "a.csv", line): x for line, x in enumerate(given, 1)}
    with collecting_notes() as notes:
        labels._class_ids(items, ["1 star", "2 stars", "3 stars"])
    assert [mapping in note for note in notes] == ([True] if mapping else [])


def test_many_short_texts_must_meet_the_limit_on_kl_together():
    """Each of these passes alone, since a text of 16 tokens may have four times the KL."""
    text = Comparison(
        "", "logits", None, None, True, agreeing=16, compared=16, kl=0.03, by_tokens=True
    )
    checker = comparison._GraphChecker(None, Criteria(tokens=DEFAULT_LIMITS), None)
    assert not checker._corpus_kl_failure(Check("cpu", "passed", comparisons=[text]))
    assert "0.03, above 0.01" in checker._corpus_kl_failure(
        Check("cpu", "passed", comparisons=[text] * 16)
    )
    repeats = [dataclasses.replace(text, in_place=True)] * 15
    assert not checker._corpus_kl_failure(Check("cpu", "passed", comparisons=[text, *repeats]))


def test_an_onnx_file_is_compared_on_arrays(tmp_path, texts):
    graph = "(float[batch,64] x) => (float[batch,64] y) { y = MatMul(x, w) }"
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((64, 64), np.float32), rng.standard_normal((3, 64), np.float32)
    ir.save(parse(graph, w=weight), tmp_path / "a.onnx")
    ir.save(parse(graph, w=weight + 1e-6), tmp_path / "b.onnx")
    folder = export_model.optimize(tmp_path / "a.onnx", tmp_path / "out", fp16=True).folder
    np.save(tmp_path / "x.npy", x)
    report = export_model.validate(
        folder, "cpu", samples=[tmp_path / "x.npy", x], model=tmp_path / "a.onnx"
    )
    assert {item.file for item in report.validation.items} == {str(tmp_path / "x.npy"), "sample 2"}
    measured = snr(export_model.load(folder)(x=x)["y"], x @ weight)
    assert report.validation.checks[0].comparisons[0].snr == pytest.approx(measured, abs=0.5)
    for model, given, phrase in [
        (tmp_path / "b.onnx", tmp_path / "x.npy", "its weights differ"),
        (folder, tmp_path / "x.npy", "the export itself"),
        (tmp_path / "a.onnx", texts, "none of this model's inputs"),
    ]:
        assert_refused(cli("validate", folder, "--inputs", given, "--model", model), phrase)


def test_an_export_says_how_to_share_it_without_the_users_data(classifier, tmp_path):
    graph, x = "(float[2,8] x) => (float[2,8] y) { y = Neg(x) }", np.full((2, 8), 0.8125, "f")
    ir.save(parse(graph), tmp_path / "a.onnx")
    report = export_model.optimize(tmp_path / "a.onnx", tmp_path / "out", samples=[x])
    assert "leave out every reference/, report.json and report.html" in report.notes[-1]
    assert not any("reference/" in note for note in export_model.read_report(classifier[1]).notes)
    assert np.array_equal(np.load(report.folder / "reference" / "inputs_0.npz")["x"], x)
    private = shutil.ignore_patterns("reference", "report.*")
    shared = shutil.copytree(report.folder, tmp_path / "shared", ignore=private)
    assert np.array_equal(export_model.load(shared / "model.onnx")(x=x)["y"], -x)


def test_the_users_module_is_recognized_by_its_outputs(tmp_path):
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()), torch.randn(2, 8)
    export_model.export(module, (x,), tmp_path / "out")
    with pytest.raises(export_model.ValidationError) as error:
        export_model.validate(tmp_path / "out", samples=[x + 1, torch.randn(3, 8)], model=module)
    items = error.value.report.validation.items
    assert [(x.file, x.status) for x in items] == [
        ("sample 2", "outside domain"),
        ("sample 1", "passed"),
    ]
    assert module.training
    module[0].bias.data += 0.1
    with pytest.raises(export_model.InputError, match="is not the model"):
        export_model.validate(tmp_path / "out", samples=[x], model=(module, (x,)))
