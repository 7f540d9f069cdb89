"""Reporting the stages of a long job to whoever listens, such as the terminal."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Protocol, TypeVar

_T = TypeVar("_T")
logger = logging.getLogger(__name__)


class Listener(Protocol):
    """Shows progress. A stage lasts until the next one starts."""

    def start(self, name: str, total: int | None) -> None:
        """Begin a stage. `total` is its number of steps, if that is known."""

    def advance(self) -> None:
        """Count one finished step of the current stage."""

    def announce(self, line: str) -> None:
        """End the current stage, and show a line about the work ahead."""


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_prefix: ContextVar[str] = ContextVar("prefix", default="")


@contextlib.contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Send this thread's progress to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def component(name: str) -> Iterator[None]:
    """Put the name of a pipeline's component before the name of each stage."""
    token = _prefix.set(f"{name}: ")
    try:
        yield
    finally:
        _prefix.reset(token)


def stage(name: str, total: int | None = None) -> None:
    """Begin a stage. With a `total`, call `advance` after each of that many steps."""
    if (listener := _listener.get()) is None:
        logger.info("%s%s", _prefix.get(), name)
    else:
        listener.start(_prefix.get() + name, total)


def advance() -> None:
    """Count one finished step of the current stage."""
    if (listener := _listener.get()) is not None:
        listener.advance()


def announce(line: str) -> None:
    """Say something about the work ahead, such as how long it will take."""
    if (listener := _listener.get()) is None:
        logger.info("%s%s", _prefix.get(), line)
    else:
        listener.announce(_prefix.get() + line)


def track(items: Collection[_T], name: str) -> Iterator[_T]:
    """Iterate over `items` as a stage with one step for each."""
    stage(name, len(items))
    for item in items:
        yield item
        advance()
