"""The composite ops that have a state, in standard ops and in onnxruntime's kernels."""

import numpy as np
import pytest
import torch
from helpers import assert_close, check_pass, check_untouched, feeds, ops, parse, run
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

from export_model.graph.analysis.flops import count_macs
from export_model.passes.lowering.fused_mixers import FuseMixers
from export_model.passes.lowering.mixers import LowerMixers
from export_model.providers import sessions
from export_model.providers.lookup import provider_named
from export_model.providers.placement import find_placement

PASSES = [LowerMixers, FuseMixers]
SIZES = [{"b": 1, "s": 1}, {"b": 3, "s": 2}, {"b": 2, "s": 1000}]


def conv(width=4, taps=4, bias=", bias"):
    return parse(
        f"""(float[b, 6, s] x, float[b, 6, {width}] past)
        => (float[b, 6, s] y, float[b, 6, {width}] present)
        {{ y, present = export_model.CausalConv(x, past, weight{bias}) }}""",
        weight=(6, 1, taps),
        **({"bias": (6,)} if bias else {}),
    )


def recurrence(key_heads=2, decays=1, beta=True, size=8):
    key, state = f"float[b, s, {key_heads}, {size}]", f"float[b, 4, {size}, {2 * size}]"
    value = f"float[b, s, 4, {2 * size}]"
    return parse(
        f"""({value} v, {state} past, {key} q, {key} k, float[b, s, 4, {decays}] decay
        {", float[b, s, 4, 1] beta" * beta}) => ({value} y, {state} present)
        {{ y, present = export_model.LinearRecurrence<scale = {size**-0.5}>(
            v, past, q, k, decay {", beta" * beta}) }}"""
    )


def selective_scan():
    return parse(
        """(float[b, s, 6] x, float[b, 6, 4] past, float[b, s, 6] step, float[b, s, 4] B,
        float[b, s, 4] C) => (float[b, s, 6] y, float[b, 6, 4] present)
        { y, present = export_model.SelectiveScan(x, past, step, A, B, C) }""",
        A=-np.arange(24, dtype=np.float32).reshape(6, 4),
    )


def mixer_inputs(model, **sizes):
    """The heads range from one that never forgets, to one whose decay underflows at once."""
    inputs = feeds(model, **sizes)
    if "step" in inputs:
        inputs["step"] = abs(inputs["step"])
    if "k" in inputs:
        inputs["k"] /= np.linalg.norm(inputs["k"], axis=3, keepdims=True)
        inputs["decay"] = -abs(inputs["decay"]) * np.float32([0, 0.01, 1, 500])[:, None]
    if "beta" in inputs:
        inputs["beta"] = 1 / (1 + np.exp(-inputs["beta"]))
    return inputs


