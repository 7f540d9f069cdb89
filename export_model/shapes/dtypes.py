"""Converting a value to an input's type, where that keeps its meaning."""

from __future__ import annotations

import itertools
import re
from typing import Any

import numpy as np

from export_model.errors import InputError, first_line
from export_model.report import Port
from export_model.shapes import containers

_PYTHON_TYPES = (np.dtype(int), np.dtype(float))
_EXACT_IN_FLOAT32 = 2**24
_MAX_ROUNDING = 1e-3
"""The rounding error allowed in large values, such as timestamps, relative to their range."""


def convert_input(value: object, port: Port, label: str) -> np.ndarray:
    """Return `value` as an array of the port's type. `label` names its source in errors."""
    if containers.is_container(port.dtype):
        return _packed(value, port, label)
    array, dtype = _as_array(value, port, label), np.dtype(port.dtype)
    if array.dtype == dtype or dtype.hasobject:
        return array
    if array.dtype.kind in "biuf" and _changes_meaning(value, array, port):
        raise InputError(
            f"{label} has '{port.name}' as {array.dtype}, but the model takes {dtype}. The same "
            "numbers may mean something else in that type, as pixels and masks do.",
            f"Convert it to {dtype} yourself, with the scale or meaning that the model expects.",
        )
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            result = array.astype(dtype)
            if _keeps_values(array, result):
                return result
    raise InputError(
        f"{label} has '{port.name}' with {array.dtype} values that {dtype} cannot hold.",
        f"Give it as {dtype}.",
    )


def _packed(value: Any, port: Port, label: str) -> np.ndarray:
    """Convert each tensor of a sequence, a map or an optional, and pack them."""
    if containers.is_packed(value):
        return np.asarray(value)
    if value is None and port.dtype.startswith(containers.OPTIONAL):
        return containers.pack([])
    parts = [Port(port.name, dtype, None) for dtype in re.findall(r"(\w+)[,)]", port.dtype)]
    try:
        items = list(value) if containers.SEQUENCE in port.dtype else [value]
        if containers.MAP in port.dtype:
            items = [list(part) for item in items for part in (item.keys(), item.values())]
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"{label} has '{port.name}' as {type(value).__name__}, but it is {port.signature}.",
            "From Python, give a list for a sequence, and a dict for a map.",
        ) from error
    pairs = zip(items, itertools.cycle(parts))
    return containers.pack([convert_input(item, part, label) for item, part in pairs])


def _as_array(value: Any, port: Port, label: str) -> np.ndarray:
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        is_ragged = "inhomogeneous" in str(error)
        cause = "its rows differ in length." if is_ragged else first_line(error)
        raise InputError(
            f"{label} has '{port.name}', which is not an array: {cause}",
            f"Give it as {port.signature}.",
        ) from error


def _changes_meaning(value: object, array: np.ndarray, port: Port) -> bool:
    """Tell whether the numbers may mean something else in the port's type.

    Pixels and audio in 8 or 16 bits have another scale than floats. A float mask is additive.
    """
    kinds = array.dtype.kind + np.dtype(port.dtype).kind
    if kinds.count("f") != 1:
        return False
    if "b" in kinds:
        return True
    if kinds == "if" and array.itemsize > 2:
        return False
    is_python = not hasattr(value, "dtype") and array.dtype in _PYTHON_TYPES
    # One scheduler counts its timesteps in integers, and another in floats.
    is_count = array.ndim == 0 or array.shape == (1,) or port.name.startswith("timestep")
    return bool(array.size) and not is_python and not is_count


def _keeps_values(array: np.ndarray, result: np.ndarray) -> bool:
    """Tell whether a cast kept the values. Floats may be rounded, and others must stay exact."""
    if array.dtype.kind != "f" or result.dtype.kind != "f":
        return np.array_equal(result, array) and np.array_equal(result.astype(array.dtype), array)
    finite = np.isfinite(array)
    if not np.array_equal(np.isfinite(result), finite):
        return False
    values = array[finite]
    if not values.size or float(np.abs(values).max()) <= _EXACT_IN_FLOAT32:
        return True
    spread = np.ptp(values)
    return bool(spread == 0 or np.abs(result[finite] - values).max() <= _MAX_ROUNDING * spread)
