"""Keeping large arrays in mapped files, which the system can drop from memory and read again."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from pathlib import Path
from typing import IO

import numpy as np

from export_model.shapes.arrays import Arrays

_LEAST_BYTES = 1 << 20
"""Arrays that together are smaller than this stay where they are."""
_FILE_BYTES = 1 << 28
"""Many arrays share a file, since each mapping counts against the limit on open files."""
_ALIGNMENT = 64


class ArrayStore:
    """Moves arrays to temporary files in `folder`. A file is deleted once nothing maps it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._current: tuple[IO[bytes], mmap.mmap] | None = None

    def move(self, arrays: Arrays) -> None:
        """Replace the arrays by mapped copies. It edits the dict, so that all its holders gain."""
        movable = {
            name: array
            for name, array in arrays.items()
            if array.nbytes and not array.dtype.hasobject and not isinstance(array.base, mmap.mmap)
        }
        if sum(array.nbytes for array in movable.values()) >= _LEAST_BYTES:
            arrays |= {name: self._mapped(array) for name, array in movable.items()}

    def _mapped(self, array: np.ndarray) -> np.ndarray:
        file, mapping = self._with_room(array.nbytes)
        offset = file.tell()
        # On a full disk this raises OSError, where a write to the mapping would end the process.
        file.write(np.ravel(array).view(np.uint8).data)
        file.flush()
        file.seek(-array.nbytes % _ALIGNMENT, 1)
        return np.ndarray(array.shape, array.dtype, mapping, offset)

    def _with_room(self, count: int) -> tuple[IO[bytes], mmap.mmap]:
        if self._current is None or self._current[0].tell() + count > len(self._current[1]):
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            file.truncate(max(count, _FILE_BYTES))
            mapping = mmap.mmap(file.fileno(), 0)
            weakref.finalize(mapping, file.close)
            self._current = file, mapping
        return self._current
