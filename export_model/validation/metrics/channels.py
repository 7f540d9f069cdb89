"""Grouping an output's channels by scale, so that large ones cannot hide small ones' errors.

A channel is one index along an axis of fixed size. Its scale is its standard deviation over the
real samples. Each channel's error is divided by its scale, and each group has an SNR of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from export_model.validation.metrics import measures

_BAND = 4
"""Scales in a group differ by at most this factor. An outlier is this far above the median."""
_OFFSET_CREDIT = math.sqrt(2)
"""A channel's offset raises its scale by at most this factor, which is 3 dB."""
_MANY = 16
"""This many channels, or values, are enough to estimate one scale for all of them."""
_LARGEST_LOGIT = 16
_ROWS_TO_COUNT = 64
_LARGEST = 1e100
"""The squares of larger values may overflow."""
_MOST_NAMED = 4


class ChannelGroup(NamedTuple):
    axis: int
    channels: np.ndarray
    """Their indices. The arrays below have one value for each."""
    means: np.ndarray
    scales: np.ndarray

    def describe(self) -> str:
        """Name them, as in "channels 4 to 83 of axis 1"."""
        runs = np.split(self.channels, np.flatnonzero(np.diff(self.channels) > 1) + 1)
        named = [f"{run[0]} to {run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
        others = sum(map(len, runs[_MOST_NAMED:]))
        listed = ", ".join(named[:_MOST_NAMED]) + (f" and {others} more" if others else "")
        return f"channel{'s' if len(self.channels) > 1 else ''} {listed} of axis {self.axis}"


class Moments(NamedTuple):
    """For each channel, how many values it has, and the sums of them and of their squares."""

    counts: np.ndarray
    sums: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, counted: np.ndarray, axis: int) -> Moments:
        """Sum over all axes but one. `values` must be 0 where they are not counted."""
        counts = np.count_nonzero(_as_3d(counted, axis), axis=(0, 2))
        return cls(counts, _as_3d(values, axis).sum((0, 2)), squares_by_channel(values, axis))

    def squares_around(self, group: ChannelGroup) -> np.ndarray:
        """Return each of the group's channels' sum of squared distances from its usual mean."""
        counts, sums, squares = (each[group.channels] for each in self)
        return np.asarray(squares - 2 * group.means * sums + counts * group.means**2)


def squares_by_channel(values: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(np.einsum("ijk,ijk->j", _as_3d(values, axis), _as_3d(values, axis)))


def _as_3d(array: np.ndarray, axis: int) -> np.ndarray:
    """Reshape to [what is before the axis, the axis, what is after it]."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)


def group_channels(
    samples: Sequence[tuple[np.ndarray, np.ndarray]], axis: int, is_vector: bool, may_classify: bool
) -> list[ChannelGroup]:
    """Group the channels of one axis. A sample is its values, 0 where not counted, and that mask.

    Logits and embeddings are vectors: users read the differences between their channels. So those
    differences are signal, and a small channel in a long vector matters little. With
    `may_classify`, the differences are signal if the channels' means are in the range of logits.
    """
    if max(np.abs(values).max() for values, _ in samples) > _LARGEST:
        return []
    counts, sums, squares = np.sum([Moments.of(*sample, axis) for sample in samples], axis=0)
    means, scales = sums / np.maximum(counts, 1), np.sqrt(squares / np.maximum(counts, 1))
    if is_vector and len(scales) >= _MANY:
        return _without_outliers(axis, means, scales, scales > 0)
    distinct = _distinct_values(samples, axis)
    groups, ordinary = [], scales > 0
    scales = np.minimum(scales, _scales_without_offsets(means, scales, distinct))
    if is_vector or (may_classify and np.abs(means).max() <= _LARGEST_LOGIT):
        scales = np.maximum(scales, means.std())
    # Rare classes' probabilities and ReLU's rarely active channels are not read one by one.
    lowest = np.min([_as_3d(values, axis).min((0, 2)) for values, _ in samples], axis=0)
    rare = ordinary & (lowest >= 0) & (4 * sums**2 < counts * squares)
    if rare.any():
        ordinary &= ~rare
        highest = np.max([_as_3d(values, axis).max((0, 2)) for values, _ in samples], axis=0)
        active = sum(np.count_nonzero(_as_3d(values, axis), axis=(0, 2)) for values, _ in samples)
        for pool in (rare & (highest <= 1), rare & (highest > 1)):
            if (count := np.sum(active * pool)) >= _MANY:
                scale = np.full(pool.sum(), math.sqrt(squares[pool].sum() / count))
                groups.append(ChannelGroup(axis, np.flatnonzero(pool), means[pool], scale))
    groups += _bands(axis, means, _with_sampling_error(scales, distinct), ordinary)
    return groups + _without_outliers(axis, means, scales, ordinary)


def _distinct_values(samples: Sequence[tuple[np.ndarray, np.ndarray]], axis: int) -> np.ndarray:
    """Count each channel's different values, in some evenly spaced rows of each sample."""
    tensor_samples = []
    for values, _ in samples:
        blocks = _as_3d(values, axis)
        rows = len(blocks) * blocks.shape[2]
        chosen = np.linspace(0, rows - 1, min(rows, _ROWS_TO_COUNT)).astype(int)
        tensor_samples.append(blocks[chosen // blocks.shape[2], :, chosen % blocks.shape[2]])
    ordered = np.sort(np.concatenate(tensor_samples), axis=0)
    rounding = measures.ROUNDING * np.abs(ordered[1:]) + 1e-4 * (ordered[-1] - ordered[0])
    return np.asarray(1 + np.count_nonzero(np.diff(ordered, axis=0) > rounding, axis=0))


def _scales_without_offsets(means: np.ndarray, rms: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """Return each channel's standard deviation, with a margin. A constant one keeps its RMS."""
    deviations = np.sqrt(np.maximum(rms**2 - means**2, 0))
    credit = np.maximum(_OFFSET_CREDIT, measures.sampling_factor(distinct))
    return np.where((distinct > 1) & (deviations > 0), credit * deviations, rms)


def _with_sampling_error(scales: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """Raise each scale to the RMS of those that may differ from it only by sampling error."""
    factor = measures.sampling_factor(distinct, risk=0.05 / len(scales))
    ordered = np.sort(scales)
    totals = np.concatenate([[0], np.cumsum(ordered**2)])
    first = np.searchsorted(ordered, scales / factor)
    last = np.searchsorted(ordered, scales * factor, side="right")
    return np.asarray(np.maximum(scales, np.sqrt((totals[last] - totals[first]) / (last - first))))


def _bands(
    axis: int, means: np.ndarray, scales: np.ndarray, left: np.ndarray
) -> list[ChannelGroup]:
    """Group the channels that are `left` by similar scale, from the largest down."""
    groups = []
    while left.any():
        band = left & (_BAND * scales >= scales[left].max())
        groups.append(ChannelGroup(axis, np.flatnonzero(band), means[band], scales[band]))
        left = left & ~band
    return groups


def _without_outliers(
    axis: int, means: np.ndarray, scales: np.ndarray, among: np.ndarray
) -> list[ChannelGroup]:
    """Put all but the outliers in one group. Many channels show their scale even in one sample."""
    if among.sum() < _MANY:
        return []
    rest = among & (scales <= _BAND * np.median(scales[among]))
    if rest.sum() == among.sum():
        return []
    scale = np.full(rest.sum(), measures.rms(scales[rest]))
    return [ChannelGroup(axis, np.flatnonzero(rest), means[rest], scale)]
