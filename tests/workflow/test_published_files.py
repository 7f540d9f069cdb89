"""Files that other projects publish, on the inputs of `make bench-files`, against plain onnxruntime."""

import importlib
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import snr

import export_model

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]

IN_CI = [("silero-vad", "int8"), ("magika", "fp16")]
MODELS = ("ocr-det", "ocr-cls", "ocr-rec", "silero-vad", "magika", "piper")
CASES = [
    pytest.param(
        name, precision, marks=[] if (name, precision) in IN_CI else pytest.mark.exhaustive
    )
    for name in MODELS
    for precision in ("fp32", "fp16", "int8")
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "benchmarks")])
        patch.setattr(importlib.import_module("storage"), "WORK", tmp_path_factory.mktemp("wheels"))
        yield importlib.import_module("published_files").FILES


def results(path, file):
    """The first output on the held-out inputs. onnxruntime's own seeds give the same noise."""
    model = onnx.load(path)
    for seed, node in enumerate(x for x in model.graph.node if x.op_type.startswith("Random")):
        node.attribute.append(onnx.helper.make_attribute("seed", seed + 1.0))
    session, state, found = ort.InferenceSession(model.SerializeToString()), {}, []
    noisy = {name: x for name, x in file.inputs(False)[0].items() if name == "scales"}
    for sample in file.inputs(True):
        outputs = session.run(None, sample | state | noisy)
        state = {name: outputs[index] for name, index in file.feedback.items()}
        found.append(outputs[0])
    return found


def assert_as_good(report, file, precision):
    actual, expected = (results(x, file) for x in (report.folder / "model.onnx", file.fetch()))
    assert [x.shape for x in actual] == [x.shape for x in expected]
    decibels = snr(np.concatenate(actual, None), np.concatenate(expected, None))
    assert decibels > (60 if precision == "fp32" else 30)
    if file.has_labels:
        labels = [np.concatenate(each).argmax(-1) for each in (actual, expected)]
        assert np.equal(*labels).mean() > 0.98
    if precision != "fp32":
        size = sum(path.stat().st_size for path in report.folder.glob("model.onnx*"))
        assert size < 0.8 * file.fetch().stat().st_size


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_it_passes_and_holds_on_other_real_inputs(files, tmp_path, name, precision):
    file, options = files[name], {} if precision == "fp32" else {precision: True}
    report = export_model.optimize(
        file.fetch(), tmp_path / "out", samples=file.inputs(False), optimize_for="cpu", **options
    )
    assert_as_good(report, file, precision)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_guessed_bytes_are_enough_for_magika(files, tmp_path, precision):
    report = export_model.optimize(files["magika"].fetch(), tmp_path / "out", **{precision: True})
    assert_as_good(report, files["magika"], precision)


@pytest.mark.exhaustive
def test_piper_keeps_its_vocoder_in_fp16_for_a_gpu(files, tmp_path):
    """TF32 in the layers before its durations once made repair give up all of fp16."""
    file = files["piper"]
    report = export_model.optimize(
        file.fetch(), tmp_path / "out", samples=file.inputs(False), fp16=True
    )
    assert report.precision.fp16_share > 0.8
    assert_as_good(report, file, "fp16")
