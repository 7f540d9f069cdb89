"""Our caches: folders of entries that are named by a hash of all that determines them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import logging
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path

import numpy as np
import platformdirs

import export_model
from export_model.errors import InputError
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays

logger = logging.getLogger(__name__)

_WORK = "work"
_SIZE_VARIABLE, _DEFAULT_GB = "EXPORT_MODEL_CACHE_GB", 20
# Read at import, so that it describes the code that is running even if the files change later.
_OUR_CODE = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(export_model.__file__).parent.rglob("*.py")))
).digest()


def cache_folder(name: str) -> Path:
    return platformdirs.user_cache_path("export-model", appauthor=False) / name


def content_key(*parts: object) -> str:
    """Hash our own code and some data: arrays, plain values, and containers and dataclasses."""
    digest = hashlib.sha256(_OUR_CODE)
    for data in _content(parts):
        digest.update(data)
    return digest.hexdigest()


def _content(item: object) -> Iterator[bytes | memoryview]:
    yield f"<{type(item).__name__}>".encode() if dataclasses.is_dataclass(item) else b"<>"
    if isinstance(item, np.ndarray):
        yield from _content((item.dtype.str, item.shape))
        yield from (
            _content(item.tolist()) if item.dtype.hasobject else [item.ravel().view("B").data]
        )
    elif dataclasses.is_dataclass(item):
        yield from _content([getattr(item, field.name) for field in dataclasses.fields(item)])
    elif isinstance(item, Mapping):
        yield from _content(list(item.items()))
    elif isinstance(item, Set):
        yield from _content(sorted(item))
    elif isinstance(item, list | tuple):
        yield f"{len(item)}:".encode()
        for member in item:
            yield from _content(member)
    else:
        yield repr(item).encode()


def size_limit() -> int:
    """Return the most bytes that the cache may take."""
    text = os.environ.get(_SIZE_VARIABLE, "").strip() or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise InputError(f"{_SIZE_VARIABLE} is '{text}'.", "Give a number of gigabytes, such as 5.")


def shares_disk_with_cache(folder: Path) -> bool:
    """Compare the disks' sizes, since a container's mounts give one disk several device numbers."""
    cache = cache_folder(_WORK).absolute()
    existing = next(filter(os.path.exists, (cache, *cache.parents)), folder)
    return shutil.disk_usage(existing).total == shutil.disk_usage(folder).total


class Cache:
    """Arrays by key. When it is full, the entries that were used longest ago are removed.

    It takes at most half of the disk's free space, not counting the `reserved` bytes that the
    export itself needs. An entry that cannot be read is computed again, and one that cannot be
    written adds a note.
    """

    def __init__(self, is_enabled: bool = True, reserved: int = 0) -> None:
        self.folder = cache_folder(_WORK)
        self._limit, self._reserved = size_limit() if is_enabled else 0, reserved
        self._scope = ""
        self._room = 0
        """How many bytes may be written before the folder has to be looked at again."""

    def scoped(self, *parts: object) -> Cache:
        """Return the same cache, for entries that all depend on these parts too."""
        scoped = copy.copy(self)
        scoped._scope = self.key(*parts)
        return scoped

    def key(self, *parts: object) -> str:
        return content_key(self._scope, parts)

    def get(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return an entry, which is computed and written if it is not there."""
        entry = self.read(key)
        if entry is None:
            self.write(key, entry := compute())
        return entry

    def read(self, key: str) -> Arrays | None:
        if not self._limit:
            return None
        path = self.folder / key
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as entry:
                names = entry["names"].tolist()  # reading checks each array's CRC
                arrays = {name: entry[f"arr_{index}"] for index, name in enumerate(names)}
        except FileNotFoundError:
            return None
        except (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile) as error:
            logger.debug("The cache entry %s is damaged, and is ignored: %s", key, error)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return arrays

    def write(self, key: str, arrays: Arrays) -> None:
        if not self._limit:
            return
        size = sum(array.nbytes + 512 for array in arrays.values()) + 4096
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds the user's weights
            if size > self._room and not self._make_room(size):
                add_note(
                    "The cache is too small to keep all of this export's work for another. Free "
                    f"some disk space, or raise {_SIZE_VARIABLE}."
                )
                return
            self._room -= size
            _save_atomically(self.folder / key, arrays)
        except OSError as error:
            logger.debug("The entry %s could not be cached: %s", key, error)
            add_note(f"This export's work could not be cached: {error.strerror}.")

    def remove(self, key: str) -> None:
        if self._limit:
            with contextlib.suppress(OSError):
                (self.folder / key).unlink()

    def _make_room(self, size: int) -> bool:
        """Remove old entries until one of this size fits. Returns False if it never can."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another export may be pruning too
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        used, free = sum(entry[1] for entry in entries), shutil.disk_usage(self.folder).free
        limit = min(self._limit, (used + free - self._reserved) // 2)
        fits = size <= limit
        needed = size if fits else 0
        for _, entry_size, path in sorted(entries):
            if used + needed <= limit:
                break
            path.unlink(missing_ok=True)
            used -= entry_size
        self._room = min(limit - used, max(size, limit // 16))  # others may be writing too
        return fits


def _save_atomically(path: Path, arrays: Arrays) -> None:
    """Write an entry, or else leave nothing: a part of one could fill the export's disk."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            names = np.array(list(arrays), str)
            np.savez(file, *arrays.values(), names=names, allow_pickle=False)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
