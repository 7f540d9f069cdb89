"""Sums over a dynamic axis hold in fp16 at every size that it may have."""

import pytest
import torch
from helpers import Function, assert_close
from onnx.reference import ReferenceEvaluator
from torch import nn

import export_model

Dim = torch.export.Dim


@pytest.mark.parametrize("dim", [Dim("n", max=4096), Dim("n")], ids=["limit", "no limit"])
@pytest.mark.parametrize(
    "function",
    [lambda x: (x * x).sum(1), lambda x: x @ x.T, lambda x: (x * x).cumsum(1)[:, -1]],
    ids=["sum", "product", "cumsum"],
)
def test_fp16_holds_a_sum_at_the_largest_size(tmp_path, function, dim):
    x, long = 5 * torch.randn(2, 32), 5 * torch.randn(2, 4096)
    export_model.export(
        Function(function), (x,), tmp_path / "out", dynamic_shapes=({1: dim},), fp16=True
    )
    evaluator = ReferenceEvaluator(str(tmp_path / "out" / "model.onnx"))
    assert function(long).max() > 65504
    assert_close(evaluator.run(None, {"input_0": long.numpy()})[0], function(long), 2e-3)


def test_a_mean_over_a_dynamic_axis_leaves_the_rest_in_fp16(tmp_path):
    layers = {"first": nn.Linear(16, 16), "last": nn.Linear(16, 16)}
    module = Function(lambda m, x: m.last(m.first(x).sum(1) / x.shape[1]), **layers)
    report = export_model.export(
        module, (torch.randn(2, 8, 16),), tmp_path / "out", dynamic_shapes=({1: "n"},), fp16=True
    )
    assert report.precision.fp16_share == 1
