import re
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_close, contents, export_json

import export_model
from export_model.report import Region
from export_model.report.page import render


def test_exporting_twice_gives_the_same_bytes_and_the_folder_can_move(tmp_path):
    layer, x = torch.nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 32, 32)
    export_model.export(layer, (x,), tmp_path / "out", optimize_for="cpu")
    first = contents(tmp_path / "out")
    export_model.export(layer, (x,), tmp_path / "out", optimize_for="cpu")
    assert contents(tmp_path / "out") == first
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    moved = shutil.move(tmp_path / "out", tmp_path / "déplacé ici")
    assert_close(export_model.load(moved)(input=x)["output"], layer(x).detach(), 1e-5)
    assert export_model.validate(moved).passed


def test_the_folder_holds_its_files_and_no_local_path(unet_export, unet_folder):
    folder, report = unet_export("--fp16", "--optimize-for", "cuda")
    assert {"model.onnx", "model.onnx.data", "report.json", "report.html", "config.json"} < set(
        report["files"]
    )
    assert report["format_version"] == 1
    for data in contents(folder).values():
        for path in (folder.parent, unet_folder.parent, "site-packages"):
            assert str(path).encode() not in data


def test_an_unvalidated_export_can_be_validated_later(tmp_path):
    report = export_model.export(
        torch.nn.Linear(4, 4), (torch.ones(1, 4),), tmp_path / "out", validate=False
    )
    assert report.passed is None
    assert export_json("validate", tmp_path / "out")["validation"]["passed"]


@pytest.mark.parametrize("name", ["notes.txt", "reference/mine.npz"])
def test_a_users_file_inside_an_export_is_never_lost(small_export, name):
    (small_export / name).write_text("mine")
    before = contents(small_export)
    with pytest.raises(export_model.InputError, match=name):
        export_model.export(torch.nn.Linear(4, 4), (torch.ones(1, 4),), small_export)
    assert contents(small_export) == before


def test_the_page_is_self_contained_and_user_text_stays_text(tmp_path):
    report = export_model.export(
        torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(4, 4)),
        (1e5 * torch.ones(1, 4),),
        tmp_path / "out",
        fp16=True,
    )
    attack = "<script>alert(1)</script>"
    report.model = report.precision.ranges[0].module = report.inputs[0].name = attack
    report.precision.regions.append(Region("pinned", attack, attack, []))
    page = render(report, tmp_path / "out")
    assert "<script" not in page
    assert not re.search(r"src=|href=|url\(", page)
    for phrase in (
        "Passed",
        "<svg",
        "65,504",
        "reaches 100,000",
        "Before and after",
        "No fp16 hardware",
    ):
        assert phrase in page


def test_load_checks_what_it_is_given(small_export):
    model = export_model.load(small_export)
    assert model(input=np.ones((5, 32), np.float64))["output"].shape == (5, 16)
    for inputs, message in [
        ({"x": 1}, "lacks 'input'"),
        ({"input": np.ones(32)}, "rank must be 2"),
        ({"input": np.ones((1, 3))}, "batch, 32"),
    ]:
        with pytest.raises(export_model.InputError, match=message):
            model(inputs)
