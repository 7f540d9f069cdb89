import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import check_pass, check_untouched, feeds, ops, parse, run

import export_model
from export_model.graph import query as q
from export_model.providers import kernel_table
from export_model.providers.fit import predict_for
from export_model.providers.lookup import provider_named
from export_model.targets.webgpu import buffers
from export_model.targets.webgpu.attention import (
    AttentionSizes,
    CentreValues,
    SplitHeads,
    attention_sizes,
)
from export_model.targets.webgpu.layout import ChannelsLastBias, FuseScaleAndShift, HoldTransposes
from export_model.targets.webgpu.small_tanh import SeriesNearZero
from export_model.targets.webgpu.split_sums import SplitSums
from export_model.targets.webgpu.stay_on_gpu import StayOnGpu
from export_model.targets.webgpu.unsupported_ops import RewriteForWebGpu


def halves(*shape):
    return (np.random.default_rng(0).standard_normal(shape) / 8).astype(np.float16)


def layer(x, call, then="Relu", **weights):
    return parse(f"(float16[{x}] x) => (float16[] y) {{ a = {call} y = {then}(a) }}", **weights)


def with_known_output(model):
    model.graph.outputs[0].shape = model.graph[-1].inputs[0].shape
    return model


@pytest.mark.parametrize(
    ("x", "call", "weights", "form"),
    [
        ("n,322,4,4", "Conv<pads=[1,1,1,1], strides=[2,1]>(x, w, b)", [(5, 322, 3, 3), (5,)], "in 2 parts"),
        ("n,1200,9", "Conv(x, w)", [(2, 1200, 5)], "in 3 parts"),
        ("n,2,5120", "MatMul(x, w)", [(5120, 3)], "in 2 parts"),
        ("2565", "MatMul(x, w)", [(2565, 3)], "in 3 parts"),
        ("n,3072", "Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", [(3, 3072), (3,)], "in 2 parts"),
    ],
)  # fmt: skip
def test_long_sums_are_split(x, call, weights, form):
    model = layer(
        x, call, **{name: halves(*shape) for name, shape in zip("wb", weights, strict=False)}
    )
    step = check_pass(SplitSums, with_known_output(model), tolerance=2e-3)
    assert [decision.form for decision in step.decisions] == [form]
    assert ops(model).count("Conv") in (0, int(form.split()[1]))


def test_the_last_layer_is_split_finer():
    def conv(then):
        return with_known_output(layer("1,128,3,3", "Conv(x, w)", then, w=halves(3, 128, 3, 3)))

    check_untouched(SplitSums, conv("Relu"))
    last = conv("Cast<to=10>")
    check_pass(SplitSums, last, tolerance=2e-3)
    assert ops(last).count("Conv") == 5


def test_other_sums_are_left():
    wide = layer("2,512", "MatMul(x, w)", "Cast<to=10>", w=halves(512, 65))
    check_untouched(SplitSums, wide)
    check_untouched(
        SplitSums, parse("(float[2,4096] x) => (float[2,2] y) { y = MatMul(x, w) }", w=(4096, 2))
    )
    check_untouched(SplitSums, layer("4096,4096", "MatMul(x, x)"))
    check_untouched(SplitSums, layer("2,2579", "MatMul(x, w)", w=halves(2579, 2)), "do not divide")
    grouped = layer("1,600,3,3", "Conv<group=2>(x, w)", w=halves(2, 300, 3, 3))
    check_untouched(SplitSums, grouped, "do not divide")


def attention(dtype="float16", mask="", causal=0, keys="k"):
    return parse(
        f"""({dtype}[n,s,5,4] x, {dtype}[n,{keys},5,4] c, {dtype}[n,{keys},5,4] v{mask and f", {mask} m"}) => ({dtype}[n,s,5,4] y) {{
        [layer] y = export_model.WholeAttention<scale=0.5, causal={causal}>(x, c, v{mask and ", m"}) }}"""
    )


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["", "bool[n,1,1,k]", "float16[n,5,s,k]"])
def test_values_are_centred_and_fully_masked_rows_stay_zero(mask, causal):
    model = attention(mask=mask, causal=causal)
    inputs = feeds(model, n=2, s=4, k=6)
    inputs["v"] += 3
    if mask:
        inputs["m"][1] = False if "bool" in mask else -np.inf
    algorithms = {"layer": AttentionSizes(scores_per_head=0, max_keys=None)}
    check_pass(lambda: CentreValues(algorithms), model, inputs=inputs, tolerance=2e-3)
    assert q.made_by(next(n for n in model.graph if n.name == "layer").inputs[2], "Sub")


