import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import (
    Function,
    assert_close,
    check_pass,
    check_untouched,
    feeds,
    ops,
    parse,
    psnr,
    run,
)
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from torch import nn
from torch.nn import functional

import export_model
from export_model.graph import query as q
from export_model.passes.lowering.fused_ops import ExpandFusedOps
from export_model.passes.lowering.skip_layer_norm import FuseSkipLayerNorm
from export_model.providers.lookup import provider_named
from export_model.targets.cuda.attention import FuseCudaAttention
from export_model.targets.cuda.channels_last import ChannelsLast
from export_model.targets.cuda.geglu import FuseGeglu
from export_model.targets.cuda.group_norm import FuseGroupNorm

SCHEMAS = {
    schema.name: schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"
}


def assert_fits_schemas(model):
    """Every fused node against the schema that onnxruntime ships for it."""
    nodes = [node for node in model.graph.all_nodes() if node.domain == "com.microsoft"]
    assert nodes
    for node in nodes:
        schema = SCHEMAS[node.op_type]
        assert schema.min_input <= len(node.inputs) <= schema.max_input
        assert schema.min_output <= len(node.outputs) <= schema.max_output
        assert {name for name, each in schema.attributes.items() if each.required} <= set(
            node.attributes
        )
        for name, found in node.attributes.items():
            assert found.type.name == schema.attributes[name].type.name
        bound = {}
        for formal, value in [
            *zip(schema.inputs, node.inputs, strict=False),
            *zip(schema.outputs, node.outputs, strict=False),
        ]:
            if value is None or not value.name:
                assert formal.option.name == "Optional"
            else:
                assert f"tensor({value.dtype.name.lower()})" in formal.types
                assert bound.setdefault(formal.typeStr, value.dtype) == value.dtype


def fuse(step, model, expected=None, **options):
    done = check_pass(step, model, expected, **{"tolerance": 1e-5} | options)
    assert_fits_schemas(model)
    return done


def expanded(call, outputs="y", **tensors):
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in tensors.items())
    results = ", ".join(f"float[] {name}" for name in outputs.replace(",", " ").split())
    model = parse(f"({inputs}) => ({results}) {{ {outputs} = com.microsoft.{call} }}")
    assert ExpandFusedOps()(model).modified
    assert not any(node.domain for node in model.graph)
    return run(model, {name: x.contiguous().numpy() for name, x in tensors.items()})


def last(x):
    return x.permute(0, 2, 3, 1)


def test_nhwc_conv_expands_to_pytorchs():
    x, w, b = torch.randn(2, 4, 7, 6), torch.randn(6, 2, 3, 2), torch.randn(6)
    (y,) = expanded(
        "NhwcConv<group=2, strides=[2,1], pads=[1,0,1,0]>(x, w, b)", x=last(x), w=last(w), b=b
    )
    assert_close(y, last(functional.conv2d(x, w, b, (2, 1), (1, 0), groups=2)), 1e-5)


@pytest.mark.parametrize("silu", [0, 1])
def test_group_norm_expands_to_pytorchs(silu):
    x, g, b = torch.randn(2, 8, 3, 5), torch.randn(8), torch.randn(8)
    (y,) = expanded(
        f"GroupNorm<groups=2, epsilon=0.1, activation={silu}>(x, g, b)", x=last(x), g=g, b=b
    )
    expected = functional.group_norm(x, 2, g, b, 0.1)
    assert_close(y, last(functional.silu(expected) if silu else expected), 1e-5)


@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (2, 1, 1, 8), (2, 8)])
def test_skip_group_norm_expands_to_pytorchs(shape):
    x, g, b, skip = torch.randn(2, 3, 5, 8), torch.randn(8), torch.randn(8), torch.randn(shape)
    y, total = expanded(
        "SkipGroupNorm<groups=2, activation=0>(x, g, b, skip, g)", "y, s", x=x, g=g, b=b, skip=skip
    )
    expected = x + (skip[:, None, None] if skip.ndim == 2 else skip) + g
    assert_close(total, expected)
    assert_close(y, last(functional.group_norm(expected.permute(0, 3, 1, 2), 2, g, b)), 1e-5)


def test_bias_ops_expand_to_pytorchs():
    x, b = torch.randn(2, 3, 8), torch.randn(8)
    left, right = (x + b).chunk(2, -1)
    assert_close(expanded("BiasSplitGelu(x, b)", x=x, b=b)[0], left * functional.gelu(right), 1e-5)
    assert_close(expanded("BiasAdd(x, b, s)", x=x, b=b, s=2 * x)[0], 3 * x + b)


def test_skip_layer_norm_expands_to_pytorchs():
    x, s, g, b = torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(8), torch.randn(8)
    (y,) = expanded("SkipLayerNormalization<epsilon=0.1>(x, s, g, b, g)", x=x, s=s, g=g, b=b)
    assert_close(y, functional.layer_norm(x + s + g, [8], g, b, 0.1), 1e-5)


