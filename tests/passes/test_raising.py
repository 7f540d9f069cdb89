import numpy as np
import pytest
import torch
from helpers import Function, check_pass, check_untouched, feeds, ops, parse

import export_model
from export_model.graph import query as q
from export_model.passes.cleanup.expand_targets import SimplifyExpandTargets
from export_model.passes.raising.attention import RaiseAttention
from export_model.passes.raising.gelu import RaiseGelu
from export_model.passes.raising.group_norm import RaiseGroupNorm
from export_model.passes.raising.hard_swish import RaiseHardSwish
from export_model.passes.raising.layer_norm import RaiseLayerNorm
from export_model.passes.raising.split import RaiseSplit

f32 = np.float32
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(x, t)"


def attention(body, more="", keys="n,2"):
    text = f"""(float[n,2,4,8] x, float[{keys},5,8] k, float[n,1,1,5] bias, bool[4,5] hide, float factor)
        => (float[n,2,4,8] y{more}) {{ {body} }}"""
    return parse(
        text,
        by_head=(2, 1, 1),
        c=f32(0.3),
        low=f32(-1e9),
        lowest=np.finfo(f32).min,
        last=np.arange(5) == 4,
        mild=f32(-2),
        zero=f32(0),
        inf=f32(-np.inf),
    )


@pytest.mark.parametrize(
    "middle",
    [
        "p = Softmax(s)",
        "a = Div(s, c) b = Add(bias, a) p = Softmax<axis=3>(b)",
        "a = Add(s, bias) b = Mul(c, a) p = Softmax(b)",
        "a = Mul(s, factor) b = Add(a, bias) p = Softmax(b)",
        "a = Mul(by_head, s) b = Add(a, bias) p = Softmax(b)",
        "a = Where(hide, lowest, s) b = Add(a, bias) p = Softmax(b)",
        "a = Add(s, bias) b = Where(hide, lowest, a) p = Softmax(b)",
        "a = Where(hide, low, s) b = Add(a, by_head) p = Softmax(b)",
        "a = Where(hide, low, s) b = Where(last, low, a) p = Softmax(b)",
        "a = Where(hide, s, inf) r = Softmax(a) bad = IsNaN(r) p = Where(bad, zero, r)",
    ],
)
@pytest.mark.parametrize("keys", ["n,2", "1,1"])
def test_attention_is_found_however_it_is_scaled_and_masked(middle, keys):
    model = attention(f"{SCORES} {middle} y = MatMul(p, k)", keys=keys)
    inputs = feeds(model)
    inputs["hide"][1], inputs["hide"][2] = True, False
    check_pass(RaiseAttention, model, inputs=inputs, tolerance=1e-5)
    assert (ops(model).count("WholeAttention"), "Softmax" in ops(model)) == (1, False)


@pytest.mark.parametrize(
    ("middle", "more", "reason"),
    [
        ("p = Softmax(s)", ", float[n,2,4,5] p", "weights are used"),
        ("p = Softmax(s)", ", float[n,2,4,5] s", "scores are used"),
        ("p = Softmax<axis=2>(s)", "", "last axis"),
        ("a = Tanh(s) p = Softmax(a)", "", "Tanh"),
        ("a = Where(hide, mild, s) p = Softmax(a)", "", "Where"),
        ("a = Where(hide, low, s) b = Add(a, bias) p = Softmax(b)", "", "would compete"),
        ("a = Where(hide, low, s) b = Where(last, lowest, a) p = Softmax(b)", "", "would compete"),
        ("a = Add(s, bias) b = Mul(a, factor) p = Softmax(b)", "", "Mul"),
        ("a = Mul(s, bias) p = Softmax(a)", "", "Mul"),
        ("a = Softmax(s) p = Mul(a, bias)", "", "between Softmax and the values"),
    ],
)
def test_each_refusal_has_its_reason(middle, more, reason):
    check_untouched(RaiseAttention, attention(f"{SCORES} {middle} y = MatMul(p, k)", more), reason)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_three_ways_to_write_attention_are_all_fused(tmp_path, target):
    def function(m, x):
        heads = x.view(2, 5, 2, 8).transpose(1, 2)
        by_hand = (heads @ heads.transpose(-1, -2) / 8**0.5).softmax(-1) @ heads
        return torch.nn.functional.scaled_dot_product_attention(by_hand, heads, heads), m.layer(
            x, x, x
        )[0]

    module = Function(function, layer=torch.nn.MultiheadAttention(16, 2, batch_first=True))
    report = export_model.export(
        module, (torch.randn(2, 5, 16),), tmp_path / "out", optimize_for=target
    )
    assert report.tallies()["attentions"] == (3, 3)


