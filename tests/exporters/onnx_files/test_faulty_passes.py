"""A fault in one of our passes costs a file only that pass."""

import pytest
from foreign_graphs import graph, noise, optimized

import export_model
from export_model.passes.raising.gelu import RaiseGelu
from export_model.passes.workarounds import AvoidRuntimeFaults

TEXT = "(float[n,4] x) => (float[n,4] y) { a = Transpose(x) b = Transpose(a) y = Relu(b) }"


def crashes(self, node):
    raise KeyError("a fault")


def miscomputes(self, node):
    is_hit = node.op_type == "Relu"
    node.op_type = "Tanh" if is_hit else node.op_type
    return is_hit


@pytest.mark.parametrize("rewrite", [crashes, miscomputes])
def test_the_other_passes_still_apply(tmp_path, monkeypatch, rewrite):
    monkeypatch.setattr(RaiseGelu, "rewrite", rewrite)
    report = optimized(graph(TEXT), tmp_path, {"x": noise(3, 4)})
    assert report.after.ops == {"Relu": 1}
    assert "'raise-gelu'" in report.notes[0]
    assert not (tmp_path / "out.failed").exists()


def test_a_required_pass_is_never_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(AvoidRuntimeFaults, "rewrite", crashes)
    with pytest.raises(export_model.ExportError, match="avoid-runtime-faults"):
        optimized(graph(TEXT), tmp_path, {"x": noise(3, 4)})