def test_packed_attention_expands_to_pytorchs():
    parts = torch.randn(3, 2, 5, 4, 8)
    expected = (
        functional.scaled_dot_product_attention(*parts.transpose(2, 3)).transpose(1, 2).flatten(2)
    )
    (qkv,) = expanded("MultiHeadAttention<num_heads=4>(x)", x=torch.stack(list(parts), 3))
    (kv,) = expanded(
        "MultiHeadAttention<num_heads=4>(x, k)",
        x=parts[0].flatten(2),
        k=torch.stack(list(parts[1:]), 3),
    )
    assert_close(qkv, expected, 1e-5)
    assert_close(kv, expected, 1e-5)


def test_ops_that_the_cpu_has_are_not_expanded():
    text = "(float[1,2,8] x) => (float[1,2,8] y) { y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x) }"
    check_untouched(lambda: provider_named("cuda").expansions()[0], parse(text))


def test_conv_becomes_channels_last():
    model = parse(
        "(float[n,3,5,6] x) => (float[n,4,3,5] y) { y = Conv(x, w, b) }", w=(4, 3, 3, 2), b=(4,)
    )
    fuse(ChannelsLast, model, "Transpose Transpose NhwcConv Transpose")


def test_a_conv_with_a_computed_weight_does_not():
    text = "(float[1,3,5,5] x, float[4,3,3,3] w) => (float[1,4,3,3] y) { y = Conv(x, w) }"
    check_untouched(ChannelsLast, parse(text), "constant weight")


def test_the_group_norm_expansion_loses_what_the_kernel_loses():
    x, one, zero = torch.randn(1, 16, 16, 8) + 171, torch.ones(8), torch.zeros(8)
    (y,) = expanded("GroupNorm<groups=2, activation=0>(x, g, b)", x=x, g=one, b=zero)
    expected = functional.group_norm(x.double().permute(0, 3, 1, 2), 2)
    assert 50 < psnr(y, last(expected)) < 85


def test_a_group_norm_far_off_centre_is_not_fused(tmp_path):
    module = Function(
        lambda m, x: m.second(m.first(x + 171)), first=nn.GroupNorm(2, 8), second=nn.GroupNorm(2, 8)
    )
    x = torch.randn(1, 8, 16, 16)
    report = export_model.export(module, (x,), tmp_path / "out", optimize_for="cuda")
    assert [(each.module, each.applied) for each in report.decisions] == [
        ("first", False),
        ("second", True),
    ]
    assert "lose the variance" in report.decisions[0].reason
    assert report.validation.psnr > 90


def test_conv1d_does_not():
    check_untouched(
        ChannelsLast,
        parse("(float[1,3,5] x) => (float[1,4,3] y) { y = Conv(x, w) }", w=(4, 3, 3)),
        "2-D",
    )


@pytest.mark.parametrize(("channels", "groups"), [(32, 32), (6, 2), (1028, 2)])
def test_group_norms_that_the_kernel_refuses_stay(channels, groups):
    text = f"(float[1,{channels},2,2] x) => (float[1,{channels},2,2] y) {{ y = export_model.GroupNorm<groups={groups}, epsilon=1e-5>(x, g, g) }}"
    model = parse(text, g=(channels,))
    check_untouched(ChannelsLast, model)
    check_untouched(FuseGroupNorm, model, "even number of channels")


@pytest.mark.parametrize(
    ("skip", "more", "expected"),
    [
        ("n,1,1,8", "", "SkipGroupNorm"),
        ("n,4,5,8", ", float[n,4,5,8] a", "SkipGroupNorm"),
        ("1,1,1,8", "", "Add GroupNorm"),
        ("n,1,1,8", ", float[n,4,5,8] c", "SkipGroupNorm Sigmoid Mul"),
    ],
)
def test_group_norm_takes_in_its_neighbours_where_it_may(skip, more, expected):
    text = f"""(float[n,4,5,8] x, float[{skip}] k) => (float[n,4,5,8] y{more}) {{
        a = Add(k, x) c = export_model.GroupNorm<groups=2, epsilon=1e-5, channels_last=1>(a, g, b)
        s = Sigmoid(c) y = Mul(c, s) }}"""
    fuse(FuseGroupNorm, parse(text, g=(8,), b=(8,)), expected)


def projected(dtype, size, context, mask=""):
    rng = np.random.default_rng(0)
    weights = {
        name: (rng.standard_normal((6, 2 * size)) / 3).astype(dtype) for name in ("wq", "wk", "wv")
    }
    t = "float16" if dtype == "float16" else "float"
    text = f"""({t}[n,s,6] x, {t}[n,l,6] c, bool[n,1,1,l] mask) => ({t}[n,s,2,{size}] y) {{
        a = MatMul(x, wq) k = MatMul({context}, wk) v = MatMul({context}, wv) vb = Add(v, bias)
        q4 = Reshape(a, heads) k4 = Reshape(k, heads) v4 = Reshape(vb, heads)
        y = export_model.WholeAttention<scale=0.3>(q4, k4, v4{mask}) }}"""
    return parse(
        text, heads=[0, 0, 2, size], bias=rng.standard_normal(2 * size).astype(dtype), **weights
    )


