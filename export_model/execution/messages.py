"""The messages between a job and its worker process: a line of JSON, then raw bytes.

They go over the worker's standard streams, which work alike on every system. A connection from
`multiprocessing` would need code of its own to hand a pipe to a subprocess on Windows.
"""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from export_model.shapes.arrays import Arrays

Header = dict[str, Any]
Message = tuple[Header, list[bytes]]


def send(pipe: IO[bytes], header: Header, parts: Sequence[bytes] = ()) -> None:
    pipe.write(json.dumps(header | {"lengths": [len(part) for part in parts]}).encode() + b"\n")
    pipe.writelines(parts)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Message:
    """Read one message. Raises EOFError if the other process has ended."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    header = json.loads(line)
    parts = [pipe.read(length) for length in header["lengths"]]
    if [len(part) for part in parts] != header["lengths"]:
        raise EOFError
    return header, parts


def pack(arrays: Arrays) -> Message:
    parts = []
    for array in arrays.values():
        file = io.BytesIO()
        np.save(file, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
        parts.append(file.getvalue())
    return {"names": list(arrays)}, parts


def unpack(header: Header, parts: Sequence[bytes]) -> Arrays:
    arrays = (np.load(io.BytesIO(part), allow_pickle=False) for part in parts)
    return dict(zip(header["names"], arrays, strict=True))
