import json

import numpy as np
import pytest
import torch
from helpers import contents, parse
from onnxscript import opset20 as op

import export_model
from export_model.execution.isolation import IsolatedSession
from export_model.exporters.torch_internals import translating
from export_model.exporters.translations import tables
from export_model.graph import query as q
from export_model.passes.cleanup.no_ops import RemoveNoOps
from export_model.providers.kernels import Kernels
from export_model.workflow.diagnosis import tensor_samples


def network():
    layers = {
        "first": torch.nn.Linear(8, 8),
        "middle": torch.nn.Tanh(),
        "last": torch.nn.Linear(8, 8),
    }
    model = torch.nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def failure(tmp_path, **options):
    with pytest.raises(export_model.ValidationError) as caught:
        export_model.export(network(), (torch.randn(4, 8),), tmp_path / "out", **options)
    return caught.value


@pytest.fixture
def faulty_pass(monkeypatch):
    def rewrite(self, node):
        wrong = q.kind(node) == "Tanh"
        node.op_type = "Relu" if wrong else node.op_type
        return wrong

    return lambda: monkeypatch.setattr(RemoveNoOps, "rewrite", rewrite)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_faulty_pass_is_named_with_its_first_wrong_tensor(tmp_path, faulty_pass, fp16):
    faulty_pass()
    error = failure(tmp_path, fp16=fp16)
    diagnosis = error.report.validation.diagnosis
    assert (diagnosis.stage, diagnosis.tensor, diagnosis.module) == (
        "pass no-ops",
        "tanh",
        "middle",
    )
    assert "--skip no-ops" in error.remedy
    assert export_model.export(
        network(), (torch.randn(4, 8),), tmp_path / "out", skip=["no-ops"]
    ).passed
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_faulty_translation_is_blamed_on_capture(tmp_path, monkeypatch):
    monkeypatch.setitem(tables.TRANSLATIONS, torch.ops.aten.tanh.default, lambda x: op.Relu(x))
    monkeypatch.setattr(translating, "_cached_registry", translating._cached_registry.__wrapped__)
    diagnosis = failure(tmp_path).report.validation.diagnosis
    assert (diagnosis.stage, diagnosis.module) == ("capture", "middle")


def test_a_faulty_provider_is_not_blamed_on_the_graph(tmp_path, monkeypatch):
    real = IsolatedSession.run

    def run(session, *args):
        error = np.float32(not session._as_written)
        return {name: array + error for name, array in real(session, *args).items()}

    monkeypatch.setattr(IsolatedSession, "run", run)
    assert failure(tmp_path).report.validation.diagnosis.stage == "provider"


def test_failed_files_are_kept_apart_from_the_last_good_export(tmp_path, faulty_pass):
    export_model.export(network(), (torch.randn(4, 8),), tmp_path / "out")
    good = contents(tmp_path / "out")
    faulty_pass()
    error = failure(tmp_path)
    assert contents(tmp_path / "out") == good
    assert error.report.folder == tmp_path / "out.failed"
    assert (
        json.loads((tmp_path / "out.failed" / "report.json").read_text())["validation"]["passed"]
        is False
    )
    assert "Stage at fault: pass no-ops" in (tmp_path / "out.failed" / "report.html").read_text()
    with pytest.raises(export_model.ValidationError, match="failed its validation"):
        export_model.load(tmp_path / "out.failed")
    assert export_model.load(tmp_path / "out.failed", allow_failed=True).provider == "cpu"


def test_tensor_samples_leave_out_types_that_a_session_cannot_give():
    model = parse("(float[4] x) => (float[4] y) { small = Cast<to=17>(x) y = Cast<to=1>(small) }")
    found = tensor_samples(model, {"x": np.float32([1, 2, 3, 4])}, {"small", "y"}, Kernels())
    assert {name: list(array) for name, array in found.items()} == {"y": [1, 2, 3, 4]}


def test_an_uninitialized_tensor_is_not_blamed(tmp_path):
    class Filled(torch.nn.Module):
        def forward(self, x):
            return (
                x * torch.empty((), dtype=torch.int64).fill_(3) + torch.empty(8).fill_(1)
            ).tanh()

    wrong = {torch.ops.aten.tanh.default: lambda x: op.Relu(x)}
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN or the maximum
    try:
        with pytest.raises(export_model.ValidationError, match="Tensor 'tanh'"):
            export_model.export(Filled(), (torch.randn(4, 8),), tmp_path, translations=wrong)
    finally:
        torch.use_deterministic_algorithms(False)