@pytest.mark.parametrize(
    ("dtype", "size", "context", "mask", "form"),
    [
        ("float16", 8, "x", "", "MultiHeadAttention, packed QKV"),
        ("float16", 8, "c", "", "MultiHeadAttention, packed KV"),
        ("float16", 6, "x", "", "MultiHeadAttention"),
        ("float32", 8, "x", "", "MultiHeadAttention"),
        ("float32", 8, "c", ", mask", "MultiHeadAttention"),
    ],
)
def test_attention_is_packed_only_where_a_kernel_reads_that(dtype, size, context, mask, form):
    model = projected(dtype, size, context, mask)
    inputs = feeds(model, n=3, s=4, l=5)
    inputs["mask"][1] = False
    step = fuse(
        FuseCudaAttention, model, inputs=inputs, tolerance=2e-3 if dtype == "float16" else 1e-5
    )
    assert [decision.form for decision in step.decisions] == [form]
    (fused,) = (node for node in model.graph if node.op_type == "MultiHeadAttention")
    # One fp16 kernel ignores the attribute, and the values above are right with or without it.
    assert q.attr(fused, "scale") == pytest.approx(size**-0.5 if dtype == "float16" else 0.3)


@pytest.mark.parametrize("mask", ["bool", "float"])
@pytest.mark.parametrize(("axis", "keys"), [("l", 13), ("l", 16), (77, 77), (8, 8)])
def test_keys_under_a_bias_are_padded_to_a_multiple_of_8(axis, keys, mask):
    text = f"""(float[3,8,2,8] a, float[3,{axis},2,8] k, float[3,{axis},2,8] v, {mask}[3,1,1,{axis}] m)
        => (float[3,8,2,8] y) {{ y = export_model.WholeAttention<scale=0.3>(a, k, v, m) }}"""
    model = parse(text)
    inputs = feeds(model, l=keys)
    # A row with no key gives zeros. A row of the lowest float attends to every real key alike.
    inputs["m"][1] = False if mask == "bool" else np.finfo(np.float32).min
    fuse(FuseCudaAttention, model, inputs=inputs, tolerance=1e-5)
    assert ("Pad" in ops(model)) == (axis != 8)
    (fused,) = (node for node in model.graph if node.op_type == "MultiHeadAttention")
    model.graph.outputs.extend(fused.inputs[index] for index in (1, 2, 5))
    _, key, value, bias = run(model, inputs)
    assert key.shape[1] == value.shape[1] == bias.shape[3] == -(-keys // 8) * 8


def geglu(width, approximate="none"):
    text = f"""(float[n,2,{width}] x) => (float[n,2,{width // 2}] y) {{
        a = Add(x, b) l, r = Split<axis=2, num_outputs=2>(a) g = Gelu<approximate="{approximate}">(r) y = Mul(l, g) }}"""
    return parse(text, b=(width,))


def test_geglu_fuses_only_at_the_kernels_widths():
    fuse(FuseGeglu, geglu(2560), "BiasSplitGelu")
    check_untouched(FuseGeglu, geglu(256), "width 256")
    check_untouched(FuseGeglu, geglu(2560, "tanh"), "exact GELU")


def residual(skip="n,4,8", more=""):
    text = f"""(float[n,4,8] x, float[{skip}] s) => (float[n,4,8] y{more}) {{
        a = Add(x, b) t = Add(s, a) y = LayerNormalization(t, g, b) }}"""
    return parse(text, g=(8,), b=(8,))


def test_layer_norm_takes_in_its_residual():
    fuse(FuseSkipLayerNorm, residual(), "SkipLayerNormalization")
    fuse(FuseSkipLayerNorm, residual(more=", float[n,4,8] t"), "SkipLayerNormalization")
    check_untouched(FuseSkipLayerNorm, residual(skip="n,1,8"), "one shape")


def test_a_whole_unet_is_fused_and_channels_last(unet_export):
    folder, report = unet_export("--fp16", "--optimize-for", "cuda")
    model = ir.load(folder / "model.onnx")
    assert_fits_schemas(model)
    assert ops(model).count("Transpose") == 2
    assert not {"Conv", "InstanceNormalization", "Softmax"} & set(ops(model))
    assert {node.inputs[1].dtype for node in model.graph if node.op_type.endswith("GroupNorm")} == {
        q.FLOAT
    }
    (fit,) = report["predicted_fit"]
    assert all(each["shape_arithmetic"] for each in fit["fallbacks"])
    check = report["validation"]["checks"][0]
    assert (check["status"], check["emulated"], check["expanded"]) == ("passed", True, True)
