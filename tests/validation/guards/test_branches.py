"""A branch on sizes is dropped only if both paths run the same operations, and the file itself
fails outside its domain. PyTorch is the oracle throughout."""

import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import Function, answer, assert_close, parse, run

import export_model
from export_model.passes.assertions import add_assertions
from export_model.shapes.expressions import Expression

Dim = torch.export.Dim
AXES = ({0: Dim("batch"), 1: Dim("n")},)


def exported(function, example, folder, axes=AXES, **options):
    return export_model.export(
        Function(function), (example,), folder, dynamic_shapes=axes, **options
    )


def truncated(x):
    return (x[:, :20] if x.shape[1] > 20 else x).amax(1)


def window_from_the_length(x):
    return x[:, : 20 if x.shape[1] > 20 else x.shape[1]].amax(1)


def clipped_if_long(x):
    return (x.clamp(max=50) if x.shape[1] > 20 else x.clamp(max=5000)).amax(1)


@pytest.mark.parametrize("function", [truncated, window_from_the_length, clipped_if_long])
@pytest.mark.parametrize("length", [8, 20])
def test_a_branch_stays_though_both_sides_agree_on_the_example(tmp_path, function, length):
    report = exported(function, torch.randint(9, (2, length)), tmp_path / "out")
    assert report.axis_rules == {"n": {"limit": 20}}
    x = torch.arange(120).view(2, 60)
    assert answer(tmp_path / "out/model.onnx", x) == "Requires: n <= 20"
    assert_close(answer(tmp_path / "out/model.onnx", x[:, :20]), function(x[:, :20]), 0)


def test_a_branch_that_pytorchs_own_assumption_implies_is_still_a_branch(tmp_path):
    def function(x):
        short = x[:, :20].reshape(x.shape[0], -1)
        return (short if x.shape[1] > 20 else x).amax(1)

    exported(function, torch.randint(9, (2, 8)), tmp_path / "out")
    assert answer(tmp_path / "out/model.onnx", torch.arange(120).view(2, 60)) == "Requires: n <= 20"