def group_norm(ones=1, more=""):
    text = f"""(float[n,6,h,4] x) => (float[n,6,h,4] y{more}) {{
        a = Reshape(x, grouped) b = InstanceNormalization<epsilon=0.1>(a, ones, zeros) s = Shape(x)
        c = Reshape(b, s) d = Mul(c, gamma) y = Add(d, beta) }}"""
    return parse(
        text,
        grouped=[0, 2, -1],
        ones=np.full(2, ones, f32),
        zeros=np.zeros(2, f32),
        gamma=(6, 1, 1),
        beta=(6, 1, 1),
    )


def test_group_norm_is_found():
    check_pass(RaiseGroupNorm, group_norm(), "GroupNorm")
    check_pass(RaiseGroupNorm, group_norm(more=", float[n,6,h,4] d"), "GroupNorm Add")


def test_an_instance_norm_with_its_own_scale_or_another_user_stays():
    check_untouched(RaiseGroupNorm, group_norm(ones=2))
    check_untouched(RaiseGroupNorm, group_norm(more=", float[n,2,?] b"))


def layer_norm(axis=-1, more=""):
    text = f"""(float[n,8,8] x) => (float[n,8,8] y{more}) {{
        m = ReduceMean(x, axis) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, axis) e = Add(v, eps)
        s = Sqrt(e) r = Div(d, s) g = Mul(r, gamma) y = Add(g, beta) }}"""
    return parse(text, axis=[axis], two=f32(2), eps=f32(0.1), gamma=(8,), beta=(8,))


def test_layer_norm_is_found_on_the_last_axis_only():
    check_pass(RaiseLayerNorm, layer_norm(), "LayerNormalization")
    check_untouched(RaiseLayerNorm, layer_norm(axis=1))
    check_untouched(RaiseLayerNorm, layer_norm(more=", float[n,8,1] v"))


@pytest.mark.parametrize("first", ["measured", "given"])
def test_an_expand_target_is_simplified_only_if_it_cannot_be_minus_one(first):
    model = parse(
        f"""(float[1,4] x, float[n] like, int64[1] given) => (float[?,4] y) {{
            measured = Shape(like) s = Concat<axis=0>({first}, keep) c = Equal(s, minus)
            t = Where(c, ones, s) y = Expand(x, t) }}""",
        keep=[-1],
        minus=[-1, -1],
        ones=[1, 1],
    )
    if first == "measured":
        check_pass(SimplifyExpandTargets, model, "Shape Concat Expand")
    else:
        check_untouched(SimplifyExpandTargets, model)


@pytest.mark.parametrize(
    ("queries", "keys"), [("n,3,2,4,8", "n,3,2,8,5"), ("n,3,2,4,8", "2,8,5"), ("4,8", "n,8,5")]
)
def test_attention_is_found_at_any_rank(queries, keys):
    result = {"4,8": "n,4,8"}.get(queries, queries)
    model = parse(
        f"""(float[{queries}] x, float[{keys}] k, float[{keys[:-3]}5,8] v, float[5] bias) => (float[{result}] y) {{
            s = MatMul(x, k) a = Add(s, bias) p = Softmax(a) y = MatMul(p, v) }}"""
    )
    check_pass(RaiseAttention, model, tolerance=1e-5)
    assert ops(model).count("WholeAttention") == 1


@pytest.mark.parametrize(("opset", "size"), [(20, 2), (21, 6)])
def test_the_standard_group_norm_is_raised(opset, size):
    model = parse(
        "(float[n,6,h,4] x) => (float[n,6,h,4] y) { y = GroupNormalization<num_groups=2>(x, gamma, beta) }",
        gamma=(size,),
        beta=(size,),
    )
    model.opset_imports[""] = opset
    check_pass(RaiseGroupNorm, model, "GroupNorm", tolerance=1e-5)


EXACT = "a = Div(x, root) e = Erf(a) s = Add(e, one)"
TANH = "p = Pow(x, three) c = Mul(p, small) t = Add(x, c) u = Mul(t, factor) e = Tanh(u) s = Add(one, e)"


def gelu(body, more="", **changed):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "small": 0.044715}
    numbers |= {"factor": (2 / np.pi) ** 0.5, "tiny": 1e-12} | changed
    text = f"(float[n,8] x, float[n,8] other) => (float[] y{more}) {{ {body} }}"
    return parse(text, **{name: np.asarray(x, f32) for name, x in numbers.items()})