def test_centring_goes_by_the_most_keys_that_are_accepted():
    def algorithms(model, **rule):
        return attention_sizes(model, {"x": (1, 8, 5, 4), "c": (1, 16, 5, 4)}, {"k": rule})

    assert algorithms(attention()) == {"layer": {"scores_per_head": 256, "max_keys": None}}
    assert algorithms(attention(), limit=513) == {
        "layer": {"scores_per_head": 256, "max_keys": 513}
    }
    for model, rule in [
        (attention(), {"limit": 512}),
        (attention(keys=77), {}),
        (attention("float"), {}),
    ]:
        check_untouched(lambda: CentreValues(algorithms(model, **rule)), model)  # noqa: B023


@pytest.mark.parametrize("mask", ["", "bool[n,1,1,k]", "float[1,5,s,k]"])
def test_heads_are_split_until_their_scores_fit(mask):
    model, algorithms = (
        attention("float", mask, causal=1),
        {"layer": AttentionSizes(scores_per_head=1 << 24, max_keys=1)},
    )
    check_pass(lambda: SplitHeads(algorithms), model)
    assert [q.dims(n.inputs[0])[2] for n in model.graph if n.op_type == "WholeAttention"] == [
        2,
        2,
        1,
    ]
    check_untouched(
        lambda: SplitHeads({"layer": AttentionSizes(scores_per_head=1 << 22, max_keys=1)}),
        attention("float", mask),
    )


def test_a_tensor_past_the_buffer_limit_is_noted(tmp_path, monkeypatch):
    model = parse("(float16[n,1] x) => (float16[n,m] y) { t = Transpose(x) y = MatMul(x, t) }")
    assert buffers.caution(model, {"x": (8192, 1)}) is None
    assert "1 tensor. The largest, 'y', takes 134.3 MB" in buffers.caution(model, {"x": (8193, 1)})
    monkeypatch.setattr(buffers, "BUFFER_LIMIT", 4000)
    report = export_model.export(
        torch.nn.Linear(32, 32),
        (torch.ones(1, 32),),
        tmp_path / "out",
        optimize_for="webgpu",
        providers=["cpu"],
    )
    assert ["buffer limit" in note and "'weight'" in note for note in report.notes].count(True) == 1


def stay_on_gpu():
    return StayOnGpu(lambda node: kernel_table.has_kernel(node, "export_model.providers.webgpu"))


POSITIONS = "s = Shape(x) wide = Cast<to=1>(s) f = Sqrt(wide)"


@pytest.mark.parametrize(
    ("body", "moved"),
    [
        (
            "i = Cast<to=7>(f) a = Add(i, two) b = Min(a, two) c = Cast<to=1>(b) y = Mul(c, x)",
            ["Add", "Min"],
        ),
        ("i = Cast<to=7>(f) e = Equal(i, two) y = Where(e, x, zero)", ["Equal"]),
        ("p = Less(x, zero) i = Cast<to=7>(p) m = Mul(i, two) y = Cast<to=1>(m)", ["Mul"]),
        ("p = Less(x, zero) t = Transpose(p) y = Where(t, x, zero)", ["Transpose"]),
        ("p = Less(x, zero) g = Greater(x, zero) o = Or(p, g) y = Where(o, x, zero)", []),
    ],
)
def test_small_integers_and_flags_stay_on_the_gpu(body, moved):
    model = parse(
        f"(float[n,n] x) => (float[k,l] y) {{ {POSITIONS} {body} }}", two=2, zero=np.float32(0)
    )
    check_pass(stay_on_gpu, model, inputs={"x": 3 * feeds(model, n=2)["x"]}, tolerance=0)
    assert "Or" not in ops(model)
    narrowed = [
        n.op_type
        for n in model.graph
        if n.op_type != "Cast" and n.inputs[0].dtype == ir.DataType.INT32
    ]
    assert narrowed == moved


