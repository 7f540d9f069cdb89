"""This process's heap: when its garbage is collected, and giving freed memory back."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_ALLOCATIONS_PER_COLLECTION = 100_000


def trim_heap() -> None:
    """Release what glibc would keep: freed blocks of under 32 MiB, as most tensors are."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


@contextlib.contextmanager
def collecting_garbage_rarely() -> Iterator[None]:
    """Raise the collector's threshold, since each collection visits a graph's million objects."""
    youngest, *older = gc.get_threshold()
    if youngest:  # 0 means that the program has turned collection off
        gc.set_threshold(max(youngest, _ALLOCATIONS_PER_COLLECTION), *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)


@contextlib.contextmanager
def existing_objects_frozen() -> Iterator[None]:
    """Keep the libraries' objects out of a bundle's full collections, which take a second each."""
    if gc.get_freeze_count():  # the program froze its own, and `unfreeze` would undo that
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
