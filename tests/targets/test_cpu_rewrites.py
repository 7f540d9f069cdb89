"""The CPU target's passes that only steer onnxruntime to faster kernels."""

import numpy as np
import pytest
from helpers import check_pass, check_untouched, feeds, ops, parse, run
from ort_optimizer import as_onnxruntime_runs_it

from export_model.graph.analysis.flops import count_macs
from export_model.graph.builder import make_names_unique
from export_model.targets.cpu.feed_forward import FeedForwardAsConvolutions, FeedForwardTiming
from export_model.targets.cpu.gathered_resize import GatherResizes
from export_model.targets.cpu.unfusing import AvoidSlowFusions


def residual(shape="2,5,8", axis=-1, norm=(8,), bias=(8,)):
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        p = MatMul(x, w) a = Add(b, p) s = Add(a, x) y = LayerNormalization<axis={axis}>(s, g, h) }}"""
    return parse(text, w=(8, 8), b=bias, g=norm, h=norm)


@pytest.mark.parametrize("axis", [-1, 2])
def test_onnxruntime_no_longer_makes_its_slow_fusions(tmp_path, axis):
    model, slow = residual(axis=axis), {"Gemm", "SkipLayerNormalization"}
    assert slow <= as_onnxruntime_runs_it(model, tmp_path).keys()
    expected = "MatMul Unsqueeze Add Add Unsqueeze LayerNormalization Squeeze"
    check_pass(AvoidSlowFusions, model, expected)
    assert not slow & as_onnxruntime_runs_it(model, tmp_path).keys()


def test_what_onnxruntime_would_not_fuse_is_left():
    check_untouched(AvoidSlowFusions, residual("5,8"))
    check_untouched(AvoidSlowFusions, residual(axis=1, norm=(5, 8), bias=(5, 8)))


def resize(settings='mode="nearest"', kind="float", last="s", **weights):
    text = f"({kind}[2,h,w,3] x) => ({kind}[2,?,?,?] y) {{ y = Resize<{settings}>(x, , {last}) }}"
    return parse(text, **weights)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    "mapping", ["asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel"]
)
def test_gathering_rounds_each_index_as_the_resize_did(mapping, rounding):
    settings = f'coordinate_transformation_mode="{mapping}", nearest_mode="{rounding}"'
    models = [
        resize(settings, s=np.float32([1, *scales, 1])) for scales in [(2, 2), (1.7, 0.6), (1, 3)]
    ]
    models += [resize(settings, last=", s", s=[2, *size, 3]) for size in [(13, 1), (7, 10)]]
    for model in models:
        check_pass(GatherResizes, model, tolerance=0, h=7, w=5)
        assert ops(model)[-1] == "Gather"


def test_other_resizes_are_left():
    check_untouched(GatherResizes, resize(s=np.float32([1, 1, 2, 2])))
    check_untouched(GatherResizes, resize(s=np.float32([1, 2, 2, 1.2])))
    check_untouched(GatherResizes, resize(last=", s", s=[2, 4, 4, 6]))
    check_untouched(GatherResizes, resize('mode="linear"', s=np.float32([1, 2, 2, 1])))


def block(middle, more="", gain=1.2):
    text = f"""(float[n,s,16] x, float[n,s,16] z) => (float[n,s,16] y{more}) {{
        p = MatMul(x, u) a = Add(p, b) {middle} [last] r = MatMul(m, d) y = Add(c, r) }}"""
    model = parse(text, u=(16, 32), v=(16, 32), b=(32,), d=(32, 16), c=(16,))
    make_names_unique(model)
    return lambda: FeedForwardAsConvolutions({"last": FeedForwardTiming(conv_speedup=gain)}), model


@pytest.mark.parametrize(
    ("middle", "spelt"),
    [
        ('m = Gelu<approximate="tanh">(a)', "Conv Gelu Conv"),
        (
            "g = Sigmoid(a) t = Mul(a, g) o = MatMul(x, v) m = Mul(t, o)",
            "Conv Sigmoid Mul Conv Mul Conv",
        ),
    ],
)
def test_a_feed_forward_block_becomes_convolutions(middle, spelt):
    make, model = block(middle)
    sizes = dict.fromkeys("xz", (2, 5, 16))
    before = count_macs(model, sizes).macs()
    check_pass(make, model, tolerance=1e-5, n=2, s=5)
    assert [op for op in ops(model) if op in {"MatMul", "Add", *spelt.split()}] == spelt.split()
    assert count_macs(model, sizes).macs() == before
    assert run(model, feeds(model, n=0, s=5))[0].shape == (0, 5, 16)
    assert run(model, feeds(model, n=2, s=0))[0].shape == (2, 0, 16)


def test_a_block_that_lost_or_is_no_chain_keeps_its_matmuls():
    check_untouched(*block("m = Gelu(a)", gain=0.9), reason="timed 0.90 times")
    check_untouched(*block("m = Gelu(a)", more=", float[n,s,32] a"))
    check_untouched(*block("m = Gelu(a) k = Neg(a)", more=", float[n,s,32] k"))
    check_untouched(*block("m = Softmax(a)"))
    check_untouched(*block("m = Mul(a, b)"))
    check_untouched(*block("o = MatMul(z, v) m = Mul(a, o)"))
