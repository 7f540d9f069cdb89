"""Folders that release 0.1.0 wrote, in format-1/, must keep working. Never write them again."""

import functools
import json

import diffusers
import numpy as np
import pytest
import torch
from helpers import assert_close, assert_refused, cli, contents, export_json
from PIL import Image
from stored_exports import STORED, assert_holds, copy_of, saved_report

import export_model
from export_model.runtime import timing

GRAPHS = {
    "module-unvalidated": 1e-6,
    "unet-coreml": 1e-5,
    "unet-cuda": 5e-3,
    "unet-fp16": 5e-3,
    "pipeline/unet": 5e-3,
}
"""Each stored graph, and the largest error that its precision allows."""
FOLDERS = [name.partition("/")[0] for name in GRAPHS]

pytestmark = pytest.mark.filterwarnings("ignore:.*on the CPU", "ignore:On the CPU")


@pytest.fixture
def stored(tmp_path):
    for name in FOLDERS:
        copy_of(name, tmp_path / "stored")
    return tmp_path / "stored"


@pytest.mark.parametrize(("name", "tolerance"), GRAPHS.items())
def test_load_and_run_give_the_saved_outputs(stored, tmp_path, name, tolerance):
    folder, saved = stored / name, saved_report(stored / name)
    model = export_model.load(folder, "cpu")
    assert [vars(port) for port in model.inputs] == saved["inputs"]
    assert [vars(port) for port in model.outputs] == saved["outputs"]
    for index in range(len(saved["samples"])):
        inputs = folder / "reference" / f"inputs_{index}.npz"
        export_json("run", folder, "--inputs", inputs, "-o", tmp_path / "out.npz")
        for actual in (model(dict(np.load(inputs))), np.load(tmp_path / "out.npz")):
            for output, expected in np.load(folder / "reference" / f"outputs_{index}.npz").items():
                assert_close(actual[output], expected, tolerance)


def test_the_saved_axis_rules_still_apply(stored):
    model = export_model.load(stored / "unet-fp16", "cpu")
    with pytest.raises(export_model.InputError, match="height must be a multiple of 2"):
        model(sample=np.zeros((1, 3, 7, 8)), timestep=1)


@pytest.mark.parametrize("name", FOLDERS)
def test_validate_passes_and_changes_nothing(stored, name):
    report, saved = export_model.validate(stored / name, ["cpu"]), saved_report(stored / name)
    assert report.passed
    for field in ("model", "kind", "fp16", "optimize_for", "floor_db"):
        assert getattr(report, field) == saved[field]
    assert any(check.emulated for check in report.validation.checks) == saved["fp16"]
    assert contents(stored / name) == contents(STORED / name)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "unet-cuda")) for x in GRAPHS]
)
def test_validate_still_catches_damage(stored, name):
    weights = stored / name / "model.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert_refused(
        cli("validate", stored / name.partition("/")[0]), "under the threshold", status=1
    )


@pytest.fixture(scope="module")
def matmul_rate_measured_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "matmul_gflops", functools.cache(timing.matmul_gflops))
        yield


@pytest.mark.usefixtures("matmul_rate_measured_once")
@pytest.mark.parametrize("name", GRAPHS)
def test_inspect_and_bench_agree_with_the_saved_report(stored, name):
    facts, saved = export_json("inspect", stored / name), saved_report(stored / name)
    assert {key: facts[key] for key in saved["after"]} == saved["after"]
    assert facts["shapes"] == saved["natural_shapes"]
    assert facts["predicted_fit"] == saved["predicted_fit"]
    assert facts["fp32_regions"] == (saved["precision"] or {"regions": []})["regions"]
    assert export_json("bench", stored / name, "--runs", 1)["flops"] == facts["flops"]


def test_the_pipeline_generates_the_image_that_pytorch_did(stored, tmp_path):
    folder = stored / "pipeline"
    expected = np.asarray(Image.open(folder / "reference" / "pytorch.png"), float)
    export_json("generate", folder, "--steps", 20, "--seed", 0, "-o", tmp_path / "x.png")
    assert np.abs(np.asarray(Image.open(tmp_path / "x.png")) - expected).max() <= 1
    pipeline = export_model.load_pipeline(folder)
    assert type(pipeline) is diffusers.DDPMPipeline
    seed = torch.Generator().manual_seed(0)
    (image,) = pipeline(num_inference_steps=20, generator=seed).images
    assert np.abs(np.asarray(image) - expected).max() <= 1


@pytest.mark.parametrize("name", FOLDERS)
def test_a_new_export_replaces_it_but_spares_a_users_file(stored, name):
    folder, job = stored / name, (torch.nn.Linear(4, 4), (torch.ones(1, 4),))
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(export_model.InputError, match=r"not part of an export: notes\.txt\."):
        export_model.export(*job, folder)
    (folder / "notes.txt").unlink()
    assert contents(stored / name) == contents(STORED / name)
    report = export_model.export(*job, folder)
    assert sorted(path.as_posix() for path in contents(folder)) == report.files
    assert saved_report(folder)["model"] == "Linear"


@pytest.mark.parametrize("name", sorted({*FOLDERS, *GRAPHS}))
def test_the_report_is_read_back_whole_and_typed(name):
    report, saved = export_model.read_report(STORED / name), saved_report(STORED / name)
    assert_holds(report.to_dict(), saved)
    assert (report.folder, report.scheme) == (STORED / name, "fp16" if saved["fp16"] else None)
    assert report.passed is (None if name == "module-unvalidated" else True)
    for part in report.components.values() or [report]:
        assert part.inputs[0].signature.startswith("float32[")
        assert part.validation is None or part.validation.checks[0].worst.psnr > part.floor_db


@pytest.mark.parametrize(
    "changes",
    [{"fp16": 1}, {"floor_db": 35}, {"format_version": 1.0}, {"from_a_later_release": {"a": 1}}],
    ids=str,
)
def test_other_spellings_and_new_fields_are_accepted(stored, changes):
    folder = stored / "unet-fp16"
    expected = export_model.read_report(folder)
    (folder / "report.json").write_text(json.dumps(saved_report(folder) | changes), "utf-8-sig")
    assert export_model.read_report(folder) == expected


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: saved | {"format_version": 2, "model": []}, "has format_version 2"),
        (lambda saved: saved | {"floor_db": "high"}, "is damaged"),
        (lambda saved: saved | {"floor_db": None}, "is damaged"),
        (lambda saved: saved | {"axis_rules": {"height": 2}}, "is damaged"),
        (lambda saved: saved | {"validation": {"passed": "no"}}, "is damaged"),
        (lambda saved: {key: saved[key] for key in saved.keys() - {"samples"}}, "is damaged"),
        (lambda saved: [saved], "is damaged"),
    ],
)
def test_a_report_that_cannot_be_trusted_is_refused(stored, damage, cause):
    folder = stored / "unet-fp16"
    (folder / "report.json").write_text(json.dumps(damage(saved_report(folder))))
    for command in ("validate", "inspect"):
        assert_refused(cli(command, folder), cause)
