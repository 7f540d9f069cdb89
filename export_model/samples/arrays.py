"""Named arrays, and their .npz files."""

from __future__ import annotations

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export_model.errors import InputError

Arrays = dict[str, np.ndarray]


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
