"""Folders that release 0.1.0 wrote, in format-1/, must keep working. Never write them again."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from helpers import assert_close, assert_refused, cli, contents, export_json
from PIL import Image

import export_model

STORED = Path(__file__).parent / "format-1"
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
    return Path(shutil.copytree(STORED, tmp_path / "stored"))


def saved_report(folder):
    return json.loads((folder / "report.json").read_bytes())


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
    assert contents(stored) == contents(STORED)


@pytest.mark.parametrize("name", GRAPHS)
def test_validate_still_catches_damage(stored, name):
    weights = stored / name / "model.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert_refused(cli("validate", stored / name.partition("/")[0]), "under the floor", status=1)


@pytest.mark.parametrize("name", GRAPHS)
def test_inspect_and_bench_agree_with_the_saved_report(stored, name):
    facts, saved = export_json("inspect", stored / name), saved_report(stored / name)
    assert {key: facts[key] for key in saved["after"]} == saved["after"]
    assert facts["shapes"] == saved["natural_shapes"]
    assert facts["predicted_fit"] == saved["predicted_fit"]
    assert facts["fp32_regions"] == (saved["precision"] or {"regions": []})["regions"]
    assert export_json("bench", stored / name, "--runs", 1)["flops"] == facts["flops"]


def test_the_pipeline_draws_the_picture_that_pytorch_drew(stored, tmp_path):
    folder = stored / "pipeline"
    expected = np.asarray(Image.open(folder / "reference" / "pytorch.png"), float)
    export_json("generate", folder, "--steps", 20, "--seed", 0, "-o", tmp_path / "x.png")
    assert np.abs(np.asarray(Image.open(tmp_path / "x.png")) - expected).max() <= 1
    pipeline = export_model.load_pipeline(folder)
    assert type(pipeline) is diffusers.DDPMPipeline
    seed = torch.Generator().manual_seed(0)
    (drawn,) = pipeline(num_inference_steps=20, generator=seed).images
    assert np.abs(np.asarray(drawn) - expected).max() <= 1


@pytest.mark.parametrize("name", FOLDERS)
def test_a_new_export_replaces_it_but_spares_a_users_file(stored, name):
    folder, job = stored / name, (torch.nn.Linear(4, 4), (torch.ones(1, 4),))
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(export_model.InputError, match=r"not part of an export: notes\.txt\."):
        export_model.export(*job, folder)
    (folder / "notes.txt").unlink()
    assert contents(stored) == contents(STORED)
    report = export_model.export(*job, folder)
    assert sorted(path.as_posix() for path in contents(folder)) == report.files
    assert saved_report(folder)["model"] == "Linear"
