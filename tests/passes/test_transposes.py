import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import assert_close, check_pass, check_untouched, feeds, ops, parse, run
from hypothesis import given, settings
from hypothesis import strategies as st

from export_model.graph import query as q
from export_model.graph.composite_ops import GROUP_NORM
from export_model.passes.layout.transposes import CancelTransposes, count_transposes

GO, BACK = "Transpose<perm=[1,2,0]>", "Transpose<perm=[2,0,1]>"


def test_two_compose_into_one():
    model = parse(f"(float[2,3,4] x) => (float[4,2,3] y) {{ a = {GO}(x) y = {GO}(a) }}")
    check_pass(CancelTransposes, model, "Transpose")


@pytest.mark.parametrize(
    ("middle", "left"),
    [
        ("b = Relu(a)", "Relu"),
        ("c = Cast<to=11>(a) b = Cast<to=1>(c)", "Cast Cast"),
        ("b = Concat<axis=-1>(a, a)", "Concat"),
        ("c, d = Split<axis=1, num_outputs=2>(a) b = Mul(c, d)", "Split Mul"),
        ("b = Slice(a, one, three, zero)", "Slice"),
        ("b = Slice(a, one, three)", "Slice"),
        ("b = Pad(a, pads)", "Gather Pad"),
        ("b = Pad(a, pair, , one)", "Pad"),
        ("b = ReduceSum(a, one)", "ReduceSum"),
    ],
)
def test_cancels_across(middle, left):
    text = f"(float[n,3,4] x) => (float[?,?,?] y) {{ a = {GO}(x) {middle} y = {BACK}(b) }}"
    model = parse(text, zero=[0], one=[1], three=[3], pair=[1, 2], pads=[0, 1, 2, 3, 0, 1])
    check_pass(CancelTransposes, model, left, n=5)


def test_a_reduction_that_drops_an_axis_absorbs_it():
    model = parse(
        f"(float[2,3,4] x) => (float[3,4] y) {{ a = {GO}(x) y = ReduceMax<keepdims=0>(a, last) }}",
        last=[-1],
    )
    check_pass(CancelTransposes, model, "ReduceMax")


def test_weights_are_transposed_for_free():
    model = parse(
        f"(float[2,3,4] x) => (float[2,3,4] y) {{ a = {GO}(x) b = Add(a, w) y = {BACK}(b) }}",
        w=(4, 2),
    )
    check_pass(CancelTransposes, model)
    assert count_transposes(model) == 0


def test_a_value_that_is_also_an_output_keeps_its_layout():
    model = parse(
        f"(float[3,3,3] x) => (float[3,3,3] y, float[3,3,3] b) {{ a = {GO}(x) b = Relu(a) y = "
        f"{BACK}(b) }}"
    )
    check_pass(CancelTransposes, model, "Relu Transpose")


def test_only_the_part_of_a_region_that_gains_moves():
    model = parse(
        f"""(float[2,3,4] x, float[3,4,2] other) => (float[2,3,4] y, float[3,4,2] z) {{
            a = {GO}(x) b = Relu(a) y = {BACK}(b) z = Add(b, other) }}"""
    )
    check_pass(CancelTransposes, model, "Relu Transpose Add")


def test_works_in_subgraphs_and_keeps_what_they_read():
    model = parse(
        f"""(float[3,3,3] x, bool c) => (float[3,3,3] y, float[3,3,3] z) {{
            a = {GO}(x) b = Relu(a) y = {BACK}(b)
            z = If(c) <then_branch = t () => (float[3,3,3] p) {{ i = {GO}(x) j = Abs(i) p = {BACK}(j) }},
                       else_branch = e () => (float[3,3,3] r) {{ r = Neg(b) }}> }}"""
    )
    original = model.clone()
    check_pass(CancelTransposes, model)
    assert count_transposes(model) == 1
    for flag in (True, False):
        inputs = feeds(model) | {"c": np.array(flag)}
        np.testing.assert_array_equal(run(model, inputs), run(original, inputs))


def test_moving_only_unit_axes_is_a_reshape():
    model = parse("(float[n,1,m] x) => (float[1,n,m] y) { y = Transpose<perm=[1,0,2]>(x) }")
    check_pass(CancelTransposes, model, "Shape Shape Concat Reshape", n=2, m=5)


