"""Measuring one output against its reference, in the ways that suit its kind."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from export_model.report import Comparison
from export_model.validation import measures
from export_model.validation.measures import EXACT_DB, Signal
from export_model.validation.output_kinds import CLASSIFYING, Kind

_LEAST_MINORITY_AGREEMENT = 0.9
_FILL_TOLERANCE = 2.0**-7
_BOUNDED_TOLERANCE = 2.0**-22
"""fp32's rounding, at a scale of 1."""


@dataclass(frozen=True)
class Yardstick:
    kind: Kind
    usual: Signal | None
    """For a tiny output, its signal across all samples."""
    clear_lead: float
    """A top class that leads by this part of the signal must not change."""

    def measure(self, found: Comparison, actual: np.ndarray, expected: np.ndarray) -> None:
        """Fill in the figures. `problem` or `shortfall` is set for a fault that no figure shows."""
        kind = self.kind
        if actual.shape != expected.shape:
            found.problem = f"has shape {list(actual.shape)} in place of {list(expected.shape)}"
        elif expected.dtype.kind == "f":
            self._measure_numbers(found, actual.astype(np.float64), expected.astype(np.float64))
        elif kind in (Kind.LABELS, Kind.LEVELS):
            found.agreeing, found.compared = int(np.sum(actual == expected)), expected.size
            if kind == Kind.LABELS and found.agreeing < found.compared:
                found.shortfall = _lost_minority(actual, expected)
            if kind == Kind.LEVELS or found.agreeing == found.compared:
                self._measure_numbers(found, actual.astype(np.float64), expected.astype(np.float64))
        elif wrong := np.count_nonzero(actual != expected):
            found.problem = f"differs in {wrong} of {expected.size} values"
        else:
            found.psnr, found.max_error = EXACT_DB, 0.0

    def _measure_numbers(self, found: Comparison, actual: np.ndarray, expected: np.ndarray) -> None:
        kind, real = self.kind, measures.real_values(expected)
        found.problem = _misplaced_specials(actual, expected, real)
        if found.problem:
            return
        finite = np.isfinite(expected)
        with_fills = measures.decibels(
            measures.signal_of(expected[finite]).peak,
            measures.rms(actual[finite] - expected[finite]),
        )
        signal = measures.signal_of(expected[real])
        if self.usual is not None:
            signal = Signal(*map(max, signal, self.usual))
        actual, reference = np.where(real, actual, 0), np.where(real, expected, 0)
        error = np.abs(actual - reference)
        found.max_error = float(f"{error.max(initial=0):.4g}")
        if kind == Kind.BOUNDED and signal.peak < 0.5:
            error = np.where(error <= _BOUNDED_TOLERANCE, 0, error)
        size = measures.rms(error[real])
        psnr = measures.decibels(signal.peak, size)
        found.psnr = round(psnr if real.sum() == finite.sum() else min(psnr, with_fills), 2)
        found.snr = round(measures.decibels(signal.rms, size), 2)
        if expected.ndim < 2 or not expected.size:
            return
        found.row_snr = round(measures.worst_row_snr(error, reference, signal.rms), 2)
        if kind == Kind.EMBEDDINGS and expected.shape[-1] > 1:
            found.cosine = round(measures.worst_cosine(actual, reference), 8)
        if kind in CLASSIFYING:
            self._measure_classes(found, actual, expected, real, signal)

    def _measure_classes(
        self,
        found: Comparison,
        actual: np.ndarray,
        expected: np.ndarray,
        real: np.ndarray,
        signal: Signal,
    ) -> None:
        kind = self.kind
        axis = 1 if expected.ndim > 3 and kind == Kind.LOGITS else -1  # a class for each pixel
        if (classes := expected.shape[axis]) < 2:
            return
        fills = np.where(expected > 0, 1e300, -1e300)
        ours, theirs = (
            np.moveaxis(np.where(real, each, fills), axis, -1).reshape(-1, classes)
            for each in (actual, expected)
        )
        found.agreeing, overturned = measures.top_class(ours, theirs)
        found.compared = len(theirs)
        if kind == Kind.LOGITS:
            found.kl = float(f"{measures.mean_kl(ours, theirs):.3g}")
        scale = signal.peak if kind == Kind.PROBABILITIES else signal.rms
        if overturned > self.clear_lead * scale:
            found.shortfall = f"has another top class, where the right one led by {overturned:.3g}"


def _lost_minority(actual: np.ndarray, expected: np.ndarray) -> str:
    """A mask that is nearly all background would pass with its whole foreground wrong."""
    labels, counts = np.unique(expected, return_counts=True)
    background = labels[counts.argmax()]
    elsewhere = (expected != background) | (actual != background)
    agreeing, total = int((actual == expected)[elsewhere].sum()), int(elsewhere.sum())
    if agreeing >= _LEAST_MINORITY_AGREEMENT * total:
        return ""
    return (
        f"agrees in {agreeing} of the {total} values that are not its commonest label, under "
        f"{_LEAST_MINORITY_AGREEMENT:.0%}"
    )


def _misplaced_specials(actual: np.ndarray, expected: np.ndarray, real: np.ndarray) -> str:
    """NaN, infinities and mask fills carry no signal, and must be where the reference has them."""
    if (np.isnan(actual) & ~np.isnan(expected)).any():
        return "has NaN"
    if (np.isnan(expected) & ~np.isnan(actual)).any():
        return "has a number where the reference has NaN"
    infinite = np.isinf(actual) | np.isinf(expected)
    if (actual[infinite] != expected[infinite]).any():
        return "has infinities that differ from the reference's"
    fills = np.isfinite(expected) & ~real
    if not np.allclose(actual[fills], expected[fills], rtol=_FILL_TOLERANCE, atol=0):
        return "lacks the reference's mask fill in some places"
    return ""
