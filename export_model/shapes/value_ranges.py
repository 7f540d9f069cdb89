"""Holding the values of inputs to the ranges within which an export is right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from export_model.errors import InputError
from export_model.report import ValueRange
from export_model.shapes.arrays import Arrays


def _items(array: np.ndarray) -> np.ndarray:
    """[items, values]. Items are along the first axis, but a vector of floats is one item."""
    return array.reshape(len(array) if array.ndim > (array.dtype.kind == "f") else 1, -1)


def loudnesses(array: np.ndarray) -> np.ndarray:
    """The RMS of each item, but for those that are all zeros or hold NaN."""
    if not array.size:
        return np.zeros(0)
    items = _items(array)
    rms = np.sqrt(np.einsum("ij,ij->i", items, items, dtype=np.float64) / items.shape[1])
    return rms[rms > 0]


def loudness(array: np.ndarray) -> float:
    """The RMS of the loudest item."""
    return float(loudnesses(array).max(initial=0))


def has_item_of_zeros(array: np.ndarray) -> bool:
    return not _items(array).any(axis=1).all()


def is_constant(array: np.ndarray) -> bool:
    """Whether it holds several values, which are all the same and not 0."""
    return bool(array.size > 1 and array.flat[0] and array.min() == array.max())


def are_within(arrays: Arrays, ranges: Mapping[str, ValueRange]) -> bool:
    return not any(any(_faults(arrays[name], accepted)) for name, accepted in ranges.items())


def check_types(given: Mapping[str, Any], ranges: Mapping[str, ValueRange], label: str) -> None:
    """For the inputs as the caller gave them, before any is converted."""
    for name, accepted in ranges.items():
        if not accepted.integers and "int" in str(dtype := getattr(given[name], "dtype", "")):
            raise InputError(
                f"{label} has '{name}' as {dtype}, which the model treats otherwise than the "
                "floats that it was exported with.",
                "Convert it to floats yourself, with the scale that the model expects.",
            )


def check_ranges(arrays: Arrays, ranges: Mapping[str, ValueRange], label: str) -> None:
    for name, accepted in ranges.items():
        for fault, remedy in _faults(arrays[name], accepted):
            raise InputError(
                f"{label} has '{name}' with {fault}, where this export would not match the model.",
                remedy,
            )


def _faults(array: np.ndarray, accepted: ValueRange) -> Iterator[tuple[str, str]]:
    """Each way in which the array is outside the range, with the remedy."""
    if not array.size:
        return
    again = "Give values as the model expects them, or export again with such a sample in --inputs."
    if not accepted.nan and np.isnan(array).any():
        yield "NaN", "Replace it with a number."
    if not accepted.infinity and np.isinf(array).any():
        yield "an infinity", "Replace it with a finite number."
    if not accepted.zeros and has_item_of_zeros(array):
        yield "an item that is all zeros", "Leave that item out."
    if accepted.minimum is not None and (least := np.fmin.reduce(array, None)) < accepted.minimum:
        yield f"a value of {least:.6g}, under {accepted.minimum:.6g}", again
    if accepted.maximum is not None and (most := np.fmax.reduce(array, None)) > accepted.maximum:
        yield f"a value of {most:.6g}, above {accepted.maximum:.6g}", again
    if not accepted.constant and is_constant(array):
        yield "one value throughout", again
    if accepted.max_offset is not None and (near := np.abs(array).min()) > accepted.max_offset:
        yield f"an offset of {near:.3g}, above {accepted.max_offset:.3g}", again
    if accepted.min_rms is None and accepted.max_rms is None:
        return
    rms = loudnesses(array)
    if accepted.max_rms is not None and (rms > accepted.max_rms).any():
        yield f"an item whose RMS is {rms.max():.3g}, above {accepted.max_rms:.3g}", again
    if accepted.min_rms is not None and (rms < accepted.min_rms).any():
        yield f"an item whose RMS is {rms.min():.3g}, under {accepted.min_rms:.3g}", again
