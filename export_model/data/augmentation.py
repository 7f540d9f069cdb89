"""Making new samples from one that the user gave."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from export_model.data import sample_media, synthetic
from export_model.data.corpus import Split
from export_model.shapes.arrays import Arrays

_FEWEST_VALUES_OF_NOISE = 512
_IMAGE_STD = 0.5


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
    """Move each repeated float a little towards the mean. Masks and whole numbers stay.

    Repeats would be ties in a sort, whose order PyTorch leaves open.
    """
    rng, result = np.random.default_rng(0), dict(enlarged)
    for name, array in enlarged.items():
        old = original[name]
        has_grown = any(np.greater(array.shape, old.shape))
        is_varied = has_grown and old.dtype.kind == "f" and len(np.unique(old)) > 2
        if not is_varied or not np.isfinite(old).all() or (old == old.round()).all():
            continue
        fraction = rng.uniform(0, 0.25, array.shape).astype(array.dtype)
        fraction[tuple(map(slice, old.shape))] = 0
        result[name] = array + fraction * (old.mean() - array)
    return result


def rolled(arrays: Arrays, seed: int) -> Arrays:
    """Roll each array along all its axes. Masks and other arrays of two values stay as they are."""
    rng = np.random.default_rng(seed)
    return {
        name: np.roll(array, rng.integers(array.shape), tuple(range(array.ndim)))
        if len(np.unique(array)) > 2
        else array
        for name, array in arrays.items()
    }


def white_noise_inputs(arrays: Arrays) -> list[str]:
    """Name the inputs that are shaped like signals or images, but hold white noise."""
    return [name for name, array in arrays.items() if _is_white_noise(array)]


def _is_white_noise(array: np.ndarray) -> bool:
    if array.dtype.kind not in "fu" or array.ndim < 3 or array.size < _FEWEST_VALUES_OF_NOISE:
        return False
    if len(np.unique(array)) <= 2 or not np.isfinite(array).all():
        return False
    values = (array - array.mean(dtype=np.float64)) / array.std(dtype=np.float64)
    # Between unrelated values of variance 1, the mean squared step is 2.
    steps = (np.diff(values, axis=axis) for axis in range(1, array.ndim) if array.shape[axis] > 4)
    return all(np.mean(step**2) > 1.7 for step in steps)


def with_sample_images(arrays: Arrays, names: Collection[str], split: Split, seed: int) -> Arrays:
    """Replace the named inputs with built-in images, moved to their mean, deviation and range."""
    context = synthetic.SampleContext({}, np.random.default_rng(seed), 0, split, index=seed)
    result = dict(arrays)
    for name in names:
        old = arrays[name]
        is_channels_last = old.ndim == 4 and old.shape[-1] <= 4 < old.shape[1]
        new = np.moveaxis(old, -1, 1) if is_channels_last else old
        batch, channels, *outer, width = new.shape
        images = sample_media.images(context, batch, channels, math.prod(outer), width)
        new = images.reshape(new.shape)
        new = np.moveaxis(new, 1, -1) if is_channels_last else new
        new = old.mean(dtype=np.float64) + new * old.std(dtype=np.float64) / _IMAGE_STD
        result[name] = np.ascontiguousarray(new.clip(old.min(), old.max()), old.dtype)
    return result


def _is_constant(array: np.ndarray) -> bool:
    return array.size > 1 and array.dtype.kind in "biuf" and bool((array == array.flat[0]).all())


def _is_uniform_mask(name: str, arrays: Arrays) -> bool:
    """Tell whether an input looks like a mask, and has one value throughout."""
    array, is_first = arrays[name], name == next(iter(arrays))
    if array.ndim < 2 or array.shape[-1] < 2 or not _is_constant(array):
        return False
    if "mask" in name.lower() or array.dtype == bool:
        return array.flat[0] in (0, 1)
    return not is_first and array.flat[0] == 1 and array.ndim == 2


def with_variation(arrays: Arrays) -> Arrays:
    """Add noise to constant floats, since on ones `x * 2` and `x + 1` cannot be told apart."""
    rng, result = np.random.default_rng(0), dict(arrays)
    for name, array in arrays.items():
        if array.dtype.kind == "f" and _is_constant(array) and not _is_uniform_mask(name, arrays):
            noise = rng.uniform(0.25, 1, array.shape) * (array.flat[0] or 1)
            result[name] = noise.astype(array.dtype)
    return result


def padded(arrays: Arrays) -> Arrays | None:
    """Mask the end of the last item, in each uniform mask. Returns None if there is none."""
    masks = {name: arrays[name].copy() for name in arrays if _is_uniform_mask(name, arrays)}
    for mask in masks.values():
        mask[-1, ..., -max(1, mask.shape[-1] // 3) :] = not mask.flat[0]
    return arrays | masks if masks else None
