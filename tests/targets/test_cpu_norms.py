"""Group norms that take in the ops around them."""

import numpy as np
import pytest
from helpers import check_pass, check_untouched, feeds, ops, parse, run

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph.builder import make_names_unique
from export_model.targets.cpu.group_norm.banded import BandGroupNorms
from export_model.targets.cpu.group_norm.folded import FoldIntoGroupNorms
from export_model.targets.lookup import target_named

WEIGHTS = {"g": (8,), "b": (8,), "s": (1, 1, 1, 8), "c": (8,), "w": (5, 8)}
WEIGHTS |= {"step": np.float32(0.05), "zero": np.uint8(128), "row": [2, 3], "inner": [1]}
BEFORE = {
    "bias": "a = Add(c, x)",
    "scale, bias and time": "m = Mul(x, s)  p = Add(m, c)  a = Add(p, t)",
    "time as a scale": "p = Add(x, c)  a = Mul(p, t)",
    "levels": "d = DequantizeLinear(k, step, zero)  m = Mul(d, s)  p = Add(m, c)  a = Add(p, t)",
}
SILU = "e = Sigmoid(n)  u = Mul(n, e)"
ROUNDING = """top = ReduceMax(v, row)  peak = ReduceMax<keepdims=0>(top)  own = Mul(peak, small)
    levels = QuantizeLinear(v, own, low)  y = DequantizeLinear(levels, own, low)"""


def planned(make, before, after="y = Relu(n)", height=1 << 20, more="", **weights):
    model = parse(
        f"""(float[i,h,5,8] x, uint8[i,h,5,8] k, float[i,1,1,8] t) => (float[i,h,5,8] y{more}) {{
            {before}  n = export_model.GroupNorm<groups=2, epsilon=1e-5, channels_last=1>(a, g, b)
            {after} }}""",
        **WEIGHTS | {"small": np.float32(1 / 200), "low": np.uint8(55)} | weights,
    )
    make_names_unique(model)
    typical = {"x": (1, height, 5, 8), "k": (1, height, 5, 8), "t": (1, 1, 1, 8)}
    algorithms = target_named("cpu").choose_algorithms(model, typical, {}, None)
    return lambda: make(algorithms), model


def inputs(model, **sizes):
    found = feeds(model, **sizes)
    return found | {"k": np.random.default_rng(0).integers(90, 256, found["x"].shape, np.uint8)}


@pytest.mark.parametrize("height", [1, 7, 16])
@pytest.mark.parametrize("make", [FoldIntoGroupNorms, BandGroupNorms])
@pytest.mark.parametrize("before", BEFORE)
def test_scales_and_shifts_are_applied_to_the_statistics_alone(before, make, height):
    step, model = planned(make, BEFORE[before])
    check_pass(step, model, tolerance=1e-5, inputs=inputs(model, h=height))
    source = model.graph.inputs[before == "levels"]
    assert not {"c", "s", "t"} & {x.name for node in source.consumers() for x in node.inputs}
    assert "DequantizeLinear" not in ops(model)
    assert run(model, inputs(model, i=0, h=8))[0].shape == (0, 8, 5, 8)


@pytest.mark.parametrize("make", [FoldIntoGroupNorms, BandGroupNorms])
def test_a_large_mean_does_not_swamp_the_variance(make):
    step, model = planned(make, BEFORE["bias"])
    given = inputs(model, h=16)
    check_pass(step, model, tolerance=1e-3, inputs=given | {"x": given["x"] + 1000})


@pytest.mark.parametrize(
    "changes",
    [
        {"before": "a = Add(x, w)"},  # it varies along the width
        {"before": "a = Mul(x, x)"},
        {"before": "a = Relu(x)"},
        {"before": BEFORE["bias"], "more": ", float[i,h,5,8] a"},
        {"before": BEFORE["bias"], "after": "y = Add(n, a)"},
        {"before": BEFORE["bias"], "height": 8},
    ],
)
def test_nothing_is_folded_where_that_is_wrong_or_saves_nothing(changes):
    check_untouched(*planned(FoldIntoGroupNorms, **changes))


@pytest.mark.parametrize(
    ("after", "scales", "in_bands"),
    [
        (f"{SILU}  v = Mul(u, r)  {ROUNDING}", np.linspace(0.5, 2, 8), True),
        (f"e = Sigmoid(n)  v = Mul(n, e)  {ROUNDING}", np.ones(8), True),
        (f"{SILU}  v = Mul(u, r)  {ROUNDING}", np.linspace(-1, 2, 8), False),
        (f"{SILU}  v = Mul(u, r)  {ROUNDING.replace('row', 'inner')}", np.ones(8), False),
    ],
)
def test_between_integer_convolutions_a_band_goes_from_uint8_to_uint8(after, scales, in_bands):
    step, model = planned(BandGroupNorms, BEFORE["levels"], after, r=scales.astype("f"))
    given = inputs(model, h=16)
    (expected,) = run(in_standard_ops(model), given)
    assert step()(model).modified
    assert ("QuantizeLinear" not in [node.op_type for node in model.graph]) == in_bands
    (actual,) = run(model, given)
    assert actual.max() == pytest.approx(expected.max(), rel=1e-5)
    assert np.isclose(actual, expected, rtol=1e-4, atol=0).mean() > 0.99  # a tie may go either way
    assert abs(actual - expected).max() < 1.01 * expected.max() / 200
