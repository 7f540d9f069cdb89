import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    check_pass,
    check_untouched,
    exported,
    feeds,
    op_counts,
    ops,
    parse,
    run,
)

import export_model
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.flops import count_macs
from export_model.graph.builder import Builder, begin_edit, end_edit, make_names_unique, replace
from export_model.targets.cpu.attention.fused_attention import FuseCpuAttention
from export_model.targets.cpu.conv import winograd
from export_model.targets.cpu.conv.cost_model import ConvAlgorithm
from export_model.targets.cpu.conv.fast_conv import FastConvolutions
from export_model.targets.cpu.conv.tiled_conv import tiled_conv
from export_model.targets.cpu.group_norm.banded import BandGroupNorms
from export_model.targets.cpu.split_projection import SplitProjection
from export_model.targets.lookup import target_named

NEAREST = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
STYLES = [{}, {"weights_first": True}, {"banded": True}]
SIZES = [(1, 3, 3), (3, 7, 5), (1, 8, 12), (2, 61, 43)]
TYPICAL = {"x": (1, 128, 32, 32)}


def planned(make, model, typical=TYPICAL, growth=None):
    """The pass, with the algorithms that the target chooses for this model, and the model."""
    make_names_unique(model)
    algorithms = target_named("cpu").choose_algorithms(model, typical, {}, growth)
    return lambda: make(algorithms), model


def with_algorithm(model, algorithm):
    fast = model.clone()
    begin_edit(fast)
    conv = fast.graph[-1]
    replace(conv.outputs[0], tiled_conv(Builder(conv), conv, fast.graph.inputs[0], algorithm))
    end_edit(fast)
    assert not {"Conv", "Resize"} & set(ops(fast))
    return fast


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("transform", [winograd.F2, winograd.F4], ids=["F2", "F4"])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 0, 0, 0], [2, 0, 1, 1]])
def test_winograd_holds_at_every_size(transform, style, pads):
    model = parse(
        f"(float[n,5,h,v] x) => (float[n,6,?,?] y) {{ y = Conv<pads={pads}>(x, w, b) }}",
        w=(6, 5, 3, 3),
        b=(6,),
    )
    fast = with_algorithm(model, ConvAlgorithm(transform, **style))
    for n, h, v in SIZES:
        inputs = feeds(model, n=n, h=h, v=v)
        assert_close(run(fast, inputs)[0], run(model, inputs)[0], 1e-5)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["UP2", "UP4", "UP2_ANY_LENGTH"])
def test_folded_upsampling_holds_at_every_size(name, style):
    model = parse(
        f"""(float[n,5,h,v] x, int64[4] size) => (float[n,6,?,?] y) {{
            a = Resize<{NEAREST}>(x, , , size) y = Conv<pads=[1,1,1,1]>(a, w) }}""",
        w=(6, 5, 3, 3),
    )
    fast = with_algorithm(model, ConvAlgorithm(getattr(winograd, name), **style))
    for n, h, v in [(1, 1, 1), *SIZES]:
        for down, across in [(0, 0), (1, 0), (0, 1), (1, 1)] if "ANY" in name else [(0, 0)]:
            inputs = feeds(model, n=n, h=h, v=v) | {
                "size": np.array([n, 5, 2 * h - down, 2 * v - across])
            }
            assert_close(run(fast, inputs)[0], run(model, inputs)[0], 1e-5)


def conv(attributes="pads=[1,1,1,1]", before="a = Identity(x)", weight=(128, 128, 3, 3)):
    text = f"(float[n,128,h,v] x) => (float[n,?,?,?] y) {{ {before} y = Conv<{attributes}>(a, w) }}"
    return parse(
        text,
        w=weight,
        two=np.array([1, 1, 2, 2], np.float32),
        three=np.array([1, 1, 3, 3], np.float32),
    )


def test_a_wide_convolution_does_a_third_of_the_arithmetic():
    model = conv()
    before = count_macs(model, TYPICAL).total
    step = check_pass(*planned(FastConvolutions, model), tolerance=1e-5, h=9, v=6)
    assert "F(4x4)" in step.decisions[0].form
    count = count_macs(model, TYPICAL)
    assert count.macs()["conv"] == count.total < before / 3
    assert not count.uncounted


def test_folding_upsampling_needs_no_growth():
    model = conv(before=f"a = Resize<{NEAREST}>(x, , two)")
    step = check_pass(*planned(FastConvolutions, model, growth=1), tolerance=1e-5)
    assert "Resize" not in ops(model)
    assert "adds 0.0 MB" in step.decisions[0].reason


