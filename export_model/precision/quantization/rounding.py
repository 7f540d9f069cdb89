"""Symmetric round-to-nearest quantization of a weight matrix, and the Hadamard rotation."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from export_model.execution.threads import parallel_map
from export_model.precision.quantization.config import GROUP_SIZE

GroupQuantizer = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""From [inputs, outputs] and a number of bits, to the quantized values and each group's scale.

In this layout, numpy works along the outputs and not along a short group.
"""

_TINY = 1e-30
_CLIP_RATIOS = (1.0, 0.96, 0.92, 0.88)
"""In 4 bits, a finer scale may be worth clipping a group's largest weight."""
_MEAN_CORRECTIONS = 3
CHUNK = 1 << 17
"""Elementwise work is done on this many weights at a time, to stay in cache."""


def group_ranges(weights: np.ndarray) -> list[slice]:
    """Divide the inputs of [inputs, outputs] into whole groups of about `CHUNK` weights."""
    step = GROUP_SIZE * max(1, CHUNK // (GROUP_SIZE * weights.shape[1]))
    return [slice(start, start + step) for start in range(0, len(weights), step)]


def candidate_scales(group: np.ndarray, bits: int) -> np.ndarray:
    """Return [candidates, outputs] for one group's [inputs, outputs]. The first clips nothing.

    The range has one more value below 0 than above. A scale's sign puts the largest weight there.
    """
    highest, lowest = group.max(-2, keepdims=True), group.min(-2, keepdims=True)
    largest = np.where(highest > -lowest, highest, lowest)
    widest = np.where(np.abs(largest) < _TINY, np.float32(_TINY), largest) / -(2 ** (bits - 1))
    return np.asarray(widest * np.array(_CLIP_RATIOS if bits == 4 else [1], np.float32)[:, None])


def round_and_clip(values: np.ndarray, bits: int, out: np.ndarray | None = None) -> np.ndarray:
    rounded: np.ndarray = np.rint(values, out=out)
    np.minimum(rounded, 2 ** (bits - 1) - 1, out=rounded)
    np.maximum(rounded, -(2 ** (bits - 1)), out=rounded)
    return rounded


def round_to_nearest(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Round each group at the candidate scale that changes its weights least."""

    def rounded(inputs: slice) -> tuple[np.ndarray, np.ndarray]:
        groups = weights[inputs].reshape(-1, GROUP_SIZE, weights.shape[1])
        scales = candidate_scales(groups, bits)
        if scales.shape[1] > 1:
            wanted = groups[:, None] / scales[:, :, None]
            losses = np.square(wanted - round_and_clip(wanted, bits)).sum(2)
            best = (losses * np.square(scales / scales[:, :1])).argmin(1, keepdims=True)
            scales = np.take_along_axis(scales, best, 1)
        values = round_and_clip(groups / scales, bits).astype(np.int8)
        return values.reshape(-1, weights.shape[1]), scales[:, 0]

    values, scales = zip(*parallel_map(rounded, group_ranges(weights)), strict=True)
    return np.concatenate(values), np.concatenate(scales)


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
