"""Judging a decoder by its predictions. The oracle for KL is PyTorch's."""

import numpy as np
import pytest
import torch

from export_model.precision.lookup import scheme_named
from export_model.shapes.arrays import Sample
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.output_kinds import OutputKind

KINDS = dict.fromkeys(["logits", "present"], OutputKind.DECODER)
INT8 = Criteria(35, 30, KINDS, tokens=scheme_named("int8").criteria.tokens)


def logits(tokens, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal((1, tokens, 300), np.float32)


def kl_per_token(actual, expected):
    ours, theirs = (torch.tensor(x).double().log_softmax(-1) for x in (actual, expected))
    kl = torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True)
    return kl.sum(-1).numpy()


def test_the_figures_are_the_textbooks():
    expected = logits(300)
    actual = expected + 0.02 * logits(300, 1)
    found = INT8.compare(actual, expected, output="logits")
    ours, theirs = (torch.tensor(x[0]).double().log_softmax(-1) for x in (actual, expected))
    kl = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert found.passed and found.kl == pytest.approx(kl.item(), rel=0.01)
    assert found.agreeing == (ours.argmax(-1) == theirs.argmax(-1)).sum()


@pytest.mark.parametrize("noise", [1e-4, 0.015, 0.5])
def test_kl_is_right_at_any_size_on_a_real_vocabulary(noise):
    rng = np.random.default_rng(0)
    expected = 4 * rng.standard_normal((2, 7, 49152), np.float32) - 80
    actual = expected + noise * rng.standard_normal(expected.shape, np.float32)
    found = INT8.compare(actual, expected, output="logits")
    assert found.kl == pytest.approx(kl_per_token(actual, expected).mean(), rel=0.01)


def test_a_few_bad_tokens_fail_though_the_mean_passes():
    expected = logits(300)
    actual = expected.copy()
    actual[:, :6] += 0.9 * logits(6, 1) / 3
    found = INT8.compare(actual, expected, output="logits")
    tail = np.quantile(kl_per_token(actual, expected), 0.99)
    assert found.kl < 0.01 and "worst 1%" in found.shortfall
    assert found.tail_kl == pytest.approx(tail, rel=0.01)
    assert INT8.error_ratio([found]) == pytest.approx(tail / 0.12, rel=0.01)


def test_a_reply_must_keep_the_tokens_that_the_reference_is_sure_of():
    int4 = Criteria(35, 30, KINDS, tokens=scheme_named("int4").criteria.tokens)
    replies = int4.for_sample(Sample("chat", {}, ends_in_replies=True))
    expected = np.tile(np.float32([4, 2, 0]), (6, 20, 1))

    def with_lead(lead, position):
        actual = expected.copy()
        actual[0, position, 1] = 4 - lead
        return replies.compare(actual, expected, output="logits")

    first_of_reply = with_lead(-0.5, -9)
    assert first_of_reply.kl < 0.1 and "53 of the 54" in first_of_reply.shortfall
    assert with_lead(-0.5, -10).passed  # that predicts a token of the prompt
    assert replies.error_ratio([with_lead(0.5, -9)]) == pytest.approx(0.75**2)
    assert "KL divergence" in replies.compare(expected / 4, expected, output="logits").shortfall


def test_a_shift_of_all_logits_is_harmless_and_a_change_of_temperature_is_not():
    expected = logits(300)
    assert INT8.compare(expected + 50, expected, output="logits").passed
    assert "KL divergence" in INT8.compare(1.3 * expected, expected, output="logits").shortfall


def test_a_model_that_is_unsure_of_everything_is_held_to_its_top_tokens():
    found = INT8.compare(logits(300, 1) / 100, logits(300) / 100, output="logits")
    assert found.kl < 0.01 and "same top token" in found.shortfall


def test_a_short_text_has_room_for_chance_but_not_for_a_wrong_token():
    noisy = {
        n: INT8.compare(logits(n) + 0.08 * logits(n, 1), logits(n), "", "logits") for n in (4, 400)
    }
    assert noisy[4].passed and not noisy[400].passed
    int4 = Criteria(35, 30, KINDS, tokens=scheme_named("int4").criteria.tokens)
    assert not int4.compare(logits(1, 1), logits(1), output="logits").passed


def test_padding_is_not_judged_but_must_be_finite():
    expected, mask = logits(8), {"attention_mask": np.array([[1] * 5 + [0] * 3 + [1] * 5])}
    actual = np.concatenate([logits(3, 1), expected[:, 3:]], 1)
    assert INT8.compare(actual, expected, "", "logits", mask).compared == 5
    assert INT8.compare(actual, expected, "", "logits", mask).passed
    assert not INT8.compare(actual, expected, "", "logits").passed
    actual[0, 0, 0] = np.nan
    assert INT8.compare(actual, expected, "", "logits", mask).problem == "has NaN"


def test_a_token_that_is_ruled_out_must_stay_so():
    expected = logits(4)
    expected[..., 7] = -np.inf
    assert INT8.compare(expected.copy(), expected, output="logits").passed
    assert not INT8.compare(np.maximum(expected, -20), expected, output="logits").passed


def test_a_cache_may_be_coarse_but_not_another_one():
    cache = logits(40).reshape(1, 4, 10, 300)
    assert INT8.compare(1.2 * cache, cache, output="present").passed
    for wrong in (np.roll(cache, 1, 2), 0 * cache, cache[:, :, 1:]):
        assert not INT8.compare(wrong, cache, output="present").passed


def test_the_users_limits():
    usual = scheme_named("int8").criteria
    assert usual.overridden(None, 40).tokens is None
    assert usual.overridden(None, None, 0.04).tokens == (0.04, 0.8)
    assert usual.overridden(None, None, 0.001).tokens == (0.001, 0.9)
    assert usual.overridden(None, 40, None, 0.97).tokens == (0.01, 0.97)


def test_sensitivity_weighs_only_the_tokens_that_are_not_padding():
    expected, mask = logits(40), np.arange(40)[None] >= 10
    actual = expected + np.where(mask[..., None], 0.02, 5) * logits(40, 1)
    (vector,) = INT8.metric.error_vectors(expected, "logits", {"attention_mask": mask})(actual)
    assert vector @ vector == pytest.approx(kl_per_token(actual, expected)[mask].mean(), rel=0.05)
