"""Collecting the notes that a report shows to the user, from wherever in a job they arise."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

logger = logging.getLogger(__name__)
_collected: ContextVar[tuple[list[str], ...]] = ContextVar("notes", default=())
"""One list for each open block, with the innermost last."""


def add_note(*texts: str) -> None:
    """Add notes to the innermost `collecting_notes` block. A repeated note is kept once."""
    blocks = _collected.get()
    for text in texts:
        if blocks and text not in blocks[-1]:
            logger.debug("Note: %s", text)
            blocks[-1].append(text)


def add_component_notes(component: str, texts: Iterable[str]) -> None:
    """Repeat a component's notes under its name, unless the whole job has them already."""
    known = {text for block in _collected.get() for text in block}
    add_note(*(f"{component}: {text}" for text in texts if text not in known))


@contextlib.contextmanager
def collecting_notes() -> Iterator[list[str]]:
    """Collect this thread's notes in a list. They do not reach an enclosing block."""
    collected: list[str] = []
    token = _collected.set((*_collected.get(), collected))
    try:
        yield collected
    finally:
        _collected.reset(token)