@pytest.mark.parametrize(
    "body",
    [
        "i = Cast<to=7>(f) y = Add(i, given)",
        "i = Cast<to=7>(f) y = Add(i, large)",
        "i = Cast<to=7>(f) y = Mul(i, i)",
        "i = ArgMax(x) y = Add(i, i)",
        "i = Cast<to=7>(x) y = Add(i, i)",
        "y = Add(given, given)",
    ],
)
def test_integers_that_may_need_64_bits_are_left(body):
    model = parse(
        f"(float[n] x, int64[1] given) => (int64[m] y) {{ {POSITIONS} {body} }}", large=1 << 40
    )
    check_untouched(stay_on_gpu, model)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_log_sum_exp_is_shifted(keepdims):
    def model(op):
        text = f"(float[3,4] x) => (float[3{',1' * keepdims}] y) {{ y = {op}<keepdims={keepdims}>(x, a) }}"
        return parse(text, a=[-1])

    shifted, x = (
        model("ReduceLogSumExp"),
        np.float32([[1, 2, 3, 4], [500, 501, 0, -np.inf], [-900] * 4]),
    )
    check_pass(RewriteForWebGpu, shifted, inputs={"x": x})
    assert np.isneginf(run(shifted, {"x": np.full_like(x, -np.inf)})[0]).all()
    check_untouched(RewriteForWebGpu, model("ReduceSum"))


@pytest.mark.parametrize(
    "op", ["Celu<alpha=2.0>", "LogSoftmax<axis=0>", "Selu", "Sign", "Softsign"]
)
def test_ops_that_would_run_on_the_cpu_are_rewritten(op):
    model, provider = (
        parse(f"(float[2,4] x) => (float[2,4] y) {{ y = {op}(x) }}"),
        provider_named("webgpu"),
    )
    assert len(predict_for(model, provider).fallbacks) == 1
    check_pass(RewriteForWebGpu, model, inputs={"x": np.float32([[-3, -0.5, 0, 2], [1, 0, -7, 9]])})
    assert predict_for(model, provider).fallbacks == []
    check_untouched(RewriteForWebGpu, parse("(int64[2] x) => (int64[2] y) { y = Sign(x) }"))


def test_a_tanh_of_small_values_is_written_as_a_series():
    def model():
        return parse("(float[n] x) => (float[n] y) { [bend] y = Tanh(x) }")

    x = np.float32([-1e30, -2, -0.031, 0, 1e-7, 0.03, 0.032, 5])
    check_pass(lambda: SeriesNearZero({"bend": 1e-6}), model(), inputs={"x": x}, tolerance=1e-8)
    check_untouched(lambda: SeriesNearZero({}), model())


def test_a_bias_on_a_convolution_is_written_channels_last():
    def model(first):
        text = f"(float[n,4,3,3] x, float[n,4] t) => (float[n,4,3,3] y) {{ a = {first} r = Reshape(t, s) y = Add(a, r) }}"
        return parse(text, w=(4, 4, 1, 1), s=[0, 4, 1, 1])

    check_pass(ChannelsLastBias, model("Conv(x, w)"), "Conv Unsqueeze Transpose Add")
    check_untouched(ChannelsLastBias, model("Relu(x)"))


def test_a_transposed_bias_is_held():
    def model(first):
        return parse(
            f"(float[n,n,n] x) => (float[1,n,n,n] y) {{ t = {first} y = Unsqueeze(t, a) }}", a=[0]
        )

    check_pass(
        HoldTransposes, model("Transpose<perm=[2,0,1]>(x)"), "Transpose Shape Concat Reshape"
    )
    check_untouched(HoldTransposes, model("Relu(x)"))


def test_a_group_norms_scale_and_shift_become_one_op():
    def model(shape):
        text = """(float[1,2,18] x) => (float[1,4,3,3] y) {
            n = InstanceNormalization(x, one, one) r = Reshape(n, s) m = Mul(r, g) y = Add(m, b) }"""
        return parse(text, one=(2,), s=[1, 4, 3, 3], g=(4, 1, 1), b=shape)

    check_pass(
        FuseScaleAndShift, model((4, 1, 1)), "InstanceNormalization Reshape BatchNormalization"
    )
    check_untouched(FuseScaleAndShift, model((4, 3, 3)))


def test_the_check_of_an_index_is_dropped_and_no_other_choice():
    def lookup(fill):
        text = "(float[5] x, bool[3] i) => (float[3] y) { w = Cast<to=7>(i) n = Less(w, zero) c = Where(n, fill, w) y = Gather(x, c) }"
        return parse(text, zero=np.int64(0), fill=np.int64(fill))

    check_pass(stay_on_gpu, lookup(-(2**31)), "Cast Gather")
    check_untouched(lambda: StayOnGpu(lambda node: True), lookup(1))
