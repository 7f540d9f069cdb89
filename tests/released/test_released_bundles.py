"""The quantized, transformers and recorded exports of release 0.1.0 must keep working."""

import diffusers
import numpy as np
import pytest
import torch
from helpers import assert_refused, cli, contents, export_json, snr
from PIL import Image
from stored_exports import STORED, assert_holds, copy_of, saved_report

import export_model

GRAPHS = {
    "classifier-int8": 30,
    "decoder-int4": 18,
    "encoder-decoder": 100,
    "encoder-decoder/encoder": 100,
    "recorded-pipeline/transformer": 100,
    "recorded-pipeline/vae_decoder": 100,
    "recorded-pipeline/vae_encoder": 100,
}
"""Each stored graph, and the lowest SNR that its precision allows."""
FOLDERS = sorted({name.partition("/")[0] for name in GRAPHS})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    for name in FOLDERS:
        copy_of(name, root)
    return root


@pytest.mark.parametrize("name", sorted({*FOLDERS, *GRAPHS}))
def test_the_report_is_read_back_whole_and_typed(name):
    report = export_model.read_report(STORED / name)
    assert_holds(report.to_dict(), saved_report(STORED / name))
    assert report.passed is True


@pytest.mark.parametrize(("name", "min_snr"), GRAPHS.items())
def test_load_gives_the_saved_outputs(stored, name, min_snr):
    folder, saved = stored / name, saved_report(stored / name)
    model = export_model.load(folder, "cpu")
    assert [vars(port) for port in model.inputs] == saved["inputs"]
    outputs = {port["name"]: port for port in saved["outputs"]}
    if "all_logits" in outputs:  # a call returns it as `logits`
        outputs["logits"] = outputs.pop("all_logits") | {"name": "logits"}
    assert [vars(port) for port in model.outputs] == list(outputs.values())
    assert len(saved["samples"]) >= 6
    for index in range(len(saved["samples"])):
        inputs = dict(np.load(folder / "reference" / f"inputs_{index}.npz"))
        actual = model(inputs)
        for output, expected in np.load(folder / "reference" / f"outputs_{index}.npz").items():
            assert snr(actual[output], expected) >= min_snr, (index, output)


def test_the_saved_limit_on_length_still_applies(stored):
    tokens = np.ones((1, 97), np.int64)
    with pytest.raises(export_model.InputError, match="96"):
        export_model.load(stored / "classifier-int8")(input_ids=tokens, attention_mask=tokens)


@pytest.mark.parametrize("name", FOLDERS)
def test_validate_passes_at_the_saved_thresholds_and_changes_nothing(stored, name):
    before, saved = contents(stored / name), saved_report(stored / name)
    report = export_model.validate(stored / name, ["cpu"])
    assert report.passed
    for field in ("model", "kind", "scheme", "optimize_for", "floor_db", "min_snr"):
        assert getattr(report, field) == saved[field]
    assert report.validation.max_kl == saved["max_kl"]
    assert not any("earlier release" in note for note in report.notes)
    assert contents(stored / name) == before


@pytest.mark.parametrize(
    ("name", "file"),
    [("classifier-int8", "tokenizer_config.json"), ("recorded-pipeline", "calls.json")],
)
def test_validate_still_compares_checksums(tmp_path, name, file):
    folder = copy_of(name, tmp_path)
    (folder / file).write_bytes((folder / file).read_bytes() + b" ")
    assert_refused(cli("validate", folder, "--provider", "cpu"), "checksums", file, status=1)


@pytest.mark.parametrize("name", GRAPHS)
def test_inspect_agrees_with_the_saved_report(stored, name):
    facts, saved = export_json("inspect", stored / name), saved_report(stored / name)
    assert {key: facts[key] for key in saved["after"]} == saved["after"]
    assert facts["shapes"] == saved["natural_shapes"]


def test_the_classifier_gives_the_saved_answer(stored):
    pipeline = export_model.load_pipeline(stored / "classifier-int8", "cpu")
    (answer,) = pipeline("Ada loved her week in Rome.")
    assert answer == {"label": "<b>other</b>", "score": pytest.approx(0.5644, abs=2e-3)}


@pytest.mark.parametrize("name", ["decoder-int4", "encoder-decoder"])
def test_a_decoder_generates_the_saved_text(stored, name):
    example = saved_report(stored / name)["example"]
    options = "--prompt", example["input"], "--max-tokens", 8, "--temperature", 0
    text = export_json("generate", stored / name, *options, "--provider", "cpu")["text"]
    assert len(text) >= 7
    assert example["original"].startswith(text)


def test_the_recorded_pipeline_generates_the_image_that_pytorch_did(stored, tmp_path):
    folder = stored / "recorded-pipeline"
    expected = np.asarray(Image.open(folder / "reference" / "pytorch.png"), float)
    export_json("generate", folder, "--steps", 20, "--label", 1, "-o", tmp_path / "x.png")
    assert np.abs(np.asarray(Image.open(tmp_path / "x.png")) - expected).max() <= 1
    pipeline = export_model.load_pipeline(folder)
    assert isinstance(pipeline, diffusers.DiTPipeline)
    seed = torch.Generator().manual_seed(0)
    (image,) = pipeline([1], num_inference_steps=20, generator=seed).images
    assert np.abs(np.asarray(image) - expected).max() <= 1