@pytest.mark.parametrize(
    "resize", [f"Resize<{NEAREST}>(x, , three)", 'Resize<mode="linear">(x, , two)']
)
def test_other_resizes_are_not_folded(resize):
    model = conv(before=f"a = {resize}")
    check_pass(*planned(FastConvolutions, model), tolerance=1e-5)
    assert "Resize" in ops(model)


def test_the_cap_picks_a_smaller_algorithm():
    step = check_pass(
        *planned(FastConvolutions, conv(weight=(512, 128, 3, 3)), {"x": (1, 128, 64, 64)}),
        tolerance=1e-5,
    )
    capped = check_pass(
        *planned(FastConvolutions, conv(weight=(512, 128, 3, 3)), {"x": (1, 128, 64, 64)}, 2),
        tolerance=1e-5,
    )
    assert ("F(4x4)" in step.decisions[0].form, "F(2x2)" in capped.decisions[0].form) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("changes", "growth", "reason"),
    [
        ({"attributes": "strides=[2,2]"}, None, "strided"),
        ({"attributes": "dilations=[2,2]"}, None, "dilated"),
        ({"attributes": "group=2", "weight": (128, 64, 3, 3)}, None, "grouped"),
        ({"attributes": 'auto_pad="SAME_UPPER"'}, None, "automatic"),
        ({"weight": (3, 128, 3, 3)}, None, "as fast"),
        ({}, 1, "cap on weight growth"),
    ],
)
def test_each_refusal_has_its_reason(changes, growth, reason):
    check_untouched(*planned(FastConvolutions, conv(**changes), growth=growth), reason)


@pytest.mark.parametrize(
    ("before", "channels", "size"), [("Identity(x)", 64, 128), ("Conv(x, pointwise)", 256, 14)]
)
def test_a_layer_stays_plain_where_winograd_is_slower_with_avx512(before, channels, size):
    """With AVX-512, these were timed as slower: the first alone, and the second in ResNet-50."""
    model = parse(
        f"""(float[n,{channels},h,v] x) => (float[n,?,?,?] y) {{
            a = {before} b = Relu(a) y = Conv<pads=[1,1,1,1]>(b, w)
        }}""",
        pointwise=(channels, channels, 1, 1),
        w=(channels, channels, 3, 3),
    )
    check_untouched(*planned(FastConvolutions, model, {"x": (1, channels, size, size)}), "AVX-512")


def test_the_pass_chooses_nothing_itself():
    check_untouched(lambda: FastConvolutions({}), conv())
    check_untouched(lambda: BandGroupNorms({}), norm("y = Relu(a)"))


@pytest.mark.parametrize("index", [0, 1], ids=["input", "weight"])
def test_an_algorithm_is_dropped_if_a_scheme_has_since_put_rounding_before_the_layer(index):
    make, model = planned(FastConvolutions, conv(before=f"a = Resize<{NEAREST}>(x, , two)"))
    begin_edit(model)
    layer = model.graph[-1]
    layer.replace_input_with(index, Builder(layer).Round(layer.inputs[index]))
    check_untouched(make, model, "its precision rules out")


def test_upsampling_to_a_skip_connection_folds_and_holds_at_odd_sizes(tmp_path):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = (
                torch.nn.Conv2d(128, 128, 3, 2, 1),
                torch.nn.Conv2d(128, 128, 3, 1, 1),
            )

        def forward(self, x):
            return self.up(torch.nn.functional.interpolate(self.down(x), size=x.shape[2:]))

    block, free = Block(), torch.export.Dim.DYNAMIC
    model = exported(
        block,
        (torch.randn(1, 128, 63, 65),),
        tmp_path / "out",
        optimize_for="cpu",
        dynamic_shapes=({2: free, 3: free},),
    )
    assert op_counts(tmp_path / "out")["Resize"] == 0
    for size in [(15, 17), (16, 16), (6, 9)]:
        x = torch.randn(1, 128, *size)
        assert_close(model(x), block(x).detach(), 1e-5)


def norm(tail):
    text = f"""(float[n,h,5,8] x) => (float[n,h,5,8] y) {{
        a = export_model.GroupNorm<groups=2, epsilon=1e-5, channels_last=1>(x, g, b) {tail} }}"""
    return parse(text, g=(8,), b=(8,))


@pytest.mark.parametrize("height", [1, 7, 16])
@pytest.mark.parametrize(
    "tail", ["s = Sigmoid(a) y = Mul(a, s)", "s = Sigmoid(a) m = Mul(a, s) y = Add(m, a)"]
)
def test_a_large_group_norm_runs_in_bands(tail, height):
    model = norm(tail)
    check_pass(*planned(BandGroupNorms, model, {"x": (1, 1 << 20, 5, 8)}), tolerance=1e-5, h=height)
    assert ops(model).count("Scan") == 2


def test_a_small_group_norm_does_not():
    check_untouched(*planned(BandGroupNorms, norm("y = Relu(a)"), {"x": (1, 8, 5, 8)}))


