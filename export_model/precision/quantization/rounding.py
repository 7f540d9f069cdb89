"""Symmetric round-to-nearest quantization of a weight matrix, and the Hadamard rotation."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from export_model.precision.quantization.config import GROUP_SIZE

GroupQuantizer = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""From [outputs, inputs] and a number of bits, to the quantized values and each group's scale."""

_TINY = 1e-30
_CLIP_RATIOS = (1.0, 0.94, 0.88)
"""In 4 bits, a finer scale may be worth clipping a group's largest weight."""
_MEAN_CORRECTIONS = 3


def group_scales(rows: np.ndarray, bits: int, importance: np.ndarray | float = 1) -> np.ndarray:
    """Return the scales, as [outputs, groups]. `importance` weighs each input channel's error.

    The range has one more value below 0 than above. A scale's sign puts the largest weight there.
    """
    groups, half = rows.reshape(len(rows), -1, GROUP_SIZE), 2 ** (bits - 1)
    largest = np.take_along_axis(groups, np.abs(groups).argmax(2)[..., None], 2)
    largest = np.where(np.abs(largest) < _TINY, np.float32(_TINY), largest)
    ratios = _CLIP_RATIOS if bits == 4 else _CLIP_RATIOS[:1]
    choices = [largest * (-ratio / half) for ratio in ratios]
    errors = []
    for scales in choices:
        error = round_and_clip(groups / scales, bits) * scales - groups
        weighted = np.square(error).reshape(rows.shape) * importance
        errors.append(weighted.reshape(groups.shape).sum(2))
    return np.choose(np.argmin(errors, 0), [scales[..., 0] for scales in choices])


def round_and_clip(values: np.ndarray, bits: int) -> np.ndarray:
    return np.asarray(np.rint(values).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def round_to_nearest(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    scales = group_scales(rows, bits)
    return round_and_clip(rows / scales.repeat(GROUP_SIZE, 1), bits).astype(np.int8), scales


def round_keeping_mean(rows: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Round [outputs, inputs] so that each output's errors nearly cancel on the input `mean`.

    Values that are near a tie go the other way, and none moves by a whole unit.
    """
    rounded, largest = np.rint(rows), np.abs(mean).max()
    if not largest:
        return rounded
    mean = mean / largest
    shift, error = np.zeros(len(rows), np.float32), (rows - rounded) @ mean
    for _ in range(_MEAN_CORRECTIONS):
        new_shift = (shift + error / (mean @ mean)).clip(-0.45, 0.45)
        shifted = np.rint(rows + new_shift[:, None] * mean)
        new_error = (rows - shifted) @ mean
        wins = abs(new_error) <= abs(error)
        rounded[wins], shift[wins], error[wins] = shifted[wins], new_shift[wins], new_error[wins]
    return rounded


def max_abs(rows: np.ndarray) -> np.ndarray:
    """Return the largest magnitude of each output, for [outputs, inputs, kernel positions]."""
    return np.maximum(rows.max((1, 2)), -rows.min((1, 2)))


@functools.cache
def hadamard_matrix(size: int) -> np.ndarray:
    """Return an orthogonal Hadamard matrix. Random signs make it spread a constant input too."""
    index = np.arange(size)
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return (signs * (-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5).astype("f")
