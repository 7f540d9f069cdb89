"""Writing the file that -o names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from export_model.errors import InputError

_REMEDY = "Choose another file with -o."


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file to write, which atomically replaces `path` afterwards.

    A symbolic link is followed. A device or a pipe is refused, since the rename would delete it.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name}.{os.getpid()}.partial"
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"The output {path} is a folder, a device or a pipe.", _REMEDY)
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", _REMEDY) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
