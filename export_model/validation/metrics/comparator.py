"""Measuring one output against its reference, in the ways that suit its kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from export_model.report import Comparison
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics import measures
from export_model.validation.metrics.channels import ChannelGroup, Moments, squares_by_channel
from export_model.validation.metrics.measures import EXACT_DB, Signal
from export_model.validation.metrics.output_kinds import CLASSIFYING, OutputKind
from export_model.validation.metrics.padding import padded_positions
from export_model.validation.metrics.profiles import TINY, Profile, centered, has_rows_of_logits

_LEAST_MINORITY_AGREEMENT = 0.9
_FILL_TOLERANCE = 2.0**-7
_MOST_VALUES = 1 << 16
"""In one vector of `error_vectors`."""


@dataclass(frozen=True)
class Comparator:
    kind: OutputKind
    profile: Profile
    clear_lead: float
    """A top class that leads by this part of the signal must not change."""
    least_signal: float
    least_channel_signal: float
    """The signal counts as at least this part of the output's RMS, so that fp32's rounding of an
    offset or of a loud channel stays within the threshold."""

    def measure(
        self, found: Comparison, actual: np.ndarray, expected: np.ndarray, inputs: Arrays
    ) -> None:
        """Fill in the figures. `problem` or `shortfall` is set for a fault that no figure shows."""
        kind, padded = self.kind, padded_positions(self.profile.masks, inputs, expected.shape)
        if actual.shape != expected.shape:
            found.problem = f"has shape {list(actual.shape)} in place of {list(expected.shape)}"
        elif expected.dtype.kind == "f":
            self._measure_numbers(found, actual, expected, padded)
        elif kind in (OutputKind.LABELS, OutputKind.LEVELS):
            if padded is not None:
                actual, expected = actual[~padded], expected[~padded]
            found.agreeing, found.compared = int(np.sum(actual == expected)), expected.size
            if kind == OutputKind.LABELS and found.agreeing < found.compared:
                found.shortfall = _lost_minority(actual, expected)
            if kind == OutputKind.LEVELS or found.agreeing == found.compared:
                self._measure_numbers(found, actual, expected, None)
        elif wrong := np.count_nonzero(actual != expected):
            found.problem = f"differs in {wrong} of {expected.size} values"
        else:
            found.psnr, found.max_error = EXACT_DB, 0.0

    def error_vectors(
        self, expected: np.ndarray, inputs: Arrays
    ) -> Callable[[np.ndarray], list[np.ndarray]]:
        """See `Criteria.error_vectors`."""
        padded = padded_positions(self.profile.masks, inputs, expected.shape)
        reference = _Reference(self, expected.astype(np.float64), padded)
        places = _some(np.flatnonzero(reference.real))
        parts = [(places, np.full(len(places), reference.signal.rms or 1))]
        for group, scales, _ in reference.channel_scales():
            by_channel = np.zeros(expected.shape[group.axis])
            by_channel[group.channels] = scales
            by_value = by_channel.reshape(-1, *[1] * (expected.ndim - group.axis - 1))
            by_value = np.where(reference.counted, by_value, 0).ravel()
            places = _some(np.flatnonzero(by_value))
            parts.append((places, by_value[places]))

        def vectors(actual: np.ndarray) -> list[np.ndarray]:
            if actual.shape != expected.shape:
                return [np.zeros(len(places)) for places, _ in parts]
            with np.errstate(invalid="ignore"):
                error = reference.error(actual.astype(np.float64)).ravel()
            found = (error[at] / (scales * math.sqrt(len(at))) for at, scales in parts)
            return [np.nan_to_num(each, nan=1, posinf=1, neginf=1) for each in found]

        return vectors

    def _measure_numbers(
        self, found: Comparison, actual: np.ndarray, expected: np.ndarray, padded: np.ndarray | None
    ) -> None:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        if padded is not None:
            # What is not finite would spread to a pooled result, even if it is multiplied by 0.
            actual = np.where(padded & (np.isfinite(actual) | ~finite), expected, actual)
            finite &= ~padded
        reference = _Reference(self, expected, padded)
        real, signal = reference.real, reference.signal
        found.problem = _misplaced_specials(actual, expected, finite & ~real)
        if found.problem:
            return
        judged = np.where(real, actual, 0)
        error = np.abs(judged - reference.values)
        found.max_error = float(f"{error.max(initial=0):.4g}")
        psnr = measures.decibels(signal.peak, measures.rms(reference.beyond_rounding(error)[real]))
        if real.sum() < finite.sum():
            peak = measures.signal_of(expected[finite]).peak
            error = actual[finite] - expected[finite]
            psnr = min(psnr, measures.decibels(peak, measures.rms(error)))
        found.psnr = round(psnr, 2)
        error = reference.beyond_rounding(reference.error(actual))
        found.snr = round(measures.decibels(signal.rms, measures.rms(error[real])), 2)
        _measure_channels(found, error, reference)
        if expected.ndim < 2 or not expected.size:
            return
        error = np.where(real, error, 0)
        row_snr = measures.worst_row_snr(error, reference.values, reference.centered, signal.rms)
        found.row_snr = round(row_snr, 2)
        if self.kind == OutputKind.EMBEDDINGS and expected.shape[-1] > 1:
            found.cosine = round(measures.worst_cosine(judged, reference.values), 8)
        if self.kind in CLASSIFYING:
            self._measure_classes(found, actual, reference)

    def _measure_classes(
        self, found: Comparison, actual: np.ndarray, reference: _Reference
    ) -> None:
        kind, expected, signal = self.kind, reference.expected, reference.signal
        axis = (
            1 if expected.ndim > 3 and kind == OutputKind.LOGITS else -1
        )  # a class for each pixel
        if (classes := expected.shape[axis]) < 2:
            return
        unpadded = np.ones(expected.shape, bool) if reference.padded is None else ~reference.padded
        fills = np.where((expected > 0) & unpadded, 1e300, -1e300)
        rows = unpadded.any(axis).ravel()
        ours, theirs = (
            np.moveaxis(np.where(reference.real, each, fills), axis, -1).reshape(-1, classes)[rows]
            for each in (actual, expected)
        )
        found.agreeing, overturned = measures.top_class(ours, theirs)
        found.compared = len(theirs)
        if kind == OutputKind.LOGITS:
            found.kl = float(f"{measures.mean_kl(ours, theirs):.3g}")
        scale = signal.peak if kind == OutputKind.PROBABILITIES else signal.rms
        if overturned > self.clear_lead * scale:
            found.shortfall = f"has another top class, where the right one led by {overturned:.3g}"


class _Reference:
    """One output's reference on one sample: which of its values are judged, and their signal."""

    def __init__(
        self, comparator: Comparator, expected: np.ndarray, padded: np.ndarray | None
    ) -> None:
        self._comparator, self.expected, self.padded = comparator, expected, padded
        self.real = measures.real_values(expected, padded)
        self.counted = measures.channel_values(expected, self.real, padded)
        self.values = np.where(self.real, expected, 0)
        self.centered = centered(self.values, self.real, comparator.kind)
        self._rms, peak = measures.signal_of(expected[self.real])
        self.signal = self._signal(peak)

    def _signal(self, peak: float) -> Signal:
        """The spread around the mean. Its `rms` is what SNR divides by the error."""
        profile, spread = self._comparator.profile, measures.rms(self.centered[self.real])
        tiny = profile.tiny if self.real.sum() < TINY else None
        if tiny is not None:
            spread = max(spread, measures.rms(self.expected[self.real] - profile.tiny_mean))
        # An output may be all offset on one input, such as zeros. Its usual spread then counts.
        spread = max(spread, profile.spread)
        if spread <= measures.ROUNDING * self._rms:  # it is constant
            spread = self._rms
        spread = min(self._rms, max(spread, self._comparator.least_signal * self._rms))
        return Signal(spread, peak) if tiny is None else Signal(*map(max, (spread, peak), tiny))

    def error(self, actual: np.ndarray) -> np.ndarray:
        """The error that SNR measures. It is 0 at values that are not judged.

        Softmax ignores a shift of a whole row of logits, so that is weighed against their offset.
        """
        error = np.subtract(actual, self.expected, out=np.zeros(actual.shape), where=self.counted)
        if has_rows_of_logits(error, self._comparator.kind) and self._rms > self.signal.rms:
            within_rows = centered(error, self.real, OutputKind.LOGITS)
            return within_rows + (error - within_rows) * (self.signal.rms / self._rms)
        return error

    def beyond_rounding(self, error: np.ndarray) -> np.ndarray:
        """A Sigmoid's or Tanh's tiny outputs may be off by fp32's rounding at 1."""
        if self._comparator.kind != OutputKind.BOUNDED or self.signal.peak >= 0.5:
            return error
        return np.where(np.abs(error) <= measures.ROUNDING, 0, error)

    def channel_scales(self) -> Iterator[tuple[ChannelGroup, np.ndarray, int]]:
        """Each group, the signal of each of its channels here, and how many values it has."""
        groups = self._comparator.profile.groups_in(self.expected.shape)
        if not groups:
            return
        values = np.where(self.counted, self.expected, 0)
        moments = {
            axis: Moments.of(values, self.counted, axis) for axis in {x.axis for x in groups}
        }
        for group in groups:
            own = moments[group.axis]
            if count := int(own.counts[group.channels].sum()):
                # A group that is louder than usual has more signal than usual.
                gain = math.sqrt(
                    max(1, np.sum(own.squares_around(group) / group.scales**2) / count)
                )
                rounded = np.maximum(self._rms, np.abs(group.means))
                least = self._comparator.least_channel_signal * rounded
                yield group, np.maximum(gain * group.scales, least), count


