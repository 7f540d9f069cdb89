"""Judging a language model by what it predicts: its logits matter only through their softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from export_model.report import Comparison
from export_model.report.schema import FULL_TEXT
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics import measures

LEAST_CACHE_SNR = 6.0
"""A cache is judged by the texts that it leads to. This only catches one that is not the same."""
_ROWS_AT_ONCE = 32


class TokenLimits(NamedTuple):
    max_kl: float
    """In nats, as the mean over a text's tokens."""
    min_agreement: float
    """The part of the tokens at which the likeliest next one is the reference's."""

    def raised(self, margin_db: float) -> TokenLimits:
        """KL grows with the error's power, and disagreement with its size."""
        scale = 10 ** (-margin_db / 20)
        return TokenLimits(self.max_kl * scale**2, 1 - (1 - self.min_agreement) * scale)

    def excesses(self, found: Comparison) -> Iterator[tuple[float, str]]:
        """Each measure's error power as a multiple of its limit, and what to say if above 1."""
        if found.kl is None or not found.compared or found.agreeing is None:
            if found.snr is not None:
                fault = f"has an SNR of {found.snr:.1f} dB, under {LEAST_CACHE_SNR:g} dB"
                # It is no measure of how near a plan is to the limits, unless it fails.
                excess = 10 ** ((LEAST_CACHE_SNR - found.snr) / 10)
                yield excess * (excess > 1), fault
            return
        slack = math.sqrt(max(1, FULL_TEXT / found.compared))
        limit, allowed = self.max_kl * slack, (1 - self.min_agreement) * slack
        yield found.kl / limit, f"has a KL divergence of {found.kl:g}, above {limit:.2g}"
        yield (
            ((1 - found.agreeing / found.compared) / max(allowed, 1e-9)) ** 2,
            f"has the same top token at {found.agreeing} of {found.compared}, under "
            f"{1 - allowed:.0%}",
        )


USUAL_LIMITS = TokenLimits(0.01, 0.9)


def measure(
    found: Comparison, actual: np.ndarray, expected: np.ndarray, inputs: Arrays, is_cache: bool
) -> None:
    """Fill in the figures of a decoder's output."""
    found.by_tokens, found.problem = True, _fault(actual, expected)
    if not found.problem:
        pair = (_without_padding(array, inputs) for array in (actual, expected))
        (_measure_cache if is_cache else _measure_logits)(found, *pair)


def _without_padding(array: np.ndarray, inputs: Arrays) -> np.ndarray:
    """[tokens, ...] of logits or a cache. What a model makes of padding is never read."""
    array = np.moveaxis(array, 2, 1) if array.ndim == 4 else array
    mask = inputs.get("attention_mask")
    if array.ndim < 3 or mask is None or mask.ndim != 2 or mask.shape[1] < array.shape[1]:
        return array.reshape(-1, array.shape[-1])
    return np.asarray(array[mask[:, mask.shape[1] - array.shape[1] :] != 0])


def _measure_logits(found: Comparison, actual: np.ndarray, expected: np.ndarray) -> None:
    """For [tokens, vocabulary]. It goes in parts, since a long text's logits are large."""
    divergence = signal = noise = 0.0
    found.agreeing, found.compared = 0, len(expected)
    for start in range(0, len(expected), _ROWS_AT_ONCE):
        ours, theirs = (x[start : start + _ROWS_AT_ONCE].astype(float) for x in (actual, expected))
        ours, theirs = ours.clip(-1e30), theirs.clip(-1e30)  # a token may be ruled out with -inf
        divergence += len(theirs) * measures.mean_kl(ours, theirs)
        found.agreeing += measures.top_class(ours, theirs)[0]
        real = theirs > -9e3
        signal += np.square(theirs[real]).sum()
        noise += np.square((ours - theirs)[real]).sum()
    found.kl = float(f"{divergence / max(len(expected), 1):.3g}")
    found.snr = round(measures.decibels(signal**0.5, noise**0.5), 2)


def _measure_cache(found: Comparison, actual: np.ndarray, expected: np.ndarray) -> None:
    error = measures.rms(actual.astype(float) - expected)
    found.snr = round(measures.decibels(measures.rms(expected.astype(float)), error), 2)


def _fault(actual: np.ndarray, expected: np.ndarray) -> str:
    """What fails at any limit."""
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)} in place of {list(expected.shape)}"
    if np.isnan(actual).any() or np.isnan(expected).any():
        return (
            measures.HAS_NAN
            if np.isnan(actual).any()
            else "has a number where the reference has NaN"
        )
    infinite = np.isinf(actual) | np.isinf(expected)
    if (actual[infinite] != expected[infinite]).any() or np.isposinf(actual).any():
        return measures.OTHER_INFINITIES
    return ""
