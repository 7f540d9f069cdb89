"""New samples from one that the user gave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from export_model.samples.arrays import Arrays


def resized(arrays: Arrays, shapes: Mapping[str, Sequence[int]]) -> Arrays:
    """Crop or repeat along each axis."""
    result = {}
    for name, array in arrays.items():
        for axis, size in enumerate(shapes[name]):
            if size != array.shape[axis]:
                array = np.take(array, np.arange(size), axis, mode="wrap")
        result[name] = array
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


def _is_uniform(array: np.ndarray) -> bool:
    return array.size > 1 and array.dtype.kind in "biuf" and bool((array == array.flat[0]).all())


def _is_blank_mask(name: str, array: np.ndarray, first: bool) -> bool:
    if array.ndim < 2 or array.shape[-1] < 2 or not _is_uniform(array):
        return False
    if "mask" in name.lower() or array.dtype == bool:
        return array.flat[0] in (0, 1)
    return not first and array.flat[0] == 1 and array.ndim == 2


def roughened(arrays: Arrays) -> Arrays:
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