def by_formula(v, past, q, k, decay):
    """Gated linear attention as attention, with no recurrence, in float64."""
    q, k = (np.repeat(x, 4 // x.shape[2], 2).astype(float) for x in (q, k))
    q, total = q / np.sqrt(q.shape[3]), np.cumsum(decay.astype(float), 1)
    rows = total[..., 0].transpose(0, 2, 1)
    kept = np.tril(np.exp(np.minimum(rows[..., None] - rows[:, :, None], 0)))
    scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * kept
    y = (scores @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
    y += np.einsum("bshk,bhkv->bshv", q * np.exp(total), past)
    written = np.einsum("bshk,bshv->bhkv", k * np.exp(total[:, -1:] - total), v)
    return y, past * np.exp(total[:, -1, ..., None]) + written


def by_transformers(v, past, q, k, decay, beta):
    v, past, q, k, decay, beta = map(torch.from_numpy, (v, past, q, k, decay, beta))
    q, k = (x.repeat_interleave(4 // x.shape[2], 2) for x in (q, k))
    return recurrent_kimi_delta_attention(q, k, v, decay, beta[..., 0], past, True)


@pytest.mark.parametrize("make", PASSES)
@pytest.mark.parametrize(
    ("width", "taps", "bias"), [(4, 4, ", bias"), (3, 4, ""), (2, 3, ""), (1, 1, ""), (0, 1, "")]
)
def test_a_convolution_continues_from_its_state(make, width, taps, bias):
    model = conv(width, taps, bias)
    weights = {name: x.const_value.numpy() for name, x in model.graph.initializers.items()}
    check_pass(make, model)
    assert ("Conv" if make is LowerMixers else "CausalConvWithState") in ops(model)
    for sizes in SIZES:
        inputs = feeds(model, **sizes)
        whole = np.concatenate([inputs["past"], inputs["x"]], 2)
        windows = np.lib.stride_tricks.sliding_window_view(whole, taps, 2)[:, :, -sizes["s"] :]
        expected = (windows * weights["weight"]).sum(3) + weights.get("bias", np.zeros(6))[:, None]
        y, present = run(model, inputs)
        assert_close(y, expected)
        np.testing.assert_array_equal(present, whole[..., sizes["s"] :])


@pytest.mark.parametrize("make", PASSES)
@pytest.mark.parametrize(
    "form",
    [
        {"key_heads": 4},
        {"key_heads": 2},
        {"key_heads": 2, "size": 64},  # the kernel has other code for a large state
        {"key_heads": 4, "decays": 8},
        {"key_heads": 1, "beta": False},
        {"key_heads": 2, "beta": False, "size": 64},
    ],
    ids=str,
)
def test_a_recurrence_is_accurate_at_any_length(make, form):
    model = recurrence(**form)
    check_pass(make, model, inputs=mixer_inputs(model))
    assert ("Scan" if make is LowerMixers else "LinearAttention") in ops(model)
    for sizes in SIZES:
        inputs = mixer_inputs(model, **sizes)
        y, present = run(model, inputs)
        expected = (by_transformers if "beta" in inputs else by_formula)(**inputs)
        for head in range(4):
            assert_close(y[:, :, head], expected[0][:, :, head], 1e-5)
            assert_close(present[:, head], expected[1][:, head], 1e-5)


def test_a_selective_scan_is_accurate_at_any_length():
    model = selective_scan()
    rates = model.graph.initializers["A"].const_value.numpy()
    check_untouched(FuseMixers, model)
    assert LowerMixers()(model).modified
    for sizes in SIZES:
        inputs = mixer_inputs(model, **sizes)
        state, expected = inputs["past"].astype(float), []
        for x, step, b, c in zip(
            *(inputs[x].swapaxes(0, 1) for x in ["x", "step", "B", "C"]), strict=True
        ):
            state = np.exp(step[..., None] * rates) * state + x[..., None] * b[:, None]
            expected.append(np.einsum("bcn,bn->bc", state, c))
        y, present = run(model, inputs)
        assert_close(y, np.stack(expected, 1), 1e-5)
        assert_close(present, state, 1e-5)


@pytest.mark.parametrize("make", PASSES)
def test_an_ordinary_convolution_is_left_alone(make):
    model = parse(
        "(float[1, 6, 9] x) => (float[1, 6, 6] y) { y = Conv<group = 6>(x, w) }", w=(6, 1, 4)
    )
    check_untouched(make, model)


def test_a_large_state_is_fused_only_for_the_cpu():
    check_untouched(lambda: FuseMixers(on_gpu=True), recurrence(size=128), "128 x 256 is too large")
    assert FuseMixers()(recurrence(size=128)).modified


@pytest.mark.parametrize(
    ("provider", "make"),
    [
        pytest.param("webgpu", lambda: FuseMixers(on_gpu=True), marks=pytest.mark.webgpu),
        pytest.param("openvino", LowerMixers, marks=pytest.mark.openvino),
    ],
)
@pytest.mark.parametrize(
    "build", [conv, recurrence, lambda: recurrence(1, beta=False), selective_scan]
)
def test_another_provider_gives_the_same(provider, make, build):
    model, provider = build(), provider_named(provider)
    make()(model)
    LowerMixers()(model)
    session = sessions.open_session(model, provider)
    assert all("(Scan)" in name for name in find_placement(session, provider).left_on_cpu)
    for sizes in ({"b": 1, "s": 1}, {"b": 3, "s": 70}):
        inputs = mixer_inputs(model, **sizes)
        for actual, expected in zip(
            sessions.run(session, inputs).values(), run(model, inputs), strict=True
        ):
            assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("make", [None, *PASSES])
@pytest.mark.parametrize(
    ("build", "per_token"),
    [
        (lambda: conv(width=3), 6 * 4),
        (recurrence, 3 * 4 * 8 * 16),
        (lambda: recurrence(beta=False), 2 * 4 * 8 * 16),
        (selective_scan, 6 * 4),
    ],
)
def test_every_form_counts_the_same_arithmetic(make, build, per_token):
    model = build()
    shapes = {name: x.shape for name, x in feeds(model, b=2, s=5).items()}
    if make is not None:
        make()(model)
    count = count_macs(model, shapes)
    assert (count.total, count.uncounted) == (2 * 5 * per_token, {})