@pytest.mark.parametrize(("first", "scans"), [("3x3", 2), ("none", 0)])
def test_a_norm_is_banded_only_once_it_has_become_channels_last(first, scans):
    layers = "a = Conv<pads=[1,1,1,1]>(x, w)" if first == "3x3" else "a = Relu(x)"
    last = "y = Conv<pads=[1,1,1,1]>(c, w)" if first == "3x3" else "y = Relu(c)"
    text = f"""(float[1,128,h,v] x) => (float[1,128,h,v] y) {{
        {layers} c = export_model.GroupNorm<groups=2, epsilon=1e-5>(a, g, g) {last} }}"""
    model, target = parse(text, w=(128, 128, 3, 3), g=(128,)), target_named("cpu")
    inputs = feeds(model, h=16, v=5)
    (expected,) = run(in_standard_ops(model), inputs)
    make_names_unique(model)
    for step in target.passes(target.choose_algorithms(model, {"x": (1, 128, 256, 256)}, {}, None)):
        step(model)
    banded_convs = 2 if first == "3x3" else 0
    assert ops(model).count("Scan") == banded_convs + scans
    assert_close(run(model, inputs)[0], expected, 1e-5)


def attention(size=8, scale=0.3, causal=0):
    return parse(
        f"""(float[n,s,2,{size}] x, float[n,l,2,{size}] k) => (float[n,s,2,{size}] y) {{
            y = export_model.WholeAttention<scale={scale}, causal={causal}>(x, k, k) }}"""
    )


@pytest.mark.parametrize("scale", [0.3, 1.0, 0.0, -0.3])
def test_attention_takes_the_flash_kernel(scale):
    model = attention(scale=scale)
    check_pass(FuseCpuAttention, model, tolerance=1e-5, s=5, l=7)
    assert [q.attr(n, "num_heads") for n in model.graph if n.op_type == "MultiHeadAttention"] == [2]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"size": 160}, "head size 160"), ({"size": "d"}, "dynamic")],
)
def test_attention_stays_where_that_is_slower(changes, reason):
    check_untouched(FuseCpuAttention, attention(**changes), reason)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("shape", ["n,1,1,l", "1,2,s,l", "n,1,s,1"])
def test_a_mask_becomes_the_kernels_bias(shape, kind, causal):
    model = parse(
        f"""(float[n,s,2,8] x, float[n,l,2,8] k, {kind}[{shape}] m) => (float[n,s,2,8] y) {{
            y = export_model.WholeAttention<scale=0.3, causal={causal}>(x, k, k, m) }}"""
    )
    inputs = feeds(model, s=5, l=7)
    inputs["m"][0, 0, 0] = False if kind == "bool" else -np.inf  # it leaves a query no key
    check_pass(FuseCpuAttention, model, tolerance=1e-5, inputs=inputs)
    assert "MultiHeadAttention" in ops(model) and "Softmax" not in ops(model)


def test_causal_attention_is_fused():
    check_pass(FuseCpuAttention, attention(causal=1), tolerance=1e-5, s=5, l=7)


def gated(axis=-1, more=""):
    text = f"""(float[4,6] x) => (float[?,?] y{more}) {{
        p = MatMul(x, w) a = Add(p, b) l, r = Split<axis={axis}, num_outputs=2>(a) y = Mul(l, r) }}"""
    return parse(text, w=(6, 8), b=(8,))


def test_a_projection_is_split_in_its_weights():
    check_pass(SplitProjection, gated(), "Slice MatMul Slice Add " * 2 + "Mul")
    check_untouched(SplitProjection, gated(axis=0))
    check_untouched(SplitProjection, gated(more=", float[4,8] a"))


@pytest.mark.parametrize("banded", [False, True])
def test_winograd_takes_an_empty_batch(tmp_path, banded):
    x, shapes = torch.randn(2, 128, *[128 if banded else 32] * 2), ({0: torch.export.Dim("n")},)
    layer = torch.nn.Conv2d(128, 128, 3, padding=1)
    options = {"optimize_for": "cpu", "validate": not banded}  # that size is slow to validate
    model = exported(layer, (x,), tmp_path / "out", dynamic_shapes=shapes, **options)
    assert model.report.decisions[0].form.endswith("in bands") == banded
    assert export_model.load(tmp_path / "out")(input=x[:0])["output"].shape == (0, *x.shape[1:])


def test_a_banded_group_norm_takes_an_empty_batch():
    make, model = planned(BandGroupNorms, norm("y = Relu(a)"), {"x": (1, 1 << 20, 5, 8)})
    assert make()(model).modified
    assert run(model, feeds(model, n=0, h=8))[0].shape == (0, 8, 5, 8)
