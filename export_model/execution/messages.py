"""The messages between a job and its worker process: a line of JSON, then the bytes of arrays.

They go over the worker's standard streams, which work alike on every system. A connection from
`multiprocessing` would need code of its own to hand a pipe to a subprocess on Windows.
Calibration moves gigabytes, so an array is written from its own memory and read into place.
"""

from __future__ import annotations

import contextlib
import json
import sys
from typing import IO, Any

import numpy as np

from export_model.shapes.arrays import Arrays

Header = dict[str, Any]
Message = tuple[Header, Arrays]

_PIPE_BYTES = 1 << 20
"""The most that Linux grants by default. Its usual 64 KiB costs a context switch for each."""


def enlarge(pipe: IO[bytes]) -> None:
    """Ask for a larger pipe buffer, where the system has such a setting."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):  # over the user's limit: the pipe works as it is
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def send(pipe: IO[bytes], header: Header, arrays: Arrays) -> None:
    arrays = {name: x.astype(str) if x.dtype.hasobject else x for name, x in arrays.items()}
    layout = [(name, x.dtype.str, x.shape) for name, x in arrays.items()]
    pipe.write(json.dumps([header, layout]).encode() + b"\n")
    for array in arrays.values():
        pipe.write(_bytes_of(array))
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message:
    """Read one message from a buffered pipe. Raises EOFError if the other process has ended."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    header, layout = json.loads(line)
    arrays = {name: np.empty(shape, dtype) for name, dtype, shape in layout}
    for array in arrays.values():
        if pipe.readinto(_bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
    return header, arrays


def _bytes_of(array: np.ndarray) -> memoryview:
    """Return the array's own memory, or that of a copy if it is not contiguous."""
    return np.ravel(array).view(np.uint8).data
