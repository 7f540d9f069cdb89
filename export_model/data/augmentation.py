"""New samples from one that the user gave."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from export_model.data import synthetic
from export_model.shapes.arrays import Arrays

_FEWEST_TO_TELL = 512
_PICTURE_SPREAD = 0.5


def resized(arrays: Arrays, shapes: Mapping[str, Sequence[int]]) -> Arrays:
    """Crop or repeat along each axis. Sorted integers, such as offsets or lengths, stay sorted."""
    result = {}
    for name, array in arrays.items():
        for axis, size in enumerate(shapes[name]):
            if size != array.shape[axis]:
                array = np.take(array, np.arange(size), axis, mode="wrap")
        result[name] = array
        if array.ndim == 1 and array.dtype.kind == "i" and len(array) > len(arrays[name]):
            steps = np.diff(arrays[name])
            if (steps >= 0).all() or (steps <= 0).all():
                result[name] = np.pad(arrays[name], (0, len(array) - len(arrays[name])), "edge")
    return result


def without_repeats(enlarged: Arrays, original: Arrays) -> Arrays:
    """Each repeated float moves a little towards the mean. Masks and whole numbers stay.

    Repeats would be ties in a sort, whose order PyTorch leaves open.
    """
    rng, result = np.random.default_rng(0), dict(enlarged)
    for name, array in enlarged.items():
        old = original[name]
        has_grown = any(np.greater(array.shape, old.shape))
        is_varied = has_grown and old.dtype.kind == "f" and len(np.unique(old)) > 2
        if not is_varied or not np.isfinite(old).all() or (old == old.round()).all():
            continue
        share = rng.uniform(0, 0.25, array.shape).astype(array.dtype)
        share[tuple(map(slice, old.shape))] = 0
        result[name] = array + share * (old.mean() - array)
    return result


def rolled(arrays: Arrays, seed: int) -> Arrays:
    """The same values in other places. Masks and other arrays of few values stay as they are."""
    rng = np.random.default_rng(seed)
    return {
        name: np.roll(array, rng.integers(array.shape), tuple(range(array.ndim)))
        if len(np.unique(array)) > 2
        else array
        for name, array in arrays.items()
    }


def noise_in(arrays: Arrays) -> list[str]:
    """The inputs that are shaped like signals or images, but whose neighbours are unrelated."""
    return [name for name, array in arrays.items() if _is_white_noise(array)]


def _is_white_noise(array: np.ndarray) -> bool:
    if array.dtype.kind not in "fu" or array.ndim < 3 or array.size < _FEWEST_TO_TELL:
        return False
    if len(np.unique(array)) <= 2 or not np.isfinite(array).all():
        return False
    values = (array - array.mean(dtype=np.float64)) / array.std(dtype=np.float64)
    # Between unrelated values of variance 1, the mean squared step is 2.
    steps = (np.diff(values, axis=axis) for axis in range(1, array.ndim) if array.shape[axis] > 4)
    return all(np.mean(each**2) > 1.7 for each in steps)


def with_images(arrays: Arrays, names: Collection[str], seed: int) -> Arrays:
    """The named inputs become drawn images, with the same mean, spread and limits."""
    draw, result = synthetic.SampleContext({}, np.random.default_rng(seed), 0, False), dict(arrays)
    for name in names:
        old = arrays[name]
        is_channels_last = old.ndim == 4 and old.shape[-1] <= 4 < old.shape[1]
        new = np.moveaxis(old, -1, 1) if is_channels_last else old
        batch, channels, *outer, width = new.shape
        new = synthetic.images(draw, batch, channels, math.prod(outer), width).reshape(new.shape)
        new = np.moveaxis(new, 1, -1) if is_channels_last else new
        new = old.mean(dtype=np.float64) + new * old.std(dtype=np.float64) / _PICTURE_SPREAD
        result[name] = np.ascontiguousarray(new.clip(old.min(), old.max()), old.dtype)
    return result


def _is_uniform(array: np.ndarray) -> bool:
    return array.size > 1 and array.dtype.kind in "biuf" and bool((array == array.flat[0]).all())


def _is_blank_mask(name: str, array: np.ndarray, first: bool) -> bool:
    if array.ndim < 2 or array.shape[-1] < 2 or not _is_uniform(array):
        return False
    if "mask" in name.lower() or array.dtype == bool:
        return array.flat[0] in (0, 1)
    return not first and array.flat[0] == 1 and array.ndim == 2


def with_variation(arrays: Arrays) -> Arrays:
    """Floats that are all alike get noise: on ones, `x * 2` and `x + 1` cannot be told apart."""
    rng, result = np.random.default_rng(0), dict(arrays)
    for index, (name, array) in enumerate(arrays.items()):
        if (
            array.dtype.kind == "f"
            and _is_uniform(array)
            and not _is_blank_mask(name, array, not index)
        ):
            noise = rng.uniform(0.25, 1, array.shape) * (array.flat[0] or 1)
            result[name] = noise.astype(array.dtype)
    return result


def padded(arrays: Arrays) -> Arrays | None:
    """The last item's end is masked, in each mask that masks nothing. None if there is none."""
    masks = {
        name: array.copy()
        for index, (name, array) in enumerate(arrays.items())
        if _is_blank_mask(name, array, not index)
    }
    for mask in masks.values():
        mask[-1, ..., -max(1, mask.shape[-1] // 3) :] = not mask.flat[0]
    return arrays | masks if masks else None
