"""The passes that prepare a quantized module's pairs for integer kernels."""

import numpy as np
import pytest
from helpers import check_pass, check_untouched, parse

from export_model.graph import query as q
from export_model.passes.quantized.layers import CompleteQuantizedLayers
from export_model.passes.quantized.pairs import SimplifyPairs
from export_model.passes.quantized.unsigned import UnsignedIntegers

Q, DQ = "QuantizeLinear", "DequantizeLinear"
rng = np.random.default_rng(0)


def graph(body, x="[2,4,6,6]", y="[?,?,?,?]", **others):
    weights = {
        "s": np.float32(0.03),
        "t": np.float32(0.05),
        "z": np.uint8(100),
        "top": np.uint8(127),
        "w": rng.integers(-128, 128, (4, 4, 1, 1)).astype(np.int8),
        "ws": np.full(4, 0.004, np.float32),
        "wz": np.zeros(4, np.int8),
        "bias": np.float32([0.1, -0.2, 0.3, 0]),
    }
    weights = {
        name: value
        for name, value in (weights | others).items()
        if f" {name}" in body or f"({name}" in body
    }
    return parse(f"(float{x} x) => (float{y} y) {{ {body} }}", **weights)


INPUT = f"q = {Q}(x, s, z)  d = {DQ}(q, s, z)"
WEIGHT = f"k = {DQ}<axis=0>(w, ws, wz)"
OUTPUT = f"p = {Q}(c, t, z)  y = {DQ}(p, t, z)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"c = Relu(x)  {OUTPUT}", f"{Q} Clip {DQ}"),
        (
            f"c = Clip(x, s, t)  p = {Q}(c, s, z)  r = Clip(p, , top)  y = {DQ}(r, s, z)",
            f"{Q} Clip {DQ}",
        ),
        (f"{INPUT}  c = Relu(d)  p = {Q}(c, s, z)  y = {DQ}(p, s, z)", f"{Q} Clip {DQ}"),
        (f"{INPUT}  p = {Q}(d, t, z)  y = {DQ}(p, t, z)", f"{Q} {DQ} {Q} Clip {DQ}"),
    ],
)
def test_pairs(body, expected):
    check_pass(SimplifyPairs, graph(body), expected, tolerance=0)


def test_a_relu_that_the_type_implies_is_dropped():
    check_pass(
        SimplifyPairs, graph(f"c = Relu(x)  {OUTPUT}", z=np.uint8(0)), f"{Q} {DQ}", tolerance=0
    )


def test_a_clip_by_an_input_stays():
    check_untouched(SimplifyPairs, graph(f"m = ReduceMin<keepdims=0>(x)  c = Clip(x, m)  {OUTPUT}"))


@pytest.mark.parametrize(
    ("body", "expected", "weights"),
    [
        (
            f"{INPUT}  m = MaxPool<kernel_shape=[2,2]>(d)  {WEIGHT}  y = Conv(m, k)",
            f"{Q} {DQ} MaxPool {DQ} {Q} {DQ} Conv",
            {},
        ),
        (
            f"{INPUT}  {WEIGHT}  a = Conv(d, k)  b = Div(a, g)  e = Mul(b, g)  y = Add(e, g)",
            f"{Q} {DQ} {DQ} Conv",
            {"g": np.float32([1, 2, -3, 4]).reshape(1, 4, 1, 1)},
        ),
        (
            f"{INPUT}  {WEIGHT}  c = Conv(d, k, bias)  {OUTPUT}",
            f"{Q} {DQ} {DQ} Conv Add {Q} {DQ}",
            {"ws": np.float32([1e-9, 0.004, 0.004, 0.004])},
        ),
        (f"{INPUT}  y = Conv(d, f)", f"{Q} {DQ} Clip Conv", {"f": (4, 4, 1, 1)}),
    ],
    ids=["requantized", "scales that cancel", "a bias beyond int32", "a float weight"],
)
def test_layers(body, expected, weights):
    check_pass(CompleteQuantizedLayers, graph(body, **weights), expected)


@pytest.mark.parametrize(
    ("x", "expected"), [("d", f"{Q} {DQ} {DQ} MatMul"), ("x", "Cast Mul MatMul")]
)
def test_a_transposed_weight(x, expected):
    body = f"{INPUT}  {WEIGHT}  kt = Transpose<perm=[1,0]>(k)  y = MatMul({x}, kt)"
    weights = {"w": rng.integers(-128, 128, (4, 6)).astype(np.int8), "ws": np.float32([1, 2, 3, 4])}
    check_pass(CompleteQuantizedLayers, graph(body, **weights), expected)


@pytest.mark.parametrize(
    "body",
    [
        f"{INPUT}  {WEIGHT}  c = Conv(d, k, bias)  {OUTPUT}",
        f"{INPUT}  {WEIGHT}  c = Conv(d, k)  y = Mul(c, t)",
        f"{INPUT}  m = Sigmoid(d)  {WEIGHT}  y = Conv(m, k)",
    ],
    ids=["complete", "another scale", "other values"],
)
def test_layers_that_stay(body):
    check_untouched(CompleteQuantizedLayers, graph(body))


def test_integers_that_could_overflow_become_unsigned():
    model = graph(f"{INPUT}  {WEIGHT}  y = Conv(d, k)", z=np.int8(-3))
    check_pass(UnsignedIntegers, model, f"{Q} {DQ} {DQ} Conv", tolerance=0)
    assert not any(value.dtype == q.INT8 for value in q.all_values(model))


def test_weights_on_7_bits_stay_signed():
    body = f"q = {Q}(x, s, z)  r = Clip(q, , top)  d = {DQ}(r, s, z)  {WEIGHT}  y = Conv(d, k)"
    check_untouched(UnsignedIntegers, graph(body))
