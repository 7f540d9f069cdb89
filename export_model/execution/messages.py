"""What passes between a job and the process that runs its sessions: JSON, and raw bytes."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from export_model.shapes.arrays import Arrays


def send(pipe: IO[bytes], message: dict[str, Any], parts: Sequence[bytes] = ()) -> None:
    pipe.write(json.dumps(message | {"lengths": [len(part) for part in parts]}).encode() + b"\n")
    pipe.writelines(parts)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], list[bytes]]:
    """Raises EOFError if the other side has gone."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message = json.loads(line)
    parts = [pipe.read(length) for length in message["lengths"]]
    if [len(part) for part in parts] != message["lengths"]:
        raise EOFError
    return message, parts


def pack(arrays: Arrays) -> list[bytes]:
    parts = []
    for array in arrays.values():
        file = io.BytesIO()
        np.save(file, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
        parts.append(file.getvalue())
    return parts


def unpack(names: Sequence[str], parts: Sequence[bytes]) -> Arrays:
    arrays = (np.load(io.BytesIO(part), allow_pickle=False) for part in parts)
    return dict(zip(names, arrays, strict=True))
