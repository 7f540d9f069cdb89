"""Passes on NaN, infinities and rows that are wholly masked. The graph before the pass is the oracle."""

import numpy as np
import pytest
from helpers import check_untouched, feeds, ops, parse, run

from export_model.execution.reference_cpu import in_standard_ops
from export_model.passes.cleanup.fold_batch_norm import FoldBatchNorm
from export_model.passes.opsets.converting import ConvertOpset
from export_model.passes.raising.attention import RaiseAttention

f32 = np.float32
CONSTANTS = {"low": f32(-1e9), "inf": f32(-np.inf), "eps": f32(1e-6), "last": [-1]}


def attention(keys, fill, mask="2,1,5"):
    text = f"""(float[2,5,8] x, float[2,5,8] k, float[2,5,8] v, bool[{mask}] keep) => (float[2,5,8] y) {{
        {keys} t = Transpose<perm=[0,2,1]>(keys) s = MatMul(x, t) m = Where(keep, s, {fill})
        p = Softmax(m) y = MatMul(p, v) }}"""
    return parse(text, **{name: x for name, x in CONSTANTS.items() if name in text})


def assert_raised_and_equal(model, inputs):
    (before,) = run(model, inputs)
    assert RaiseAttention()(model).modified
    assert "WholeAttention" in ops(model)
    np.testing.assert_allclose(run(in_standard_ops(model), inputs)[0], before, 1e-4, 1e-5)
    return before


@pytest.mark.parametrize("mask", ["2,1,5", "5,5"])
def test_attention_whose_hidden_keys_may_be_nan_stays_as_it_is(mask):
    model = attention("n = ReduceL2(k, last) keys = Div(k, n)", "low", mask)
    check_untouched(RaiseAttention, model, "may be NaN")


def test_attention_whose_keys_are_normalized_with_an_epsilon_is_raised():
    model = attention("n = ReduceL2(v, last) c = Clip(n, eps) keys = Div(v, c)", "low")
    inputs = feeds(model)
    inputs["v"] *= inputs["keep"].transpose(0, 2, 1)
    assert np.isfinite(assert_raised_and_equal(model, inputs)).all()


@pytest.mark.parametrize("padding", [np.nan, np.inf, 1e37])
def test_padded_keys_may_hold_anything(padding):
    model = attention("keys = Identity(k)", "low")
    inputs = feeds(model) | {"keep": np.arange(5) < np.array([[[3]], [[0]]])}
    inputs["k"][~inputs["keep"][:, 0]] = padding
    assert np.isfinite(assert_raised_and_equal(model, inputs)).all()


@pytest.mark.parametrize(("fill", "is_nan"), [("inf", True), ("low", False)])
def test_a_row_that_allows_no_key_keeps_its_result(fill, is_nan):
    model = attention("keys = Identity(v)", fill, "5,5")
    inputs = feeds(model) | {"keep": np.tri(5, k=-1, dtype=bool)}
    result = assert_raised_and_equal(model, inputs)
    assert np.isnan(result[:, 0]).all() == is_nan
    assert np.isfinite(result[:, 1:]).all()


def test_a_batch_norm_that_divides_by_zero_is_not_folded():
    model = parse(
        """(float[1,2,4] x) => (float[1,2,4] y) {
            c = Conv(x, w) y = BatchNormalization<epsilon=0.0>(c, gamma, beta, mean, variance) }""",
        **{"w": (2, 2, 1), "gamma": (2,), "beta": (2,), "mean": (2,), "variance": f32([1, 0])},
    )
    check_untouched(FoldBatchNorm, model)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [(-1, 2, [1, 2, 3, 4, 1, 2]), (2, -2, [1, 2, 0, 1, 2]), (-1, -1, [1, 2, 3])],
)
def test_a_wrapping_pad_cuts_before_it_wraps_at_older_opsets(before, after, expected):
    model = parse('(float[n] x) => (float[?] y) { y = Pad<mode="wrap">(x, p) }', p=[before, after])
    inputs = {"x": np.arange(5, dtype=f32)}
    assert run(model, inputs)[0].tolist() == expected
    ConvertOpset(18)(model)
    assert run(model, inputs)[0].tolist() == expected
