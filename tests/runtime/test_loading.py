"""`load` changes no input's meaning, and runs nothing that is known to be wrong."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import parse

import export_model
from export_model import InputError
from export_model.graph import fingerprint
from export_model.graph.files import load_graph, save_external_data, serialize
from export_model.providers import availability
from export_model.report import Forecast, Port
from export_model.shapes.dtypes import convert_input

RELEASED = Path(__file__).parents[1] / "released" / "format-1"
TIMES = np.arange(4) + 1_700_000_000


@pytest.mark.parametrize(
    ("value", "dtype", "phrase"),
    [
        (np.uint8([0, 255]), "float32", "may mean something else"),
        (torch.tensor([3, 4], dtype=torch.int8), "float32", "may mean something else"),
        (TIMES, "float32", "cannot hold"),
        ([np.int16([1, 2])], "float32", "may mean something else"),
        (np.float32([0, 1]), "uint8", "may mean something else"),
        ([0.0, 0.0], "bool", "may mean something else"),
        ([True, False], "float32", "may mean something else"),
        (TIMES.tolist(), "float32", "cannot hold"),
        (TIMES + 0.5, "float32", "cannot hold"),
        (2**60 + 1, "float64", "cannot hold"),
        ([0.5], "int64", "cannot hold"),
        (np.int64([-1, 2]), "uint64", "cannot hold"),
        ([1e6], "float16", "cannot hold"),
        ([[1.0, 2.0], [1.0]], "float32", "rows differ in length"),
    ],
)
def test_a_conversion_that_changes_meaning_is_refused(value, dtype, phrase):
    with pytest.raises(InputError, match=phrase):
        convert_input(value, Port("x", dtype, None), "The call")


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("x", np.array([0.1, -1e30, np.inf]), "float32"),
        ("x", [[1, 2]], "float32"),
        ("x", np.int64(500), "float32"),
        ("timestep", np.array([999, 1]), "float32"),
        ("x", np.int32([1, 2]), "int64"),
        ("x", np.array([1, 0]), "bool"),
    ],
)
def test_other_conversions_are_made(name, value, dtype):
    result = convert_input(value, Port(name, dtype, None), "The call")
    assert result.dtype == dtype and np.allclose(result, value)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading") / "out"
    shapes = ({0: torch.export.Dim("rows", max=4)},)
    export_model.export(torch.nn.Linear(64, 64), torch.randn(2, 64), folder, dynamic_shapes=shapes)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


@pytest.mark.parametrize("name", ["", "model.onnx"])
@pytest.mark.parametrize(
    "damage", [lambda x: flip(x, 5000), lambda x: x.write_bytes(x.read_bytes() + b"\0")]
)
def test_other_weights_are_refused(folder, name, damage):
    damage(folder / "model.onnx.data")
    with pytest.raises(InputError, match="are not those that"):
        export_model.load(folder / name)


def test_every_tensor_of_a_large_file_is_in_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_WHOLE_BYTES", 0)
    text = "(float[2,512] x) => (float[2,512] y) { h = MatMul(x, w) y = Add(h, b) }"
    model, file = parse(text, w=(512, 512), b=(512,)), tmp_path / "net.onnx"
    save_external_data(model, tmp_path / "weights")
    fingerprint.record_fingerprint(model, tmp_path)
    file.write_bytes(serialize(model))
    for tensor in model.graph.initializers.values():
        export_model.load(file)
        flip(tmp_path / "weights", tensor.const_value.offset + 7)
        with pytest.raises(InputError, match="are not those that"):
            export_model.load(file)
        flip(tmp_path / "weights", tensor.const_value.offset + 7)
    ir.save(load_graph(file), tmp_path / "again.onnx", external_data="again.data")
    assert export_model.load(tmp_path / "again.onnx").outputs[0].name == "y"


def test_a_released_folders_weights_are_checked_by_their_length(tmp_path):
    folder = shutil.copytree(RELEASED / "unet-fp16", tmp_path / "out")
    with (folder / "model.onnx.data").open("ab") as file:
        file.write(b"\r")
    with pytest.raises(InputError, match="are not those that"):
        export_model.load(folder, "cpu")


def test_the_report_is_found_without_the_page_and_another_tools_is_ignored(folder):
    (folder / "report.html").unlink()
    with pytest.raises(InputError, match="at most 4"):
        export_model.load(folder / "model.onnx")(input=np.zeros((5, 64)))
    (folder / "report.json").write_text('{"accuracy": 0.9}')
    assert export_model.load(folder / "model.onnx").provider == "cpu"


def test_a_provider_that_is_predicted_to_fail_is_avoided_or_refused(folder, monkeypatch):
    monkeypatch.setattr(availability, "why_unavailable", lambda provider: None)
    saved = json.loads((folder / "report.json").read_text())
    saved["forecasts"] = [vars(Forecast("cuda", False, reason="'output' has 12 dB"))]
    (folder / "report.json").write_text(json.dumps(saved))
    assert export_model.load(folder).provider == "cpu"
    with pytest.raises(export_model.ProviderError, match=r"wrong results.*'output' has 12 dB"):
        export_model.load(folder, "cuda")


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such a name.")
def test_a_path_that_is_not_utf8_is_bad_input(folder):
    odd = folder.with_name(os.fsdecode(b"caf\xe9"))
    with pytest.raises(InputError, match=r"caf\\xe9 is not valid UTF-8"):
        export_model.export(torch.nn.ReLU(), torch.ones(2), odd)
    with pytest.raises(InputError, match="not valid UTF-8"):
        export_model.load(folder.rename(odd))
