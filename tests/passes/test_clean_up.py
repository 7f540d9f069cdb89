"""The small passes that every graph gets."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import check_pass, check_untouched, exported, op_counts, parse

from export_model.passes.cleanup.deduplicate import Deduplicate
from export_model.passes.cleanup.fold_batch_norm import FoldBatchNorm
from export_model.passes.cleanup.fold_constants import FoldConstants
from export_model.passes.cleanup.fold_weights import FoldWeights
from export_model.passes.cleanup.no_ops import RemoveNoOps
from export_model.passes.cleanup.reshapes import SimplifyReshapes

f32 = np.float32
CONSTANTS = {
    "zero": f32(0),
    "one": f32(1),
    "tiny": f32(1e-12),
    "nearly": f32(1.000005),
    "ones": np.ones((2, 1, 1), f32),
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "end": [2**63 - 1],
    "pads": [0] * 4,
}


def around(line):
    rank = "?,?,?" if "ones" in line else "?,?"
    return parse(f"(float[n,4] x) => (float[{rank}] y) {{ a = {line} y = Relu(a) }}", **CONSTANTS)


@pytest.mark.parametrize(
    "line",
    [
        "Add(zero, x)",
        "Sub(x, zero)",
        "Mul(x, one)",
        "Div(x, one)",
        "Pow(x, one)",
        "Slice(x, i0, end, i0)",
        "Pad(x, pads)",
        "Cast<to=1>(x)",
        "Concat<axis=0>(x)",
        "Identity(x)",
    ],
)
def test_no_ops_go(line):
    check_pass(RemoveNoOps, around(line), "Relu")


@pytest.mark.parametrize(
    "line",
    [
        "Add(x, tiny)",
        "Mul(x, nearly)",
        "Sub(zero, x)",
        "Div(one, x)",
        "Mul(x, ones)",
        "Slice(x, i1, end, i0)",
        "Slice(x, i0, end, i0, i2)",
    ],
)
def test_near_no_ops_stay(line):
    check_untouched(RemoveNoOps, around(line))


def test_an_input_that_is_also_an_output_keeps_both_names():
    check_pass(
        RemoveNoOps,
        parse("(float[4] x) => (float[4] y) { y = Mul(x, one) }", one=f32(1)),
        "Identity",
    )


def test_an_epsilon_survives_a_whole_export(tmp_path):
    model = exported(
        lambda x: x / (x.abs().sum() + 1e-12) * 1.000005, (torch.randn(4),), tmp_path / "out"
    )
    assert op_counts(tmp_path / "out")["Add"] == op_counts(tmp_path / "out")["Mul"] == 1
    np.testing.assert_array_equal(model(torch.zeros(4)), np.zeros(4))


def test_a_computed_target_becomes_constant():
    model = parse(
        "(float[n,m,8] x) => (float[n,m,2,4] y) { s = Shape<end=2>(x) t = Concat<axis=0>(s, tail) "
        "y = Reshape(x, t) }",
        tail=[2, 4],
    )
    check_pass(SimplifyReshapes, model, "Reshape", n=2, m=5)


def test_views_merge_even_when_the_first_has_another_user():
    model = parse(
        "(float[n,8] x) => (float[n,8,1,1] y, float[n,8,1] a) { a = Unsqueeze(x, last) y = "
        "Unsqueeze(a, last) }",
        last=[-1],
    )
    check_pass(SimplifyReshapes, model, "Unsqueeze Reshape")


def test_a_target_with_two_new_dynamic_sizes_stays_computed():
    check_untouched(
        SimplifyReshapes,
        parse("(float[k,8] x, int64[3] t) => (float[n,m,8] y) { y = Reshape(x, t) }"),
    )


def test_equal_constants_and_nodes_are_shared():
    model = parse(
        "(float[4] x) => (float[4] y) { a = Mul(x, c) b = Mul(x, d) y = Add(a, b) }",
        c=f32(2),
        d=f32(2),
    )
    check_pass(Deduplicate, model, "Mul Add")


@pytest.mark.parametrize(
    "pair",
    [
        "a = RandomNormalLike(x) b = RandomNormalLike(x)",
        "a = Elu<alpha=1.0>(x) b = Elu<alpha=2.0>(x)",
    ],
)
def test_random_or_different_nodes_are_not_shared(pair):
    check_untouched(Deduplicate, parse(f"(float[4] x) => (float[4] y) {{ {pair} y = Sub(a, b) }}"))


def test_small_constants_fold():
    check_pass(
        FoldConstants,
        parse("(float[4] x) => (float[4] y) { a = Exp(c) y = Add(x, a) }", c=(4,)),
        "Add",
    )


@pytest.mark.parametrize("step", [FoldConstants, FoldWeights])
def test_a_weight_stored_in_fp16_is_not_widened(step):
    check_untouched(
        step,
        parse(
            "(float[99] x) => (float[99] y) { a = Cast<to=1>(w) y = Add(x, a) }",
            w=np.ones(99, np.float16),
        ),
    )


def test_a_large_result_is_not_stored():
    check_untouched(
        FoldConstants,
        parse(
            "(float[1] x) => (float[?,?] y) { a = Expand(c, s) y = Add(x, a) }",
            c=(1,),
            s=[1000, 1000],
        ),
    )


def test_weights_fold_lazily():
    model = parse(
        "(float[2,100] x) => (float[2,200] y) { t = Transpose(w) y = MatMul(x, t) }", w=(200, 100)
    )
    check_pass(FoldWeights, model, "MatMul")
    assert [type(value.const_value) for value in model.graph.initializers.values()] == [
        ir.LazyTensor
    ]


def test_the_parts_of_a_weight_fold_unless_the_whole_is_needed():
    text = """(float[2,100] x) => (float[2,200] y) { a, b, c = Split<axis=-1>(w, sizes)
        t = Concat<axis=1>(c, a)  p = MatMul(x, t)  y = %s }"""
    sizes = [120, 30, 80]
    check_pass(FoldWeights, parse(text % "Relu(p)", w=(100, 230), sizes=sizes), "MatMul Relu")
    whole = text.replace("y = %s", "m = ReduceMax(w)  y = Add(p, m)")
    check_untouched(FoldWeights, parse(whole, w=(100, 230), sizes=sizes))


def test_a_row_and_a_column_are_not_spread_into_a_large_table():
    text = "(float[300] x) => (float[300,300] y) { t = Add(row, column) y = Mul(x, t) }"
    check_untouched(FoldWeights, parse(text, row=(300,), column=(300, 1)))
    check_pass(FoldWeights, parse(text, row=(300,), column=(300, 300)), "Mul")


def test_a_tied_weight_is_not_stored_twice():
    model = parse(
        "(float[2,100] x) => (float[2,100] y) { t = Transpose(w) a = MatMul(x, t) y = MatMul(a, w) "
        "}",
        w=(200, 100),
    )
    check_untouched(FoldWeights, model)


def conv_and_norm(outputs):
    text = f"(float[2,3,5,5] x) => ({outputs}) {{ a = Conv(x, w, b) y = BatchNormalization(a, g, b, m, v) }}"
    return parse(text, w=(4, 3, 3, 3), b=(4,), g=(4,), m=(4,), v=np.array([0.5, 1, 2, 1e-4], f32))


def test_batch_norm_folds_into_its_convolution():
    check_pass(FoldBatchNorm, conv_and_norm("float[2,4,3,3] y"), "Mul Conv")


def conv_and_affine(shape):
    text = "(float[2,3,6,6] x) => (float[2,4,4,4] y) { a = Conv(x, w) m = Mul(a, s) y = Add(t, m) }"
    return parse(text, w=(4, 3, 3, 3), s=shape, t=shape)


def test_a_frozen_batch_norm_folds_only_if_it_is_by_channel():
    check_pass(FoldBatchNorm, conv_and_affine((1, 4, 1, 1)), "Mul Conv")
    check_untouched(FoldBatchNorm, conv_and_affine((4,)))
    check_untouched(FoldBatchNorm, conv_and_affine((4, 1)))


@pytest.mark.parametrize(("op", "shape"), [("Conv", (4, 3, 3, 3)), ("ConvTranspose", (3, 4, 2, 2))])
def test_a_chain_of_scales_and_shifts_folds(op, shape):
    text = f"""(float[2,3,6,6] x) => (float[2,4,?,?] y) {{ a = {op}(x, w) b = Add(a, t)
        c = BatchNormalization(b, p, p, p, p) d = Mul(s, c) y = Add(d, s) }}"""
    model = parse(text, w=shape, t=(1, 4, 1, 1), p=f32([1, 2, 3, 4]), s=f32([0.7]))
    check_pass(FoldBatchNorm, model, f"Mul {op}")


def test_a_number_that_adds_an_axis_or_is_infinite_does_not_fold():
    text = "(float[2,3,6,6] x) => (float[] y) { a = Conv(x, w) y = Add(a, t) }"
    for number in (np.ones((1,) * 5, f32), f32(np.inf)):
        check_untouched(FoldBatchNorm, parse(text, w=(4, 3, 3, 3), t=number))


def test_batch_norm_stays_when_the_convolution_is_an_output():
    check_untouched(FoldBatchNorm, conv_and_norm("float[2,4,3,3] y, float[2,4,3,3] a"))


@pytest.mark.parametrize(("first", "dropped"), [(0, True), (1, False)])
def test_a_mask_that_allows_every_key_is_dropped(first, dropped):
    model = parse(
        """(float[1,s,2,4] x) => (float[1,s,2,4] y) {
            t = Shape<start=1, end=2>(x) n = Squeeze(t) r = Range(zero, n, one) u = Unsqueeze(r, axes)
            mask = GreaterOrEqual(u, first) y = export_model.WholeAttention<scale=1.0>(x, x, x, mask) }""",
        zero=0,
        one=1,
        first=first,
        axes=[0, 1, 2],
    )
    check_pass(RemoveNoOps, model, "WholeAttention") if dropped else check_untouched(
        RemoveNoOps, model
    )


@pytest.mark.parametrize(("axis", "expected"), [(2, "Softmax"), (1, None)])
def test_views_around_a_softmax_go_if_they_keep_its_axis(axis, expected):
    text = f"(float[2,3,4] x) => (float[2,3,4] y) {{ a = Flatten<axis={axis}>(x) b = Softmax(a) y = Reshape(b, s) }}"
    model = parse(text, s=[2, 3, 4])
    check_pass(SimplifyReshapes, model, expected) if expected else check_untouched(
        SimplifyReshapes, model
    )


def test_equal_nodes_that_omit_different_outputs_are_both_kept():
    text = """(float[2,4] x) => (float[2,4] y) { a, mean = LayerNormalization(x, g)
        b, other, deviation = LayerNormalization(x, g) y = Sum(a, b, mean, deviation) }"""
    model = parse(text, g=(4,))
    model.graph[0].resize_outputs(3)
    for omitted in (model.graph[0].outputs[2], model.graph[1].outputs[1]):
        omitted.name, omitted.type, omitted.shape = "", None, None
    check_untouched(Deduplicate, model)