def test_a_branch_is_dropped_if_only_the_sizes_in_its_ops_differ(tmp_path):
    def function(x):
        batch, n = x.shape
        x = x.contiguous() if n > 20 else x
        return x[:, : n // 2 + 1].reshape(batch, 1, -1) * n**-0.5

    report = exported(function, torch.randn(2, 8), tmp_path / "out")
    assert "limit" not in report.axis_rules.get("n", {})
    x = torch.randn(3, 77)
    assert_close(answer(tmp_path / "out/model.onnx", x), function(x))


def test_two_branches_that_matter_only_together_are_not_both_dropped(tmp_path):
    def function(x):
        is_long, is_wide = bool(x.shape[1] > 20), bool(x.shape[0] > 40)
        return (x[:, :20] if is_long and is_wide else x).amax(1)

    exported(function, torch.randint(9, (2, 8)), tmp_path / "out")
    assert answer(tmp_path / "out/model.onnx", torch.arange(3000).view(50, 60)).startswith(
        "Requires"
    )


def test_a_sample_that_takes_another_branch_is_refused(tmp_path):
    example, long = torch.randint(9, (2, 8)), torch.randint(9, (2, 200))
    with pytest.raises(export_model.InputError, match=r"sample 2, .* another branch .* n <= 20"):
        exported(truncated, example, tmp_path / "out", samples=[(example,), (long,)])


def test_axes_of_one_name_must_be_equal_in_the_file_too(tmp_path):
    def function(x, y):
        return x + y if x.shape[0] == y.shape[0] else x - y

    axes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    export_model.export(
        Function(function), tuple(torch.randn(2, 4)), tmp_path / "out", dynamic_shapes=axes
    )
    assert answer(tmp_path / "out/model.onnx", torch.ones(4), torch.ones(1)).startswith("Requires")


@pytest.mark.parametrize(
    "options",
    [{"opset": 17}, {"opset": 23}, {"optimize_for": "cuda", "fp16": True}, {"validate": False}],
    ids=str,
)
def test_every_kind_of_file_has_the_assertion(tmp_path, options):
    report = exported(truncated, torch.randn(2, 8), tmp_path / "out", **options)
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    assert answer(tmp_path / "out/model.onnx", torch.ones(2, 21)) == "Requires: n <= 20"
    assert report.after.nodes == len(onnx.load(tmp_path / "out/model.onnx").graph.node)


def test_optimizing_the_file_alone_keeps_its_domain(tmp_path):
    exported(truncated, torch.randn(2, 8), tmp_path / "out", single_file=True)
    shutil.copy(tmp_path / "out/model.onnx", tmp_path / "alone.onnx")
    export_model.optimize(
        tmp_path / "alone.onnx", tmp_path / "again", samples=[(torch.randn(2, 8),)]
    )
    assert answer(tmp_path / "again/model.onnx", torch.ones(2, 21)) == "Requires: n <= 20"


@pytest.mark.parametrize(
    "condition",
    [
        "a % 3 == 1",
        "(a - 7) // 2 != b",
        "12 % b == 0",
        "(a > 4) | ~(b <= 2) & (a * b < 9)",
        "max(a, 2 * b, 3) - abs(a - b) >= min(a, 4)",
        "CeilToInt(a / 2.5) == FloorToInt(sqrt(b)) + 1",
        "TruncToInt(-0.7 * ToFloat(a)) == -RoundToInt(b / 2)",
        "2 ** b > a ** 2",
    ],
)
def test_the_file_and_python_agree_on_a_guard(condition):
    """Neither axis is given as it is: `a` comes from `2 * a + 1`, and `b` from `a + b`."""
    model = parse("(float[p] x, float[q] y) => (float[p] z) { z = Relu(x) }")
    for value, label in zip(model.graph.inputs, ["2*a + 1", "a + b"], strict=True):
        value.shape = ir.Shape([label])
    add_assertions(model, [Expression(condition).text], {}, tied_axes=True)
    onnx.checker.check_model(ir.to_proto(model))
    source, seen = ir.to_proto(model).SerializeToString(), set()
    for a, b in np.ndindex(8, 6):
        found = answer(source, np.ones(2 * a + 1, "f"), np.ones(a + b, "f"))
        seen.add(holds := bool(Expression(condition).at({"a": a, "b": b})))
        assert isinstance(found, np.ndarray) == holds, (a, b)
    assert seen == {False, True}
    with pytest.raises(Exception, match=r"Requires"):
        run(model, {"x": np.ones(4, "f"), "y": np.ones(3, "f")})


def test_a_branch_between_two_constants_of_one_shape_stays(tmp_path):
    def function(s, x):
        return x.clamp(max=(s.low if x.shape[1] > 20 else s.high)[0]) + offset

    offset = torch.ones(1)
    module = Function(function, low=torch.tensor([50.0]), high=torch.tensor([5e3]))
    report = export_model.export(module, (torch.randn(2, 8),), tmp_path / "a", dynamic_shapes=AXES)
    assert report.axis_rules == {"n": {"limit": 20}}
    module.low = module.high
    report = export_model.export(module, (torch.randn(2, 8),), tmp_path / "b", dynamic_shapes=AXES)
    assert report.axis_rules == {}


def test_a_branch_that_only_chooses_the_result_stays(tmp_path):
    def function(x):
        clipped, whole = x.clamp(max=50), x * 1
        return clipped if x.shape[1] > 20 else whole

    assert exported(function, torch.randn(2, 8), tmp_path / "out").axis_rules == {
        "n": {"limit": 20}
    }


def test_a_rank_that_depends_on_values_is_refused(tmp_path):
    x = torch.randn(9)
    with pytest.raises(export_model.InputError, match=r"squeeze\(\) meets an axis"):
        exported(lambda x: x[(x > 0).nonzero().squeeze()], x, tmp_path / "out", None)
    exported(lambda x: x[(x > 0).nonzero().squeeze(1)], x, tmp_path / "out", None)
    assert answer(tmp_path / "out/model.onnx", torch.eye(9)[3]).tolist() == [1]
