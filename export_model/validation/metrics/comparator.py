"""Measuring one output against its reference, in the ways that suit its kind."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from export_model.report import Comparison
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics import measures
from export_model.validation.metrics.channels import ChannelGroup, Moments, squares_by_channel
from export_model.validation.metrics.measures import EXACT_DB, Signal
from export_model.validation.metrics.metric import ErrorVectors
from export_model.validation.metrics.output_kinds import CLASSIFYING, OutputKind
from export_model.validation.metrics.padding import padded_positions
from export_model.validation.metrics.profiles import TINY, Profile, centered, has_rows_of_logits

_LEAST_MINORITY_AGREEMENT = 0.9
_FILL_TOLERANCE = 2.0**-7
ROW_ALLOWANCE_DB = 12
_ROWS_FOLLOWED = 2


@dataclass(frozen=True)
class Comparator:
    kind: OutputKind
    profile: Profile
    clear_margin: float
    """A top class that leads by this fraction of the signal must not change."""
    least_signal: float
    least_channel_signal: float
    """The signal counts as at least this fraction of the output's RMS, so that fp32's rounding of
    an offset or of an outlier channel stays within the threshold."""

    def measure(
        self, result: Comparison, actual: np.ndarray, expected: np.ndarray, inputs: Arrays
    ) -> None:
        """Fill in the figures. `problem` or `shortfall` is set for a fault that no figure shows."""
        kind, padded = self.kind, padded_positions(self.profile.masks, inputs, expected.shape)
        if actual.shape != expected.shape:
            result.problem = measures.wrong_shape(actual, expected)
        elif expected.dtype.kind == "f":
            self._measure_numbers(result, actual, expected, padded)
        elif kind in (OutputKind.LABELS, OutputKind.ROUNDED):
            if padded is not None:
                actual, expected = actual[~padded], expected[~padded]
            result.agreeing, result.compared = int(np.sum(actual == expected)), expected.size
            if kind == OutputKind.LABELS and result.agreeing < result.compared:
                result.shortfall = _check_minority(actual, expected)
            if expected.dtype.kind in "UO":
                result.psnr = EXACT_DB if result.agreeing == result.compared else None
            elif kind == OutputKind.ROUNDED or result.agreeing == result.compared:
                self._measure_numbers(result, actual, expected, None)
        elif wrong := np.count_nonzero(actual != expected):
            result.problem = f"differs in {wrong} of {expected.size} values"
        else:
            result.psnr, result.max_error = EXACT_DB, 0.0

    def error_vectors(
        self, expected: np.ndarray, inputs: Arrays, rounded: np.ndarray | None
    ) -> ErrorVectors:
        padded = padded_positions(self.profile.masks, inputs, expected.shape)
        reference = _Reference(self, expected.astype(np.float64), padded)
        indices = _subset(np.flatnonzero(reference.valid))
        parts = [(indices, np.full(len(indices), reference.signal.rms or 1))]
        for group, scales, _ in reference.channel_scales():
            by_channel = np.zeros(expected.shape[group.axis])
            by_channel[group.channels] = scales
            by_value = by_channel.reshape(-1, *[1] * (expected.ndim - group.axis - 1))
            by_value = np.where(reference.counted, by_value, 0).ravel()
            indices = _subset(np.flatnonzero(by_value))
            parts.append((indices, by_value[indices]))
        if rounded is not None and expected.ndim > 1 and expected.size:
            parts.append(reference.worst_rows(rounded))

        def vectors(actual: np.ndarray) -> list[np.ndarray]:
            if actual.shape != expected.shape:
                return [np.zeros(len(indices)) for indices, _ in parts]
            with np.errstate(invalid="ignore"):
                error = reference.error(actual.astype(np.float64)).ravel()
            errors = (error[at] / (scales * math.sqrt(len(at))) for at, scales in parts)
            return [np.nan_to_num(each, nan=1, posinf=1, neginf=1) for each in errors]

        return vectors

    def _measure_numbers(
        self,
        result: Comparison,
        actual: np.ndarray,
        expected: np.ndarray,
        padded: np.ndarray | None,
    ) -> None:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        if padded is not None:
            # What is not finite would spread to a pooled result, even if it is multiplied by 0.
            actual = np.where(padded & (np.isfinite(actual) | ~finite), expected, actual)
            finite &= ~padded
        reference = _Reference(self, expected, padded)
        valid, signal = reference.valid, reference.signal
        result.problem, fills = measures.misplaced_non_finite(actual, expected), finite & ~valid
        if result.problem:
            return
        if not np.allclose(actual[fills], expected[fills], rtol=_FILL_TOLERANCE, atol=0):
            result.problem = "lacks the reference's mask fill in some places"
            return
        judged = np.where(valid, actual, 0)
        error = np.abs(judged - reference.values)
        result.max_error = float(f"{error.max(initial=0):.4g}")
        psnr = measures.decibels(signal.peak, measures.rms(reference.beyond_rounding(error)[valid]))
        if valid.sum() < finite.sum():
            peak = measures.signal_of(expected[finite]).peak
            error = actual[finite] - expected[finite]
            psnr = min(psnr, measures.decibels(peak, measures.rms(error)))
        result.psnr = round(psnr, 2)
        error = reference.beyond_rounding(reference.error(actual))
        result.snr = round(measures.decibels(signal.rms, measures.rms(error[valid])), 2)
        _measure_channels(result, error, reference)
        if expected.ndim < 2 or not expected.size:
            return
        error = np.where(valid, error, 0)
        row_snr = measures.worst_row_snr(error, reference.values, reference.centered, signal.rms)
        result.row_snr = round(row_snr, 2)
        if self.kind == OutputKind.EMBEDDINGS and expected.shape[-1] > 1:
            result.cosine = round(measures.worst_cosine(judged, reference.values), 8)
        if self.kind in CLASSIFYING:
            self._measure_classes(result, actual, reference)

    def _measure_classes(
        self, result: Comparison, actual: np.ndarray, reference: _Reference
    ) -> None:
        kind, expected, signal = self.kind, reference.expected, reference.signal
        is_per_pixel = expected.ndim > 3 and kind == OutputKind.LOGITS
        axis = 1 if is_per_pixel else -1
        classes = expected.shape[axis]
        if classes < 2:
            return
        unpadded = np.ones(expected.shape, bool) if reference.padded is None else ~reference.padded
        fills = np.where((expected > 0) & unpadded, 1e300, -1e300)
        rows = unpadded.any(axis).ravel()
        scores, wanted = (
            np.moveaxis(np.where(reference.valid, each, fills), axis, -1).reshape(-1, classes)[rows]
            for each in (actual, expected)
        )
        result.agreeing, overturned = measures.top_class_agreement(scores, wanted)
        result.compared = len(wanted)
        if kind == OutputKind.LOGITS:
            result.kl = float(f"{measures.mean_kl(scores, wanted):.3g}")
        scale = signal.peak if kind == OutputKind.PROBABILITIES else signal.rms
        if overturned > self.clear_margin * scale:
            result.shortfall = f"has another top class, where the right one led by {overturned:.3g}"


class _Reference:
    """One output's reference on one sample: which of its values are judged, and their signal."""

    def __init__(
        self, comparator: Comparator, expected: np.ndarray, padded: np.ndarray | None
    ) -> None:
        self._comparator, self.expected, self.padded = comparator, expected, padded
        self.valid = measures.valid_values(expected, padded)
        self.counted = measures.channel_values(expected, self.valid, padded)
        self.values = np.where(self.valid, expected, 0)
        self.centered = centered(self.values, self.valid, comparator.kind)
        self._rms, peak = measures.signal_of(expected[self.valid])
        self.signal = self._signal(peak)

    def _signal(self, peak: float) -> Signal:
        """Return the signal of the SNR, which is the spread around the mean, and the peak."""
        profile, spread = self._comparator.profile, measures.rms(self.centered[self.valid])
        tiny = profile.tiny if self.valid.sum() < TINY else None
        if tiny is not None:
            spread = max(spread, measures.rms(self.expected[self.valid] - profile.tiny_mean))
        # An output may be all offset on one input, such as zeros. Its usual spread then counts.
        spread = max(spread, profile.spread)
        if spread <= measures.ROUNDING * self._rms:  # it is constant
            spread = self._rms
        spread = min(self._rms, max(spread, self._comparator.least_signal * self._rms))
        return Signal(spread, peak) if tiny is None else Signal(*map(max, (spread, peak), tiny))

    def error(self, actual: np.ndarray) -> np.ndarray:
        """Return the error that SNR measures. It is 0 at values that are not judged.

        Softmax ignores a shift of a whole row of logits, so that is weighed against their offset.
        """
        error = np.subtract(actual, self.expected, out=np.zeros(actual.shape), where=self.counted)
        if has_rows_of_logits(error, self._comparator.kind) and self._rms > self.signal.rms:
            within_rows = centered(error, self.valid, OutputKind.LOGITS)
            return within_rows + (error - within_rows) * (self.signal.rms / self._rms)
        return error

    def worst_rows(self, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat indices of the rows with most error, and a signal for each value.

        Relative to it, their errors add up, and count as much as a row's threshold says.
        """
        width = self.expected.shape[-1]
        signals = measures.row_signals(self.values, self.centered, self.signal.rms)
        is_comparable = actual.shape == self.expected.shape
        with np.errstate(invalid="ignore", over="ignore"):
            error = self.error((actual if is_comparable else self.expected).astype(np.float64))
            powers = np.mean((error / signals) ** 2, axis=-1).ravel()
        rows = np.argsort(-powers, kind="stable")[:_ROWS_FOLLOWED]
        indices = _subset((width * rows[:, None] + np.arange(width)).ravel())
        allowance = 10 ** (ROW_ALLOWANCE_DB / 20) / math.sqrt(len(rows))
        return indices, allowance * signals.ravel()[indices // width]

    def beyond_rounding(self, error: np.ndarray) -> np.ndarray:
        """Ignore, in a Sigmoid's or Tanh's tiny outputs, errors within fp32's rounding at 1."""
        if self._comparator.kind != OutputKind.BOUNDED or self.signal.peak >= 0.5:
            return error
        return np.where(np.abs(error) <= measures.ROUNDING, 0, error)

    def channel_scales(self) -> Iterator[tuple[ChannelGroup, np.ndarray, int]]:
        """Yield each group, the signal of each of its channels, and how many values it has."""
        groups = self._comparator.profile.groups_in(self.expected.shape)
        if not groups:
            return
        values = np.where(self.counted, self.expected, 0)
        axes = {group.axis for group in groups}
        moments = {axis: Moments.of(values, self.counted, axis) for axis in axes}
        for group in groups:
            on_axis = moments[group.axis]
            if count := int(on_axis.counts[group.channels].sum()):
                # A group that is larger than usual has more signal than usual.
                power = np.sum(on_axis.squares_around(group) / group.scales**2) / count
                rounded = np.maximum(self._rms, np.abs(group.means))
                least = self._comparator.least_channel_signal * rounded
                yield group, np.maximum(math.sqrt(max(1, power)) * group.scales, least), count


def _measure_channels(result: Comparison, error: np.ndarray, reference: _Reference) -> None:
    squares: dict[int, np.ndarray] = {}
    figures = []
    for group, scales, count in reference.channel_scales():
        if group.axis not in squares:
            squares[group.axis] = squares_by_channel(error, group.axis)
        power = np.sum(squares[group.axis][group.channels] / scales**2) / count
        figures.append((measures.decibels(1, math.sqrt(power)), group))
    if figures:
        snr, group = min(figures, key=lambda figure: figure[0])
        result.channel_snr, result.channels = round(snr, 2), group.describe()


def _subset(indices: np.ndarray) -> np.ndarray:
    if len(indices) <= measures.LONGEST_VECTOR:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, measures.LONGEST_VECTOR, replace=False))


def _check_minority(actual: np.ndarray, expected: np.ndarray) -> str:
    """Check the rarer labels, or a mask of mostly background could lose its whole foreground."""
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
