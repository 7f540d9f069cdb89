"""Writing an export beside its destination, and moving it into place atomically."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from export_model.errors import ExportError, InputError, require_utf8
from export_model.folder import layout
from export_model.folder.reports import read_report

logger = logging.getLogger(__name__)
FILE_MANAGER_FILES = {".DS_Store", "Thumbs.db"}


@dataclass
class Staging:
    """A hidden `work` folder, in which an export is built before it moves to `destination`."""

    destination: Path
    work: Path
    is_ours: Callable[[Path], bool]
    """Tells a folder that may be replaced from an absent or empty one. Raises for any other."""

    @property
    def folder(self) -> Path:
        """Where the export is written."""
        return self.work / "export"

    @property
    def scratch(self) -> Path:
        """Where temporary files are written."""
        return self.work / "scratch"

    def clear(self) -> None:
        """Empty both folders for another attempt."""
        for folder in (self.folder, self.scratch):
            shutil.rmtree(folder)
            folder.mkdir()

    def publish(self) -> Path:
        """Move the export to its destination, and remove an earlier failed one."""
        self._move_to(self.destination)
        try:
            if self.is_ours(self._failed):
                self._failed.replace(self.work / "failed")
        except InputError as error:
            logger.debug("Keeping %s: %s", self._failed, error.cause)
        return self.destination

    def keep_failed(self) -> Path:
        """Move a failed export beside the destination, which keeps the last good one."""
        path, number = self._failed, 1
        while True:
            try:
                return self._move_to(path)
            except InputError as error:
                logger.debug("Trying another name: %s", error.cause)
                number += 1
                path = path.with_name(f"{self._failed.name}-{number}")

    @property
    def _failed(self) -> Path:
        return self.destination.with_name(self.destination.name + ".failed")

    def _move_to(self, path: Path) -> Path:
        if not self.is_ours(path):
            with contextlib.suppress(FileNotFoundError):
                path.replace(self.work / "empty")
            self.folder.replace(path)
        elif not _exchange(self.folder, path):
            logger.debug("This system cannot swap folders atomically, so it takes two renames")
            path.replace(self.work / f"earlier-{path.name}")
            self.folder.replace(path)
        return path


def _holds_export(path: Path) -> bool:
    """Tell an export from an absent or empty folder. Raise if it holds files of the user's."""
    if not path.exists():
        return False
    if not path.is_dir():
        raise InputError(
            f"The output {path} is a file, and an export is a folder.", "Choose another with -o."
        )
    files = {name for name in layout.list_files(path) if Path(name).name not in FILE_MANAGER_FILES}
    ours = read_report(path).files if {layout.REPORT, layout.PAGE} <= files else []
    others = sorted(files.difference(ours))
    if others:
        listing = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
        raise InputError(
            f"The output folder {path} holds files that are not part of an export: {listing}.",
            "Nothing was changed. Move them, or choose another folder with -o.",
        )
    return bool(files)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the system can. Python has no call for it."""
    if sys.platform == "win32":
        return False
    libc, first, second = ctypes.CDLL(None), os.fsencode(a), os.fsencode(b)
    current_folder, swap = -100, 2  # AT_FDCWD, and RENAME_EXCHANGE or RENAME_SWAP
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(current_folder, first, current_folder, second, swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(first, second, swap) == 0


def _clear(work: Path, destination: Path) -> None:
    """Remove what a run left. If it stopped between two renames, put the earlier export back."""
    earlier = work / f"earlier-{destination.name}"
    if earlier.is_dir() and not destination.exists():
        logger.debug("Restoring %s, which an interrupted run had moved", destination)
        earlier.replace(destination)
    shutil.rmtree(work, ignore_errors=True)


@contextlib.contextmanager
def staging(output: Path, is_ours: Callable[[Path], bool] = _holds_export) -> Iterator[Staging]:
    """Lock `output`, and yield a staging folder for it, which is removed afterwards."""
    destination = output.expanduser().resolve()
    require_utf8(destination)
    if Path.cwd().is_relative_to(destination):
        raise InputError(
            f"The output folder {destination} is, or holds, the current one.",
            "Choose a new one with -o.",
        )
    if os.path.ismount(destination):
        raise InputError(
            f"The output folder {destination} is a mount point, which cannot be replaced.",
            f"Choose a folder inside it, such as {destination / 'model'}.",
        )
    stage = Staging(destination, destination.with_name(f".{destination.name}.partial"), is_ours)
    lock = filelock.FileLock(destination.with_name(f".{destination.name}.lock"), timeout=0)
    try:
        is_ours(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another export is writing to {destination}.", "Wait for it, or choose another -o."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write to {destination}: {error.strerror}.", "Choose another -o."
        ) from error
    try:
        _clear(stage.work, destination)
        stage.folder.mkdir(parents=True)
        stage.scratch.mkdir()
        yield stage
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ExportError(
            f"The disk is full ({error.strerror}), so {destination} could not be written.",
            "Any earlier export is untouched. Free some space, or choose another disk with -o.",
        ) from error
    finally:
        _clear(stage.work, destination)
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
