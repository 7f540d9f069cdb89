import pytest
from helpers import parse

from export_model.providers import fit as fitting
from export_model.providers.lookup import provider_named


def predict_for(model, provider):
    return fitting.predict_for(model, provider_named(provider))


def between(line, shape="2,4"):
    text = f"(float[{shape}] x) => (float[] y) {{ a = Relu(x) {line} y = Relu(b) }}"
    return parse(text, flat=[-1], w=(4,), six=[2, 2, 2, 1, 1, 1], m=(4, 4))


@pytest.mark.parametrize(
    ("line", "shape", "reason"),
    [
        ("b = Neg(a)", "2,4", "does not take this op"),
        ("b = Reshape(a, flat)", "n,4", "static shape"),
        ("b = MatMul(a, w)", "2,4", "1-D"),
        ("b = Gemm<alpha=2.0>(a, m)", "2,4", "alpha"),
        ("b = LayerNormalization(a, a)", "4", "must be constants"),
    ],
)
def test_a_refused_node_splits_coreml_in_two(line, shape, reason):
    fit = predict_for(between(line, shape), "coreml")
    assert fit.partitions == 2
    assert [reason in each.reason for each in fit.fallbacks] == [True]


def test_rank_six_stays_on_the_cpu():
    fit = predict_for(between("b = Reshape(a, six)"), "coreml")
    assert [each.op for each in fit.fallbacks] == ["Reshape", "Relu"]


def test_refusals_side_by_side_make_one_split():
    assert (
        predict_for(
            between("c = Neg(a) d = Abs(a) e = Tanh(a) f = Add(c, d) b = Add(e, f)"), "coreml"
        ).partitions
        == 2
    )


def test_coreml_gives_back_a_partition_that_only_moves_data():
    fit = predict_for(between("c = Neg(a) d = Transpose(c) b = Neg(d)"), "coreml")
    assert fit.partitions == 2
    assert "only move data" in fit.fallbacks[-1].reason


def test_cuda_needs_a_kernel_for_the_op_its_type_and_its_opset():
    assert [
        each.reason for each in predict_for(between("b = Det(a)", "4,4"), "cuda").fallbacks
    ] == ["no CUDA kernel"]
    (typed,) = predict_for(
        between("c = Cast<to=3>(a) d = Clip(c) e = Relu(d) b = Cast<to=1>(e)"), "cuda"
    ).fallbacks
    assert (typed.op, typed.reason) == ("Relu", "no CUDA kernel for int8")
    model = between("b = InstanceNormalization(a, w, w)", "1,4,4")
    assert not predict_for(model, "cuda").fallbacks
    model.opset_imports[""] = 22
    assert [each.reason for each in predict_for(model, "cuda").fallbacks] == [
        "no CUDA kernel at opset 22"
    ]


def test_shape_arithmetic_does_not_split_cuda():
    fit = predict_for(
        between("s = Shape(a) t = Concat<axis=0>(flat, s) b = Reshape(a, t)", "n,4"), "cuda"
    )
    assert (fit.partitions, [each.shape_arithmetic for each in fit.fallbacks]) == (1, [True])
