"""What this machine offers an export: its memory, and the speed of its arithmetic."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MATRIX_SIZE = 1024
_TIMING_SECONDS = 0.1


class Memory(NamedTuple):
    """In bytes, without swap."""

    limit: int
    """The most that this process could get if nothing else ran."""
    available: int
    """What it can get now, with what it already holds."""
    is_cgroup_limit: bool
    """Whether the limit is a cgroup's, as in a container, and not the machine's."""


def memory() -> Memory:
    system, own = psutil.virtual_memory(), psutil.Process().memory_info()
    held = own.rss - getattr(own, "shared", 0)  # mapped files already count as available
    limit = min([system.total, *_cgroup_limits("memory.max", "memory.limit_in_bytes")])
    return Memory(limit, min(limit, system.available + held), limit < system.total)


def limit_with_swap() -> int:
    """Return the most bytes that this process could get, however slowly."""
    swap = min([psutil.swap_memory().total, *_cgroup_limits("memory.swap.max")])
    return min([memory().limit + swap, *_cgroup_limits("memory.memsw.limit_in_bytes")])


def _cgroup_limits(*file_names: str) -> Iterator[int]:
    """Read these limits of this process's cgroup and of its ancestors. psutil knows of none."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 names no controller. Version 1 has a folder for each.
        if controllers and "memory" not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        # A container may see only its own group, mounted at the root.
        for folder in (group, *group.parents):
            texts = (_read(_CGROUP_ROOT / controllers / folder / name) for name in file_names)
            yield from (int(text) for text in texts if text.isdigit())


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:  # each version of cgroups has its own files, and only Linux has any
        return ""


@functools.cache
def macs_per_second() -> float:
    """Time an fp32 MatMul on all cores. No choice may depend on the result."""
    matrix = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    other, product = matrix.copy(), np.empty_like(matrix)
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS or len(times) < 2:  # the first also starts the threads
        start = time.perf_counter()
        np.matmul(matrix, other, out=product)
        times.append(time.perf_counter() - start)
    return _MATRIX_SIZE**3 / min(times)
