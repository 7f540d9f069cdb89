"""Distances between an output and its reference. All arrays here are float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

EXACT_DB = 300.0
"""What an exact match scores, since JSON has no infinity."""
_FILL_SIZES = (9e3, 1e8, 1e29)
"""Mask fills are usually near -1e4, -1e9, -1e30 or the lowest float."""
_FILL_GAP = 30
_QUIET_ROW = 0.25
"""A row counts as at least this part of the whole signal, so that a row of zeros can pass."""
_SHORT_ROW = 16


class Signal(NamedTuple):
    rms: float
    peak: float


def rms(values: np.ndarray) -> float:
    """Scaled first, since the squares of a float64 output may overflow."""
    largest = float(np.abs(values).max(initial=0))
    return largest and largest * math.sqrt(np.mean((values / largest) ** 2))


def signal_of(values: np.ndarray) -> Signal:
    return Signal(rms(values), float(np.abs(values).max(initial=0)))


def decibels(signal: float, error: float) -> float:
    """A reference of zeros has no scale of its own, and is taken to have a scale of 1."""
    if not error:
        return EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 20 * (math.log10(signal or 1) - math.log10(error))))


def real_values(reference: np.ndarray) -> np.ndarray:
    """Where the reference is finite and no mask fill: huge, and far above every other value."""
    finite, magnitude = np.isfinite(reference), np.abs(reference)
    for size in _FILL_SIZES:
        huge = finite & (magnitude >= size)
        if not huge.any():
            break
        others = finite & ~huge
        if others.any() and magnitude[huge].min() >= _FILL_GAP * magnitude[others].max():
            return others
    return finite


def worst_row_snr(error: np.ndarray, reference: np.ndarray, signal: float) -> float:
    """Along the last axis. A short row may be small by chance, so it counts as the whole does."""
    scale = signal or 1.0
    least = 1.0 if reference.shape[-1] < _SHORT_ROW else _QUIET_ROW
    own = np.sqrt(np.mean((reference / scale) ** 2, axis=-1))
    relative = np.sqrt(np.mean((error / scale) ** 2, axis=-1)) / np.maximum(own, least)
    return decibels(1, float(relative.max()))


def worst_cosine(actual: np.ndarray, reference: np.ndarray) -> float:
    """Along the last axis. Rows that are next to nothing have no direction, and are left out."""
    lengths = np.linalg.norm(reference, axis=-1)
    counted = lengths > 1e-3 * np.median(lengths)
    products = (actual * reference).sum(-1)[counted]
    divisors = np.linalg.norm(actual, axis=-1)[counted] * lengths[counted]
    return float((products / np.where(divisors > 0, divisors, 1)).min(initial=1))


def top_class(actual: np.ndarray, reference: np.ndarray) -> tuple[int, float]:
    """For [rows, classes]: how many rows agree, and the largest lead that was overturned."""
    chosen = np.take_along_axis(reference, actual.argmax(-1)[:, None], -1)[:, 0]
    leads = reference.max(-1) - chosen
    return int((leads == 0).sum()), float(leads.max())


def mean_kl(actual: np.ndarray, reference: np.ndarray) -> float:
    """For logits of [rows, classes], in nats."""

    def log_softmax(x: np.ndarray) -> np.ndarray:
        x = x - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    wanted = log_softmax(reference)
    return max(0.0, float((np.exp(wanted) * (wanted - log_softmax(actual))).sum(-1).mean()))


def with_rms_error(draws: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
    """The first draw, with each of its errors scaled to that element's RMS error in all of them."""
    first = draws[0]
    if len(draws) == 1 or first.dtype.kind != "f" or any(x.shape != expected.shape for x in draws):
        return first
    with np.errstate(invalid="ignore"):
        errors = np.array(draws, np.float64) - expected
        scaled = expected + np.copysign(np.sqrt(np.mean(errors**2, axis=0)), errors[0])
    return np.where(np.isfinite(expected), scaled, first)
