"""Repair and diagnosis work on the very graph that was saved."""

import onnx_ir as ir
import pytest
import torch
from helpers import Function, ops
from toys import toy_target

import export_model
from export_model import catalog
from export_model.graph import query as q
from export_model.workflow import diagnosis


def outline(model):
    return [
        (node.name, node.op_type, [value.name for value in q.operands(node)])
        for node in model.graph.all_nodes()
    ]


@pytest.mark.parametrize("target", [*catalog.TARGETS, "toy"])
@pytest.mark.slow
def test_diagnosis_replays_the_saved_graph(tmp_path, monkeypatch, target):
    monkeypatch.setitem(catalog.TARGETS, "toy", f"{toy_target.__name__}:ToyTarget")
    monkeypatch.setitem(catalog.PROVIDERS, "toy", f"{toy_target.__name__}:ToyProvider")
    replay, rounds = diagnosis.replay, []

    def compare_with_the_file(*given):
        stages = replay(*given)
        saved = ir.load(tmp_path / ".out.partial" / "export" / "model.onnx")
        rounds.append((outline(stages[-1][1]) == outline(saved), "Conv" in ops(saved)))
        return stages

    monkeypatch.setattr(diagnosis, "replay", compare_with_the_file)
    layers = {"conv": torch.nn.Conv2d(128, 128, 3, padding=1), "norm": torch.nn.GroupNorm(4, 128)}
    module = Function(lambda m, x: m.norm(m.conv(x)).relu(), **layers)
    with pytest.raises(export_model.ValidationError, match="under the threshold of 200 dB"):
        export_model.export(
            module,
            (torch.randn(1, 128, 32, 32),),
            tmp_path / "out",
            fp16=True,
            optimize_for=target,
            min_psnr=200,
        )
    assert {same for same, _ in rounds} == {True}
    assert rounds[0][1] == (target not in ("cpu", "cuda"))


def test_a_repair_keeps_the_convolution_algorithms(tmp_path):
    """A weight that fp16 rounds to 1 makes the first attempt fail."""
    scale = torch.full((128, 1, 1), 1.0004)
    layers = {"conv": torch.nn.Conv2d(128, 128, 3, padding=1), "scale": torch.nn.Parameter(scale)}
    module, x = (
        Function(lambda m, x: m.conv(x * m.scale - x), **layers),
        torch.randn(1, 128, 32, 32),
    )
    plain = export_model.export(module, (1e3 * x,), tmp_path / "fp32", optimize_for="cpu")
    repaired = export_model.export(
        module, (1e3 * x,), tmp_path / "fp16", optimize_for="cpu", fp16=True
    )
    assert len(repaired.precision.repairs) == 1
    assert repaired.decisions == plain.decisions
    assert "Winograd" in repaired.decisions[0].form
