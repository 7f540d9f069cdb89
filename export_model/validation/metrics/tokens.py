"""The metric for a decoder: KL divergence and top-1 agreement of its next-token predictions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from export_model.report import Comparison
from export_model.report.schema import FULL_TEXT
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import LOGITS, PRESENT
from export_model.validation.metrics import measures
from export_model.validation.metrics.metric import ErrorVectors, Metric

_LEAST_CACHE_SNR = 6.0
"""A cache is judged by the predictions that it leads to. This only catches a wrong one."""
_ROWS_AT_ONCE = 32
_FEWEST_TOP_TOKENS = 64


class TokenLimits(NamedTuple):
    max_kl: float
    """In nats, as the mean over a text's tokens."""
    min_agreement: float
    """The fraction of the positions at which the likeliest next token is the reference's."""

    def with_margin(self, margin_db: float) -> TokenLimits:
        """Tighten the limits. KL grows with the error's power, and disagreement with its size."""
        scale = 10 ** (-margin_db / 20)
        return TokenLimits(self.max_kl * scale**2, 1 - (1 - self.min_agreement) * scale)


DEFAULT_LIMITS = TokenLimits(0.01, 0.9)


@dataclass(frozen=True)
class KlMetric(Metric):
    """Logits count only through their softmax, and the key-value cache gets a coarse check."""

    limits: TokenLimits

    weighs_tokens_equally = True

    @property
    def limit(self) -> float:
        return self.limits.max_kl

    def measure(
        self, result: Comparison, actual: np.ndarray, expected: np.ndarray, inputs: Arrays
    ) -> None:
        result.by_tokens = True
        result.problem = measures.wrong_shape(actual, expected) or _not_finite(actual, expected)
        if result.problem:
            return
        actual, expected = _without_padding(actual, inputs), _without_padding(expected, inputs)
        if result.output.startswith(PRESENT):
            error = measures.rms(actual.astype(float) - expected)
            result.snr = round(measures.decibels(measures.rms(expected.astype(float)), error), 2)
        else:
            _measure_logits(result, actual, expected)

    def error_ratios(self, result: Comparison) -> Iterator[tuple[float, str]]:
        kl, agreeing, compared = result.kl, result.agreeing, result.compared
        if kl is None or not compared or agreeing is None:
            # A cache's SNR says nothing of how near a plan is to the limits, unless it fails.
            if result.snr is not None and result.snr < _LEAST_CACHE_SNR:
                fault = f"has an SNR of {result.snr:.1f} dB, under {_LEAST_CACHE_SNR:g} dB"
                yield 10 ** ((_LEAST_CACHE_SNR - result.snr) / 10), fault
            return
        slack = math.sqrt(max(1, FULL_TEXT / compared))  # a short text's mean varies more
        limit, allowed = self.limits.max_kl * slack, (1 - self.limits.min_agreement) * slack
        yield kl / limit, f"has a KL divergence of {kl:g}, above {limit:.2g}"
        fault = f"has the same top token at {agreeing} of {compared}, under {1 - allowed:.0%}"
        yield ((1 - agreeing / compared) / max(allowed, 1e-9)) ** 2, fault

    def observes(self, tensor: str) -> bool:
        return tensor == LOGITS

    def error_vectors(self, expected: np.ndarray, tensor: str, inputs: Arrays) -> ErrorVectors:
        """Give one vector, whose squares add up to the mean KL divergence if the error is small.

        That is half the variance of the logits' error, with each token weighed by its probability.
        """
        rows = expected.reshape(-1, expected.shape[-1])
        count = min(rows.shape[1], max(_FEWEST_TOP_TOKENS, measures.LONGEST_VECTOR // len(rows)))
        likeliest = np.argpartition(rows, -count)[:, -count:]
        reference = np.take_along_axis(rows, likeliest, 1).astype(np.float64)
        probabilities = np.exp(reference - reference.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)

        def vectors(actual: np.ndarray) -> list[np.ndarray]:
            error = np.take_along_axis(actual.reshape(rows.shape), likeliest, 1) - reference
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
    if np.isnan(actual).any():
        return measures.HAS_NAN
    problem = measures.misplaced_non_finite(actual, expected)
    return problem or (measures.OTHER_INFINITIES if np.isposinf(actual).any() else "")


def _without_padding(array: np.ndarray, inputs: Arrays) -> np.ndarray:
    """Reshape logits or a cache to [tokens, ...], and drop the padding, which is never read."""
    array = np.moveaxis(array, 2, 1) if array.ndim == 4 else array
    mask = inputs.get("attention_mask")
    if array.ndim < 3 or mask is None or mask.ndim != 2 or mask.shape[1] < array.shape[1]:
        return array.reshape(-1, array.shape[-1])
    return np.asarray(array[mask[:, mask.shape[1] - array.shape[1] :] != 0])


def _measure_logits(result: Comparison, actual: np.ndarray, expected: np.ndarray) -> None:
    """Compare [tokens, vocabulary] a few rows at a time, since a long text's logits are large."""
    divergence = signal = error = 0.0
    result.agreeing, result.compared = 0, len(expected)
    for start in range(0, len(expected), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        logits, reference = (x[rows].astype(float).clip(-1e30) for x in (actual, expected))
        divergence += len(reference) * measures.mean_kl(logits, reference)
        result.agreeing += measures.top_class_agreement(logits, reference)[0]
        unmasked = reference > -9e3
        signal += np.square(reference[unmasked]).sum()
        error += np.square((logits - reference)[unmasked]).sum()
    result.kl = float(f"{divergence / max(len(expected), 1):.3g}")
    result.snr = round(measures.decibels(signal**0.5, error**0.5), 2)
