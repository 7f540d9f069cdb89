"""Sequences, maps and optionals as plain arrays, which can be saved, sent and compared.

An input is packed into one opaque scalar, so that nothing resizes it or varies its values.
An output `y` is flattened: `y` has all its values, and arrays such as `y (keys)` have the rest.
"""

from __future__ import annotations

import io
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from export_model.shapes.arrays import Arrays, read_array

SEQUENCE, MAP, OPTIONAL = "seq(", "map(", "optional("
"""How the name of each type starts, here and in onnxruntime."""
_ITEM = " (item "
ITEMS_APART = 16
"""So many of a sequence's tensors are also compared alone, since one could hide another's error."""


def is_container(type_name: str) -> bool:
    return type_name.startswith((SEQUENCE, MAP, OPTIONAL))


def is_packed(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type is np.void and not value.shape


def pack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Pack a sequence's tensors, or a map's keys and values. An empty optional has no arrays."""
    file = io.BytesIO()
    for array in (np.array(len(arrays)), *arrays):
        np.save(file, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
    return np.frombuffer(file.getvalue(), f"V{file.tell()}").reshape(())


def unpack(packed: np.ndarray, type_name: str) -> Any:
    """Return a packed input as onnxruntime takes it."""
    file = io.BytesIO(packed.tobytes())
    arrays = [read_array(file, "an input") for _ in range(int(read_array(file, "an input")))]
    if type_name.startswith(OPTIONAL) and not arrays:
        return None
    if MAP in type_name:
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        maps = [dict(zip(keys.tolist(), values.tolist(), strict=True)) for keys, values in pairs]
        return maps if SEQUENCE in type_name else maps[0]
    return arrays if SEQUENCE in type_name else arrays[0]


def flatten(
    outputs: Mapping[str, Any], types: Mapping[str, str], items_apart: int = ITEMS_APART
) -> Arrays:
    """Return a session's outputs as arrays. Their names follow from the outputs' types alone."""
    arrays: Arrays = {}
    for name, value in outputs.items():
        type_name = types[name]
        if not is_container(type_name):
            arrays[name] = value
            continue
        items = [] if value is None else value if SEQUENCE in type_name else [value]
        if MAP in type_name:
            arrays[name] = _rows([list(item.values()) for item in items])
            arrays[f"{name} (keys)"] = _rows([list(item) for item in items])
            continue
        arrays[name] = np.concatenate([item.ravel() for item in items] or [[]])
        shapes = [size for item in items for size in (item.ndim, *item.shape)]
        arrays[f"{name} (shapes)"] = np.array(shapes, np.int64)
        for index in range(items_apart if SEQUENCE in type_name else 0):
            arrays[f"{name}{_ITEM}{index})"] = items[index] if index < len(items) else np.zeros(0)
    return arrays


def _rows(rows: Sequence[Sequence[object]]) -> np.ndarray:
    """Stack the keys or the values of maps. A classifier's maps all have the same keys."""
    is_even = len(set(map(len, rows))) == 1
    return np.array(rows if is_even else [item for row in rows for item in row])


def is_absent_item(array_name: str, arrays: Arrays) -> bool:
    return _ITEM in array_name and not arrays[array_name].size


def output_of(array_name: str, outputs: Container[str]) -> str:
    """Return the name of the output that one of the flattened arrays belongs to."""
    return array_name if array_name in outputs else array_name.rpartition(" (")[0]
