"""Named arrays, and their .npz files."""

from __future__ import annotations

import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from export_model.errors import InputError
from export_model.shapes.limits import check_element_count

Arrays = dict[str, np.ndarray]

NOISE_SEED = "export_model.noise_seed"
"""An optional input of a random model under validation, which chooses its fixed noise."""


@dataclass
class Sample:
    """The inputs of one call, with a label for messages and for the report."""

    label: str
    inputs: Arrays
    held_out: bool = True
    """Whether it is in the test split, which calibration never sees."""
    always_saved: bool = True
    """Whether an export saves it even if it is large."""
    subset: str = ""
    """The subset of the built-in texts that it stands for, such as "French"."""
    ends_in_replies: bool = False
    """Whether each row is a chat that ends with the start of a reply, which alone is judged."""


def read_array(file: IO[bytes], place: str) -> np.ndarray:
    """Read one array. Its header is checked first, since numpy allocates whatever that claims."""
    formats, start = np.lib.format, file.tell()
    is_version_1 = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    check_element_count([(*shape, math.ceil(dtype.itemsize / 8))], f"An array in {place}")
    file.seek(start)
    return formats.read_array(file, allow_pickle=False)


def read_npz(path: Path, only_input: str | None = None) -> Arrays:
    """Read named arrays. If a model's `only_input` is named, a .npy file is accepted too."""
    remedy = "Write it with numpy.savez(path, name=array, ...), one plain array for each input."
    if not path.is_file():
        raise InputError(f"There is no file {path}.", remedy)
    try:
        with path.open("rb") as file:
            is_npy = file.read(6) == np.lib.format.MAGIC_PREFIX
            file.seek(0)
            if is_npy and only_input is not None:
                return {only_input: read_array(file, path.name)}
        if is_npy:
            raise InputError(f"{path} holds one array, but the model has several inputs.", remedy)
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is truncated, or is not an .npz file.", remedy)
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if not name.endswith(".npy"):
                    raise InputError(f"{path} holds something other than arrays.", remedy)
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = read_array(member, path.name)
        return arrays
    except InputError:
        raise
    except RuntimeError as error:  # zipfile's, for a password or a compression that it lacks
        raise InputError(f"{path} is encrypted, or unusually compressed.", remedy) from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "pickle" in str(error)
        fault = "holds pickled objects, which are never loaded" if is_pickle else "is damaged"
        raise InputError(f"{path} {fault}.", remedy) from error


def write_npz(path: Path, arrays: Arrays) -> None:
    """Write arrays as `numpy.savez` does, but under any names and without timestamps."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype.hasobject else array  # ONNX's strings
                np.lib.format.write_array(member, plain, allow_pickle=False)
