"""Whether a checkpoint's own code may run. Only --trust-remote-code says so, and never a file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_trusted = ContextVar("trust_remote_code", default=False)


def is_trusted() -> bool:
    """Return the `trust_remote_code` to give to transformers."""
    return _is_trusted.get()


@contextlib.contextmanager
def trusting(trust_remote_code: bool) -> Iterator[None]:
    """Apply the user's choice to what this thread loads within the block."""
    token = _is_trusted.set(trust_remote_code is True)
    try:
        yield
    finally:
        _is_trusted.reset(token)