def _measure_channels(found: Comparison, error: np.ndarray, reference: _Reference) -> None:
    squares: dict[int, np.ndarray] = {}
    figures = []
    for group, scales, count in reference.channel_scales():
        if group.axis not in squares:
            squares[group.axis] = squares_by_channel(error, group.axis)
        power = np.sum(squares[group.axis][group.channels] / scales**2) / count
        figures.append((measures.decibels(1, math.sqrt(power)), group))
    if figures:
        snr, group = min(figures, key=lambda figure: figure[0])
        found.channel_snr, found.channels = round(snr, 2), group.describe()


def _some(places: np.ndarray) -> np.ndarray:
    if len(places) <= _MOST_VALUES:
        return places
    return np.sort(np.random.default_rng(0).choice(places, _MOST_VALUES, replace=False))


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


def _misplaced_specials(actual: np.ndarray, expected: np.ndarray, fills: np.ndarray) -> str:
    """NaN, infinities and mask fills carry no signal, and must be where the reference has them."""
    if (np.isnan(actual) & ~np.isnan(expected)).any():
        return measures.HAS_NAN
    if (np.isnan(expected) & ~np.isnan(actual)).any():
        return "has a number where the reference has NaN"
    infinite = np.isinf(actual) | np.isinf(expected)
    if (actual[infinite] != expected[infinite]).any():
        return measures.OTHER_INFINITIES
    if not np.allclose(actual[fills], expected[fills], rtol=_FILL_TOLERANCE, atol=0):
        return "lacks the reference's mask fill in some places"
    return ""
