"""Named arrays that go into a model: reading the user's, and checking them against the inputs."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from export_model.errors import InputError
from export_model.report import Port

Arrays = dict[str, np.ndarray]
AxisRules = dict[str, dict[str, int]]


@dataclass
class Sample:
    label: str
    inputs: Arrays


def read_npz(path: Path) -> Arrays:
    remedy = "Write it with numpy.savez(path, name=array, ...), one plain array for each input."
    if not path.is_file():
        raise InputError(f"There is no file {path}.", remedy)
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated, or is not an .npz file.", remedy)
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        fault = (
            "holds pickled objects, which are never loaded"
            if "pickle" in str(error)
            else "is damaged"
        )
        raise InputError(f"{path} {fault}.", remedy) from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} holds something other than arrays.", remedy)
    return arrays


def write_npz(path: Path, arrays: Arrays) -> None:
    """Like `numpy.savez`, which reserves some names and stamps the time."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype.hasobject else array  # ONNX's strings
                np.lib.format.write_array(member, plain, allow_pickle=False)


def gather(given: Any, ports: Sequence[Port], rules: AxisRules | None = None) -> list[Sample]:
    """The user's samples, each an .npz path, a mapping by name, or a tuple in input order."""
    if isinstance(given, Mapping | str | os.PathLike):
        given = [given]
    samples = []
    for number, item in enumerate(given or (), 1):
        label = f"sample {number}"
        if isinstance(item, str | os.PathLike):
            label, item = Path(item).name, read_npz(Path(item).expanduser())
        elif not isinstance(item, Mapping):
            values = item if isinstance(item, tuple | list) else (item,)
            if len(values) != len(ports):
                raise InputError(f"{label} has {len(values)} tensors.", _expected(ports))
            item = {port.name: value for port, value in zip(ports, values, strict=True)}
        samples.append(Sample(label, conform(item, ports, label, rules)))
    return samples


def conform(
    given: Mapping[str, Any],
    ports: Sequence[Port],
    label: str = "The call",
    rules: AxisRules | None = None,
) -> Arrays:
    """The arrays in the types of the inputs, after checking their names and shapes."""
    names = [port.name for port in ports]
    faults = [f"lacks '{name}'" for name in names if name not in given]
    faults += [f"has '{name}', which is not an input" for name in given if name not in names]
    if faults:
        raise InputError(f"{label} {' and '.join(faults)}.", _expected(ports))
    arrays: Arrays = {}
    sizes: dict[str, tuple[int, str]] = {}
    for port in ports:
        array = _converted(given[port.name], port, label)
        if port.shape in ([], [1]) and array.size == 1:
            array = array.reshape(port.shape)  # type: ignore[arg-type]
        where = f"{label} has '{port.name}' with shape {list(array.shape)}"
        if port.shape is not None and array.ndim != len(port.shape):
            raise InputError(f"{where}, but its rank must be {len(port.shape)}.", _expected(ports))
        for size, dim in zip(array.shape, port.shape or (), strict=False):
            if isinstance(dim, int) and size != dim:
                raise InputError(
                    f"{where}, but the model takes {describe(port)}.", _expected(ports)
                )
            if isinstance(dim, str) and dim.isidentifier():
                first, owner = sizes.setdefault(dim, (size, port.name))
                if size != first:
                    raise InputError(
                        f"{where}, but '{owner}' has {dim} {first}.", "Make them agree."
                    )
                check_size(dim, size, (rules or {}).get(dim, {}), where)
        arrays[port.name] = array
    return arrays


def check_size(axis: str, size: int, rule: Mapping[str, int], where: str) -> None:
    step, limit = rule.get("multiple", 1), rule.get("limit", size)
    if size > limit:
        raise InputError(
            f"{where}, but this model's {axis} is at most {limit}.", f"Use {axis}={limit} or less."
        )
    if size % step:
        nearest = max(1, round(size / step)) * step
        raise InputError(
            f"{where}, but this model's {axis} must be a multiple of {step}.",
            f"Try {axis}={nearest}.",
        )


def _converted(value: Any, port: Port, label: str) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    array, dtype = np.asarray(value), np.dtype(port.dtype)
    if array.dtype == dtype or dtype.hasobject:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(dtype)
        if dtype.kind == "f":
            faithful = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            faithful = np.array_equal(converted, array)
        if faithful:
            return converted
    raise InputError(
        f"{label} has '{port.name}' with {array.dtype} values that {dtype} cannot hold.",
        f"Give it as {dtype}.",
    )


def describe(port: Port) -> str:
    if port.shape is None:
        return f"{port.dtype} of any shape"
    return f"{port.dtype}[{', '.join('?' if dim is None else str(dim) for dim in port.shape)}]"


def _expected(ports: Sequence[Port]) -> str:
    return "The inputs are: " + "; ".join(f"{port.name} {describe(port)}" for port in ports) + "."
