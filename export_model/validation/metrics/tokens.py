"""The metric for a decoder: KL divergence and top-1 agreement of its next-token predictions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from export_model.report import Comparison
from export_model.report.schema import FULL_TEXT, REPLY_KL_FACTOR, TAIL_KL_FACTOR, short_text_slack
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import LOGITS, PRESENT, REPLY_TOKENS, is_fixed_state
from export_model.validation.metrics import measures
from export_model.validation.metrics.metric import ErrorVectors, Metric

_LEAST_CACHE_SNR = 6.0
"""A cache is judged by the predictions that it leads to. This only catches a wrong one."""
_TAIL_QUANTILE = 0.99
_CONFIDENT = 0.7
"""From this probability of its top token on, the reference counts as confident."""
_CONFIDENT_EXPONENT = 3
_VALUES_AT_ONCE = 1 << 17
"""Logits are compared in chunks that stay in the processor's cache."""
_LEAST_FLOAT32_KL = 1e-5
"""A smaller KL is computed again in float64, since float32 is off by about 1e-7."""
_MASKED = -9e3
"""A logit below this rules its token out, and is no part of the signal."""
_FEWEST_TOP_TOKENS = 64
_Chunk = tuple[np.ndarray, np.ndarray]
"""The export's and the reference's values for a few tokens, as [tokens, values]."""


class TokenLimits(NamedTuple):
    max_kl: float
    """In nats, as the mean over a text's tokens."""
    min_agreement: float
    """The fraction of the positions at which the likeliest next token is the reference's."""

    @property
    def confident_changes(self) -> float:
        """The fraction of a reply's confident top tokens that may change. In int4 it is 1.6%."""
        return float((1 - self.min_agreement) ** _CONFIDENT_EXPONENT)

    def with_margin(self, margin_db: float) -> TokenLimits:
        """Tighten the limits. KL grows with the error's power, and disagreement with its size."""
        scale = 10 ** (-margin_db / 20)
        return TokenLimits(self.max_kl * scale**2, 1 - (1 - self.min_agreement) * scale)


DEFAULT_LIMITS = TokenLimits(0.01, 0.9)


