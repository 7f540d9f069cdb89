"""Checking the values of inputs against the ranges in which an export matches its model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from export_model.errors import InputError
from export_model.report import ValueRange
from export_model.shapes.arrays import Arrays


def _items(array: np.ndarray) -> np.ndarray:
    """Reshape to [items, values]. Items are on axis 0, but a vector of floats is one item."""
    return array.reshape(len(array) if array.ndim > (array.dtype.kind == "f") else 1, -1)


def item_rms(array: np.ndarray) -> np.ndarray:
    """Return the RMS of each item, except those that are all zeros or hold NaN."""
    if not array.size:
        return np.zeros(0)
    items = _items(array)
    rms = np.sqrt(np.einsum("ij,ij->i", items, items, dtype=np.float64) / items.shape[1])
    return rms[rms > 0]


def max_item_rms(array: np.ndarray) -> float:
    """Return the largest RMS of any item."""
    return float(item_rms(array).max(initial=0))


def has_item_of_zeros(array: np.ndarray) -> bool:
    return not _items(array).any(axis=1).all()


def is_constant(array: np.ndarray) -> bool:
    """Tell whether the array holds several values, which are all equal and not 0."""
    return bool(array.size > 1 and array.flat[0] and array.min() == array.max())


def within_ranges(arrays: Arrays, ranges: Mapping[str, ValueRange]) -> bool:
    return not any(any(_faults(arrays[name], accepted)) for name, accepted in ranges.items())


def check_types(inputs: Mapping[str, object], ranges: Mapping[str, ValueRange], label: str) -> None:
    """Refuse integers that the model treats unlike floats. Call it before converting inputs."""
    for name, accepted in ranges.items():
        dtype = getattr(inputs[name], "dtype", "")
        if not accepted.integers and "int" in str(dtype):
            raise InputError(
                f"{label} has '{name}' as {dtype}, which the model treats otherwise than the "
                "floats that it was exported with.",
                "Convert it to floats yourself, with the scale that the model expects.",
            )


def check_ranges(arrays: Arrays, ranges: Mapping[str, ValueRange], label: str) -> None:
    """Refuse values outside their input's range. `label` names the inputs in the error."""
    for name, accepted in ranges.items():
        fault, remedy = next(_faults(arrays[name], accepted), (None, ""))
        if fault is not None:
            raise InputError(
                f"{label} has '{name}' with {fault}, where this export would not match the model.",
                remedy,
            )


def _faults(array: np.ndarray, accepted: ValueRange) -> Iterator[tuple[str, str]]:
    """Yield each way in which the array is outside the range, with its remedy."""
    if not array.size:
        return
    remedy = (
        "Give values as the model expects them, or export again with such a sample in --inputs."
    )
    if not accepted.nan and np.isnan(array).any():
        yield "NaN", "Replace it with a number."
    if not accepted.infinity and np.isinf(array).any():
        yield "an infinity", "Replace it with a finite number."
    if not accepted.zeros and has_item_of_zeros(array):
        yield "an item that is all zeros", "Leave that item out."
    if accepted.minimum is not None and (least := np.fmin.reduce(array, None)) < accepted.minimum:
        yield f"a value of {least:.6g}, under {accepted.minimum:.6g}", remedy
    if accepted.maximum is not None and (most := np.fmax.reduce(array, None)) > accepted.maximum:
        yield f"a value of {most:.6g}, above {accepted.maximum:.6g}", remedy
    if not accepted.constant and is_constant(array):
        yield "one value throughout", remedy
    if accepted.max_offset is not None and (near := np.abs(array).min()) > accepted.max_offset:
        yield f"an offset of {near:.3g}, above {accepted.max_offset:.3g}", remedy
    if accepted.min_rms is None and accepted.max_rms is None:
        return
    rms = item_rms(array)
    if accepted.max_rms is not None and (rms > accepted.max_rms).any():
        yield f"an item whose RMS is {rms.max():.3g}, above {accepted.max_rms:.3g}", remedy
    if accepted.min_rms is not None and (rms < accepted.min_rms).any():
        yield f"an item whose RMS is {rms.min():.3g}, under {accepted.min_rms:.3g}", remedy
