"""Distances between an output and its reference. All arrays here are float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

EXACT_DB = 300.0
"""What an exact match scores, since JSON has no infinity."""
HAS_NAN, OTHER_INFINITIES = "has NaN", "has infinities that differ from the reference's"
NOT_FINITE = (HAS_NAN, OTHER_INFINITIES)
"""The `problem` of an output that is not finite where its reference is."""
_FILL_SIZES = (9e3, 1e8, 1e29)
"""Mask fills are usually near -1e4, -1e9, -1e30 or the lowest float."""
_FILL_GAP = 30
_SMALLEST_ROW = 0.25
"""A row counts as at least this fraction of the whole signal, so that a row of zeros can pass."""
SHORT_ROW = 16
LONGEST_VECTOR = 1 << 16
"""A metric's error vector has a subset of a larger tensor's values."""
ROUNDING = 2.0**-22
"""A few of fp32's rounding errors, at a scale of 1."""


class Signal(NamedTuple):
    rms: float
    peak: float


def wrong_shape(actual: np.ndarray, expected: np.ndarray) -> str:
    """Describe how the shapes differ, or return "" if they do not."""
    is_same = actual.shape == expected.shape
    return "" if is_same else f"has shape {list(actual.shape)} in place of {list(expected.shape)}"


def misplaced_non_finite(actual: np.ndarray, expected: np.ndarray) -> str:
    """Describe a NaN or an infinity that only one of the two has, or return ""."""
    if (np.isnan(actual) & ~np.isnan(expected)).any():
        return HAS_NAN
    if (np.isnan(expected) & ~np.isnan(actual)).any():
        return "has a number where the reference has NaN"
    infinite = np.isinf(actual) | np.isinf(expected)
    return OTHER_INFINITIES if (actual[infinite] != expected[infinite]).any() else ""


def rms(values: np.ndarray) -> float:
    """Return the root mean square. It scales first, since the squares may overflow float64."""
    largest = float(np.abs(values).max(initial=0))
    return largest and largest * math.sqrt(np.mean((values / largest) ** 2))


def signal_of(values: np.ndarray) -> Signal:
    return Signal(rms(values), float(np.abs(values).max(initial=0)))


def decibels(signal: float, error: float) -> float:
    """Return the ratio of two amplitudes in dB. A signal of 0 has no scale, and counts as 1."""
    if not error:
        return EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 20 * (math.log10(signal or 1) - math.log10(error))))


def sampling_factor(count: np.ndarray, risk: float = 0.1) -> np.ndarray:
    """Estimate by what factor the spread of this many values may be too small, at this risk."""
    return np.asarray(risk ** (-1 / np.maximum(count - 1, 1)))


def valid_values(reference: np.ndarray, padded: np.ndarray | None = None) -> np.ndarray:
    """Mark where the reference is finite, and neither padding nor a mask fill.

    A mask fill is huge, and far above every other value.
    """
    finite, magnitude = np.isfinite(reference), np.abs(reference)
    if padded is not None:
        finite &= ~padded
    for size in _FILL_SIZES:
        huge = finite & (magnitude >= size)
        if not huge.any():
            break
        others = finite & ~huge
        if others.any() and magnitude[huge].min() >= _FILL_GAP * magnitude[others].max():
            return others
    return finite


def channel_values(
    reference: np.ndarray, valid: np.ndarray, padded: np.ndarray | None
) -> np.ndarray:
    """Mark the valid values, and positive ones that look like mask fills but may be outliers."""
    outliers = (reference >= _FILL_SIZES[0]) & (reference < _FILL_SIZES[-1])
    return np.asarray(valid | (outliers if padded is None else outliers & ~padded))


def worst_row_snr(
    error: np.ndarray, reference: np.ndarray, centered: np.ndarray, signal: float
) -> float:
    """Return the lowest SNR of any row along the last axis."""
    relative = error / row_signals(reference, centered, signal)
    return decibels(1, float(np.mean(relative**2, axis=-1).max()) ** 0.5)


def row_signals(reference: np.ndarray, centered: np.ndarray, signal: float) -> np.ndarray:
    """Return each row's distance from zero or from the output's mean, whichever is less.

    A short row may be small by chance, so it has at least the whole output's signal.
    """
    scale = signal or 1.0
    least = 1.0 if reference.shape[-1] < SHORT_ROW else _SMALLEST_ROW
    powers = (np.mean((x / scale) ** 2, axis=-1, keepdims=True) for x in (reference, centered))
    return np.asarray(scale * np.maximum(np.sqrt(np.minimum(*powers)), least))


def worst_cosine(actual: np.ndarray, reference: np.ndarray) -> float:
    """Return the lowest cosine similarity along the last axis, leaving out rows that are near 0."""
    lengths = np.linalg.norm(reference, axis=-1)
    counted = lengths > 1e-3 * np.median(lengths)
    products = (actual * reference).sum(-1)[counted]
    divisors = np.linalg.norm(actual, axis=-1)[counted] * lengths[counted]
    return float((products / np.where(divisors > 0, divisors, 1)).min(initial=1))


def top_class_agreement(actual: np.ndarray, reference: np.ndarray) -> tuple[int, float]:
    """Return how many rows have the same top class, and the largest margin of one that changed."""
    chosen = np.take_along_axis(reference, actual.argmax(-1)[:, None], -1)[:, 0]
    leads = reference.max(-1) - chosen
    return int((leads == 0).sum()), float(leads.max())


def mean_kl(actual: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean KL divergence in nats, for logits of [rows, classes]."""

    def log_softmax(x: np.ndarray) -> np.ndarray:
        x = x - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    wanted = log_softmax(reference)
    return max(0.0, float((np.exp(wanted) * (wanted - log_softmax(actual))).sum(-1).mean()))


def with_rms_error(runs: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
    """Return the first run's output, with each element's error scaled to its RMS over all runs."""
    first = runs[0]
    if len(runs) == 1 or first.dtype.kind != "f" or any(x.shape != expected.shape for x in runs):
        return first
    with np.errstate(invalid="ignore"):
        errors = np.array(runs, np.float64) - expected
        scaled = expected + np.copysign(np.sqrt(np.mean(errors**2, axis=0)), errors[0])
    return np.where(np.isfinite(expected), scaled, first)
