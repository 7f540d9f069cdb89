"""Other opsets. onnx's checker says that a graph is legal there, and onnxruntime that it is equal."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import assert_close, check_pass, check_untouched, feeds, ops, parse, run

from export_model import InputError
from export_model.passes.opsets.converting import ConvertOpset
from export_model.passes.opsets.standard_ops import (
    StandardAttention,
    StandardRmsNorm,
    StandardRotary,
)

F = np.float32
CONSTANTS = {
    "last": [-1], "both": [0, -1], "one": np.int64(1), "pads": [0, 2, 1, 0, 1, 2], "two": [1, 2],
    "scales": F([2, 1.5]), "sizes": [7, 3], "half": F(0.5),
    "mask": np.uint8(1),
}  # fmt: skip


def graph(nodes, given="float[b,4,n] x", result="float[?,?,?]"):
    used = {k: x for k, x in CONSTANTS.items() if k in nodes}
    return parse(f"({given}) => ({result} y) {{ {nodes} }}", **used)


def at_23(model):
    ConvertOpset(23)(model)
    return model


@pytest.mark.parametrize(
    "model",
    [
        ("y = Gelu(x)",),
        ('y = Gelu<approximate="tanh">(x)',),
        ("y = Mish(x)",),
        ("y = ReduceMean(x, both)",),
        ("y = ReduceL2<noop_with_empty_axes=1>(x, last)",),
        ("y = ReduceMax(x)",),
        ("p = Greater(x, half) a = ReduceMin(p, last) y = Cast<to=1, saturate=1>(a)",),
        ("a, y, c = Split<axis=2, num_outputs=3>(x)",),
        ("a, c, y = Split<axis=-1, num_outputs=3>(x)",),
        ('y = Pad<mode="wrap">(x, pads)',),
        ("y = Pad(x, two, half, last)",),
        ('y = Resize<mode="linear", axes=[1,2]>(x, , scales)',),
        ("y = Resize<axes=[2,1], antialias=0>(x, , , sizes)",),
        ("y = AveragePool<kernel_shape=[2], dilations=[1]>(x)",),
        ("a = Abs(x) u = Cast<to=2>(a) l = BitwiseAnd(u, mask) y = Cast<to=1>(l)",),
        ("y = DFT(x, , one)", "float[b,n,1] x"),
        ("y = DFT(x)", "float[b,4,n,2] x", "float[?,?,?,?]"),
        ("y = GridSample(x, g)", "float[b,2,n,5] x, float[b,3,3,2] g", "float[?,?,?,?]"),
        ("h = Cast<to=10>(x) i = IsInf(h) y = Where(i, half, x)",),
    ],
    ids=lambda model: model[0],
)
def test_an_op_is_rewritten_for_each_older_opset(model):
    inputs = feeds(graph(*model), n=8)
    (expected,) = run(graph(*model), inputs)
    for opset, ir_version in ((19, 9), (18, 8), (17, 8)):
        ConvertOpset(opset)(older := graph(*model))
        assert (older.opset_imports[""], older.ir_version) == (opset, ir_version)
        onnx.checker.check_model(ir.to_proto(older), full_check=True)
        assert_close(run(older, inputs)[0], expected)


@pytest.mark.parametrize(
    ("model", "words", "opset"),
    [
        (('y = Resize<mode="linear", antialias=1, axes=[1,2]>(x, , scales)',), "antialias=1", 18),
        (
            ('u = Abs(x) i = Cast<to=7>(u) y = ScatterElements<reduction="max">(x, i, u)',),
            "max",
            18,
        ),
        (("y = AveragePool<kernel_shape=[2], dilations=[2]>(x)",), "dilations", 19),
        (("y = ReduceMean(x, a)", "float[b,4,n] x, int64[1] a"), "computed", 18),
        (("y = BitwiseNot(x)", "int64[2] x", "int64[2]"), "BitwiseNot", 18),
        (
            ("y = GridSample(x, g)", "float[1,1,2,2,2] x, float[1,2,2,2,3] g", "float[1,1,2,2,2]"),
            "volume",
            20,
        ),
    ],
)
def test_what_an_older_opset_lacks_is_refused_with_the_opset_that_has_it(model, words, opset):
    with pytest.raises(InputError, match=f"{words}.* needs opset {opset}"):
        ConvertOpset(17)(graph(*model))
    ConvertOpset(opset)(enough := graph(*model))
    onnx.checker.check_model(ir.to_proto(enough), full_check=True)


def attention(attributes="scale=0.3", keys="s", mask="", heads=2, dtype="float"):
    given = (
        f"{dtype}[b,s,{heads},8] q, {dtype}[b,{keys},{heads},8] k, {dtype}[b,{keys},{heads},4] v"
    )
    call = f"export_model.WholeAttention<{attributes}>(q, k, v{', m' * bool(mask)})"
    return parse(f"({given}{mask}) => ({dtype}[b,s,{heads},4] y) {{ y = {call} }}")


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"attributes": "scale=0.0"},
        {"attributes": "scale=-0.5, causal=1"},
        {"attributes": "scale=0.3, causal=1", "keys": "t"},
        {"attributes": "scale=0.3, causal=1", "mask": ", float[1,2,s,s] m"},
        {"keys": "t", "mask": ", bool[b,1,1,t] m"},
        {"keys": "t", "mask": ", bool[b,1,s,1] m"},  # some rows allow no key
    ],
)
def test_attention_becomes_the_standard_op(form):
    model = at_23(attention(**form))
    check_pass(StandardAttention, model, s=5, t=7)
    assert "Attention" in ops(model) and "WholeAttention" not in ops(model)


def test_attention_stays_where_the_standard_op_has_no_kernel_or_no_head_count():
    check_untouched(StandardAttention, at_23(attention(dtype="double")), "fp32 and fp16")
    check_untouched(StandardAttention, at_23(attention(heads="h")), "dynamic")


def rms_norm(axes=(-1,)):
    text = """(float[b,s,16] x) => (float[b,s,16] y) { p = Mul(x, x)  m = ReduceMean(p, axes)
        a = Add(m, e)  d = Sqrt(a)  n = Div(x, d)  y = Mul(g, n) }"""
    return parse(text, axes=list(axes), e=F(0.1), g=(16,))


def rotary(second="f"):
    text = f"""(float[b,4,s,16] x, float[b,1,s,8] f, float[b,1,s,8] g) => (float[b,4,s,16] y) {{
        t = Concat<axis=-1>(f, {second})  c = Cos(t)  s = Sin(t)
        low = Slice(x, zero, half, last)  high = Slice(x, half, end, last)  n = Neg(high)
        swapped = Concat<axis=3>(n, low)  plain = Mul(x, c)  turned = Mul(s, swapped)
        y = Add(plain, turned) }}"""
    return parse(text, zero=[0], half=[8], end=[99], last=[-1])


def test_norm_and_rotary_become_the_standard_ops():
    check_pass(StandardRmsNorm, at_23(rms_norm()), "RMSNormalization")
    check_pass(StandardRotary, model := at_23(rotary()), s=5)
    assert "RotaryEmbedding" in ops(model) and "com.microsoft" not in model.opset_imports
    check_untouched(StandardRmsNorm, at_23(rms_norm(axes=[1])))
    check_untouched(StandardRotary, at_23(rotary(second="g")), "different angles")


def test_no_standard_op_is_used_before_opset_23():
    for make, model in (
        (StandardAttention, attention()),
        (StandardRmsNorm, rms_norm()),
        (StandardRotary, rotary()),
    ):
        ConvertOpset(22)(model)
        check_untouched(make, model)