@dataclass(frozen=True)
class KlMetric(Metric):
    """Logits count only through their softmax, and the key-value cache gets a coarse check."""

    limits: TokenLimits
    judges_replies: bool = False
    """Whether each row ends with the start of a reply, and only that is compared."""

    weighs_tokens_equally = True

    @property
    def limit(self) -> float:
        return self.limits.max_kl

    def measure(
        self, result: Comparison, actual: np.ndarray, expected: np.ndarray, inputs: Arrays
    ) -> None:
        result.by_tokens = True
        result.problem = measures.wrong_shape(actual, expected)
        if result.problem:
            return
        if is_fixed_state(result.output):  # it counts as the last token's
            actual, expected = (x.reshape(len(x), 1, -1) for x in (actual, expected))
        actual, expected = _by_token(actual), _by_token(expected)
        judged = _unpadded(expected, inputs)
        is_cache = result.output.startswith(PRESENT)
        if self.judges_replies and not is_cache:
            judged[:, : -REPLY_TOKENS - 1] = False  # the prompt's last token predicts the first
        chunks = _judged_chunks(result, actual, expected, judged)
        if is_cache:
            result.snr = _snr([_powers(*chunk) for chunk in chunks])
        else:
            self._measure_logits(result, chunks)

    def _measure_logits(self, result: Comparison, chunks: Iterator[_Chunk]) -> None:
        powers, divergences, lost_leads, agreeing = [], [np.zeros(0)], [np.zeros(0)], 0
        for actual, expected in chunks:
            if min(actual.min(), expected.min()) > _MASKED and actual.max() < -_MASKED:
                powers.append(_powers(actual, expected))
            else:
                actual, expected = (x.astype(float).clip(-1e30) for x in (actual, expected))
                unmasked = expected > _MASKED
                powers.append(_powers(actual[unmasked], expected[unmasked]))
            kl, confidence, agrees = _compare_predictions(actual, expected)
            divergences.append(kl)
            agreeing += int(agrees.sum())
            if self.judges_replies:
                confident = confidence >= _CONFIDENT
                lost_leads.append(_lost_lead(actual[confident], expected[confident]))
        if result.problem:
            return
        kl, lost = np.concatenate(divergences), np.sort(np.concatenate(lost_leads))[::-1]
        result.agreeing, result.compared, result.snr = agreeing, len(kl), _snr(powers)
        result.kl = float(f"{kl.sum() / max(len(kl), 1):.3g}")
        if self.judges_replies:
            result.confident, result.confident_agreeing = len(lost), int((lost <= 1).sum())
            beyond_allowed = lost[int(self.limits.confident_changes * len(lost)) :]
            result.lost_lead = float(f"{beyond_allowed.max(initial=0):.4g}")
        elif len(kl) >= FULL_TEXT:
            result.tail_kl = float(f"{np.quantile(kl, _TAIL_QUANTILE):.3g}")

    def error_ratios(self, result: Comparison) -> Iterator[tuple[float, str]]:
        kl, agreeing, compared = result.kl, result.agreeing, result.compared
        if kl is None or not compared or agreeing is None:
            # A cache's SNR says nothing of how near a plan is to the limits, unless it fails.
            if result.snr is not None and result.snr < _LEAST_CACHE_SNR:
                fault = f"has an SNR of {result.snr:.1f} dB, under {_LEAST_CACHE_SNR:g} dB"
                yield 10 ** ((_LEAST_CACHE_SNR - result.snr) / 10), fault
            return
        slack = short_text_slack(compared)
        limit = self.limits.max_kl * (slack if result.confident is None else REPLY_KL_FACTOR)
        yield kl / limit, f"has a KL divergence of {kl:g}, above {limit:.2g}"
        allowed = (1 - self.limits.min_agreement) * slack
        fault = f"has the same top token at {agreeing} of {compared}, under {1 - allowed:.0%}"
        yield ((1 - agreeing / compared) / max(allowed, 1e-9)) ** 2, fault
        if result.tail_kl is not None:
            limit = self.limits.max_kl * TAIL_KL_FACTOR
            fault = f"has a KL divergence of {result.tail_kl:g} or more on the worst 1% of tokens"
            yield result.tail_kl / limit, f"{fault}, above {limit:.2g}"
        if result.lost_lead is not None:
            fault = (
                f"keeps the top token at {result.confident_agreeing} of the {result.confident} "
                f"places where the reference is sure, under {1 - self.limits.confident_changes:.0%}"
            )
            yield result.lost_lead**2, fault

    def observes(self, tensor: str) -> bool:
        return tensor == LOGITS

    def error_vectors(
        self, expected: np.ndarray, tensor: str, inputs: Arrays, rounded: np.ndarray | None = None
    ) -> ErrorVectors:
        """Give one vector, whose squares add up to the mean KL divergence if the error is small.

        That is half the variance of the logits' error, with each token weighed by its probability.
        """
        unpadded = np.flatnonzero(_unpadded(_by_token(expected), inputs))
        rows = expected.reshape(-1, expected.shape[-1])[unpadded]
        count = min(rows.shape[1], max(_FEWEST_TOP_TOKENS, measures.LONGEST_VECTOR // len(rows)))
        likeliest = np.argpartition(rows, -count)[:, -count:]
        reference = np.take_along_axis(rows, likeliest, 1).astype(np.float64)
        probabilities = np.exp(reference - reference.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)

        def vectors(actual: np.ndarray) -> list[np.ndarray]:
            error = actual.reshape(-1, actual.shape[-1])[unpadded[:, None], likeliest] - reference
            error = np.nan_to_num(error, nan=1, posinf=1, neginf=1)
            error -= (probabilities * error).sum(1, keepdims=True)
            return [np.asarray(error * np.sqrt(probabilities / (2 * len(rows)))).ravel()]

        return vectors

    def as_snr_and_kl(self, error_power: float) -> tuple[None, float]:
        return None, float(f"{error_power:.2g}")

    def describe_miss(self, psnr: float | None, error_ratio: float) -> str:
        if math.isfinite(error_ratio):
            return f"{error_ratio:.2f} times the error that the limits allow"
        return super().describe_miss(psnr, error_ratio)


def _not_finite(actual: np.ndarray, expected: np.ndarray) -> str:
    """Describe any NaN or infinity, apart from a token that both rule out with -inf."""
    if np.isfinite(actual).all() and np.isfinite(expected).all():
        return ""
    if np.isnan(actual).any():
        return measures.HAS_NAN
    problem = measures.misplaced_non_finite(actual, expected)
    return problem or (measures.OTHER_INFINITIES if np.isposinf(actual).any() else "")


def _by_token(array: np.ndarray) -> np.ndarray:
    """View logits or a cache as [batch, tokens, ...]."""
    if array.ndim == 4:
        return np.moveaxis(array, 2, 1)
    return array if array.ndim >= 3 else np.atleast_2d(array)[None]


def _unpadded(array: np.ndarray, inputs: Arrays) -> np.ndarray:
    """Mark the [batch, tokens] that are not padding, which is never read."""
    mask, (batch, tokens) = inputs.get("attention_mask"), array.shape[:2]
    if mask is None or mask.ndim != 2 or len(mask) != batch or mask.shape[1] < tokens:
        return np.ones((batch, tokens), bool)
    return np.asarray(mask[:, mask.shape[1] - tokens :] != 0)


def _judged_chunks(
    result: Comparison, actual: np.ndarray, expected: np.ndarray, judged: np.ndarray
) -> Iterator[_Chunk]:
    """Yield the judged tokens. A value that is not finite, even in padding, sets the `problem`."""
    width = math.prod(expected.shape[2:])
    step = max(1, _VALUES_AT_ONCE // max(width, 1))
    for row in range(len(judged)):
        for start in range(0, judged.shape[1], step):
            at = row, slice(start, start + step)
            ours, theirs, kept = actual[at], expected[at], judged[at]
            result.problem = _not_finite(ours, theirs)
            if result.problem:
                return
            if not kept.all():
                ours, theirs = ours[kept], theirs[kept]
            if ours.size:
                ours, theirs = (np.asarray(x, np.float32) for x in (ours, theirs))
                yield ours.reshape(-1, width), theirs.reshape(-1, width)


def _powers(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """Return the sums of the squares of the signal and of the error."""
    signal, error = expected.ravel(), (actual - expected).ravel()
    return float(np.einsum("i,i", signal, signal)), float(np.einsum("i,i", error, error))


def _snr(powers: Sequence[tuple[float, float]]) -> float:
    signal, error = (math.sqrt(sum(each[index] for each in powers)) for index in (0, 1))
    return round(measures.decibels(signal, error), 2) if error < math.inf else -measures.EXACT_DB


def _compare_predictions(
    actual: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each token's KL, the reference's top probability, and whether the top tokens agree."""
    rows, chosen = np.arange(len(actual)), actual.argmax(1)
    ours, theirs = actual - actual[rows, chosen, None], expected - expected.max(1, keepdims=True)
    agrees, difference = theirs[rows, chosen] == 0, theirs - ours
    our_sum, their_sum = (np.exp(x, out=x).sum(1).astype(float) for x in (ours, theirs))
    difference *= theirs
    kl = difference.sum(1) / their_sum + np.log(our_sum / their_sum)
    if actual.dtype == np.float32 and kl.max() < _LEAST_FLOAT32_KL:
        return _compare_predictions(actual.astype(float), expected.astype(float))
    return kl.clip(0), 1 / their_sum, agrees


def _lost_lead(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return what fraction of its lead over all other tokens each top token has lost.

    Above 1, another token is on top. Unlike a count of those, it grows smoothly with the error.
    """
    top = np.arange(len(expected)), expected.argmax(1)

    def lead(logits: np.ndarray) -> np.ndarray:
        others = logits.copy()
        others[top] = -np.inf
        return np.asarray(logits[top] - others.max(1))

    return np.asarray(1 - lead(actual) / lead(expected))