def test_an_einsum_that_only_permutes_joins_in():
    model = parse(
        f'(float[2,3,4] x) => (float[2,3,4] y) {{ a = Einsum<equation="abc->bca">(x) y = {BACK}(a) }}'
    )
    check_pass(CancelTransposes, model, "Identity")


def test_channels_last_crosses_norms_reshapes_and_pointwise_convolutions():
    model = parse(
        """(float[n,4,5,8] x) => (float[n,20,6] y) {
            a = Transpose<perm=[0,3,1,2]>(x)
            b = export_model.GroupNorm<groups=2, epsilon=1e-5>(a, g, g)
            c = Conv(b, w, bias) d = Reshape(c, flat) y = Transpose<perm=[0,2,1]>(d) }""",
        g=(8,),
        w=(6, 8, 1, 1),
        bias=(6,),
        flat=[0, 6, 20],
    )
    check_untouched(CancelTransposes, model)
    check_pass(lambda: CancelTransposes((GROUP_NORM, "Conv")), model, tolerance=1e-5)
    assert "Conv" not in ops(model)
    assert [q.rank(n.outputs[0]) for n in model.graph if n.op_type == "Transpose"] == [
        2
    ]  # the weight's


@pytest.mark.parametrize(
    "body",
    [
        f"a = {GO}(x) y = Relu(a)",
        f"a = {GO}(x) y = Add(a, other)",
        f"a = {GO}(x) b = MatMul(a, other) y = {BACK}(b)",
        f"a = {GO}(x) b = Softmax(a) y = {BACK}(b)",
        f"a = {GO}(x) b = ReduceSum(a, axes) y = {BACK}(b)",
    ],
)
def test_stays_where_the_count_would_not_fall(body):
    model = parse(
        f"(float[3,3,3] x, float[3,3,3] other, int64[1] axes) => (float[?,?,?] y) {{ {body} }}"
    )
    check_untouched(CancelTransposes, model)


@st.composite
def graphs(draw):
    """Square shapes, so that a wrong permutation changes values and not only shapes."""
    rank = draw(st.integers(2, 4))
    base = draw(st.permutations(range(rank)))
    perms = st.sampled_from([base, q.inverse(base)]) | st.permutations(range(rank))
    values, lines = ["x", "z"], []
    for index in range(draw(st.integers(2, 14))):
        a, b = draw(st.sampled_from(values[-3:])), draw(st.sampled_from(values))
        v, axis = f"v{index}", draw(st.integers(0, rank - 1))
        transpose = f"{v} = Transpose<perm={list(draw(perms))}>({a})"
        choices = [
            *[transpose] * 5,
            f"{v} = Tanh({a})",
            f"{v} = Sub({a}, {b})",
            f"{v} = Mul({a}, w)",
            f"{v} = Add(row, {a})",
            f"{v} = Softmax<axis={axis}>({a})",
            f"{v}c = Greater({a}, {b}) {v} = Where({v}c, {a}, w)",
            f"{v}c = Concat<axis={axis}>({a}, {b}) {v} = Slice({v}c, one, four, axis{axis})",
            f"{v}c = Concat<axis={axis}>({a}, {b}) {v}d, {v} = Split<axis={axis}, "
            f"num_outputs=2>({v}c)",
            f"{v}c = Pad({a}, pair, , axis{axis}) {v} = Slice({v}c, one, four, axis{axis})",
            f"{v}c = ReduceMax<keepdims={draw(st.integers(0, 1))}>({a}, axis{axis}) {v} = "
            f"Add({v}c, {b})",
        ]
        lines.append(draw(st.sampled_from(choices)))
        values.append(v)
    outputs = {values[-1], *draw(st.lists(st.sampled_from(values[2:]), max_size=2))}
    kind = f"float{[3] * rank}"
    text = f"({kind} x, {kind} z, float[3] row) => ({', '.join(f'{kind} {v}' for v in sorted(outputs))})"
    axes = {f"axis{axis}": [axis] for axis in range(rank)}
    return parse(
        text + "{" + "\n".join(lines) + "}", w=(3,) * rank, one=[1], four=[4], pair=[2, 1], **axes
    )


@settings(max_examples=300)
@given(graphs())
def test_random_graphs_keep_their_values_and_never_gain_transposes(model):
    inputs = feeds(model)
    before, count = run(model, inputs), count_transposes(model)
    CancelTransposes()(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert count_transposes(model) <= count
    for actual, expected in zip(run(model, inputs), before, strict=True):
        assert_close(actual, expected)
    assert not CancelTransposes()(model).modified