@pytest.mark.parametrize("inner", [EXACT, TANH])
@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        ("m = Mul(x, s) y = Mul(m, half)", "Gelu"),
        ("m = Mul(half, s) y = Mul(x, m)", "Gelu"),
        ("m = Mul(x, half) g = Mul(m, s) y = Add(g, tiny)", "Gelu Add"),
    ],
)
def test_gelu_is_found_in_any_order_of_its_factors(inner, outer, expected):
    model = gelu(f"{inner} {outer}")
    check_pass(RaiseGelu, model, expected)
    assert q.attr(model.graph[0], "approximate") == ("none" if inner == EXACT else "tanh")


def test_a_part_of_gelu_with_another_user_survives():
    model = gelu(f"{EXACT} m = Mul(x, s) y = Mul(m, half)", ", float[n,8] e")
    check_pass(RaiseGelu, model, "Div Erf Gelu")


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (f"{EXACT} m = Mul(x, s) y = Mul(m, half)", {"root": 1.4142}),
        (f"{EXACT} m = Mul(x, s) y = Mul(m, half)", {"half": 0.500001}),
        (f"{EXACT} m = Mul(x, s) y = Mul(m, half)", {"half": [[[0.5]]]}),
        (f"{EXACT} m = Mul(other, s) y = Mul(m, half)", {}),
        (f"{TANH} m = Mul(x, s) y = Mul(m, half)", {"small": 0.0447}),
    ],
)
def test_what_only_resembles_gelu_stays(body, changed):
    check_untouched(RaiseGelu, gelu(body, **changed))


def slices(first, second, more="", width=6):
    text = f"""(float[n,{width}] x) => (float[] y, float[] z{more}) {{
        r = Relu(x) z = Slice(r, c, d, last) y = Slice(r, a, b, last) {"e = Neg(r)" if more else ""} }}"""
    return parse(
        text, last=[-1], **{name: [n] for name, n in zip("abcd", first + second, strict=True)}
    )


@pytest.mark.parametrize("second", [(2, 6), (-4, 2**63 - 1)])
def test_slices_that_cover_an_axis_become_a_split(second):
    check_pass(RaiseSplit, slices((0, 2), second), "Relu Split")


def test_other_slices_stay():
    for second in [(3, 6), (1, 6), (2, 5)]:
        check_untouched(RaiseSplit, slices((0, 2), second))
    check_untouched(RaiseSplit, slices((0, 2), (2, 6), more=", float[] e"))
    check_untouched(RaiseSplit, slices((0, 2), (2, 6), width="m"))


def test_an_epsilon_of_higher_rank_keeps_its_axis():
    text = """(float[2,4] x) => (float[1,2,4] y) { m = ReduceMean(x, last) c = Sub(x, m) s = Mul(c, c)
        v = ReduceMean(s, last) e = Add(v, epsilon) r = Sqrt(e) y = Div(c, r) }"""
    check_untouched(RaiseLayerNorm, parse(text, last=[-1], epsilon=np.full((1, 1, 1), 1e-5, f32)))


def relu6_of_3_more(rest, outputs="", **changed):
    text = f"(float[n,64] x) => (float[n,64] y{outputs}) {{ a = Add(three, x) c = Clip(a, zero, top) {rest} }}"
    numbers = {"three": 3, "zero": 0, "top": 6, "six": 6, "sixth": 1 / 6} | changed
    return parse(text, **{name: np.float32(number) for name, number in numbers.items()})


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("m = Mul(x, c) y = Div(m, six)", "HardSwish"),
        ("m = Mul(c, x) y = Mul(sixth, m)", "HardSwish"),
        ("s = Div(c, six) y = Mul(x, s)", "HardSigmoid Mul"),
    ],
)
def test_a_hard_swish_is_raised(rest, expected):
    inputs = {"x": np.linspace(-20, 20, 128, dtype=np.float32).reshape(2, 64)}
    check_pass(RaiseHardSwish, relu6_of_3_more(rest), expected, inputs=inputs)


def test_what_only_resembles_a_hard_swish_stays():
    rest = "m = Mul(x, c) y = Div(m, six)"
    for changed in ({"three": 2}, {"top": 5}, {"six": 6.001}, {"outputs": ", float[n,64] c"}):
        check_untouched(RaiseHardSwish, relu6_of_3_more(rest, **changed))
    for other in ("m = Mul(a, c) y = Div(m, six)", "m = Mul(x, c) y = Div(six, m)"):
        check_untouched(RaiseHardSwish, relu6_of_3_more(other))
