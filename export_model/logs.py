"""Silencing other libraries' logs and warnings, only in the thread that runs our job."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from export_model.patching import wrapped_in_this_thread

_ONE_JOB = threading.RLock()
"""Jobs take turns: torch.export keeps global state, and swaps the traced module's weights."""
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=lambda: globals().update(_ONE_JOB=threading.RLock()))


class ExportWarning(UserWarning):
    """A warning of our own, which is never silenced."""


def is_verbose() -> bool:
    """Tell whether our logger is at DEBUG, in which case other libraries are not silenced."""
    return logging.getLogger("export_model").isEnabledFor(logging.DEBUG)


@contextlib.contextmanager
def quiet_libraries(printing: bool = True) -> Iterator[None]:
    """Silence other libraries' logs and warnings in this thread, unless `is_verbose()`.

    Without `printing`, drop what it writes to `sys.stderr` too. One thread enters at a time.
    """
    with _ONE_JOB, contextlib.ExitStack() as stack:
        if not is_verbose():
            stack.enter_context(wrapped_in_this_thread(logging.Logger, "isEnabledFor", _is_shown))
            stack.enter_context(_no_warnings())
            if not printing:
                stack.enter_context(_no_printing())
        yield


def _is_shown(unpatched: Callable[..., bool], logger: logging.Logger, level: int) -> bool:
    is_ours = logger.name.partition(".")[0] == "export_model"
    return (is_ours or level > logging.ERROR) and unpatched(logger, level)


def _in_this_thread(category: type[Warning]) -> Any:
    """Make a category for a warnings filter, which matches nothing in other threads."""
    thread = threading.current_thread()

    class Matching(type):
        def __subclasscheck__(cls, other: type) -> bool:
            return threading.current_thread() is thread and issubclass(other, category)

    return Matching(category.__name__, (Warning,), {})


@contextlib.contextmanager
def _no_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. Afterwards, remove only the filters that it added."""
    added: list[object] = []

    def recording(unpatched: Callable[..., None], *args: object, **kwargs: object) -> None:
        before = list(warnings.filters)
        unpatched(*args, **kwargs)
        added.extend(entry for entry in warnings.filters if entry not in before)

    with (
        wrapped_in_this_thread(warnings, "simplefilter", recording),
        wrapped_in_this_thread(warnings, "filterwarnings", recording),
    ):
        warnings.simplefilter("ignore", _in_this_thread(Warning))
        warnings.simplefilter("default", _in_this_thread(ExportWarning))
        try:
            yield
        finally:
            filters: Any = warnings.filters
            for entry in [entry for entry in filters if any(entry is ours for ours in added)]:
                filters.remove(entry)


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() == self.thread or self.stream is None:
            return len(text)
        return self.stream.write(text)

    def flush(self) -> None:
        if self.stream is not None:
            self.stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)


@contextlib.contextmanager
def _no_printing() -> Iterator[None]:
    muted: Any = _Muted(sys.stderr)
    sys.stderr = muted
    try:
        yield
    finally:
        muted.thread = None  # a log handler that was made meanwhile keeps this stream
        if sys.stderr is muted:
            sys.stderr = muted.stream


@contextlib.contextmanager
def quiet_drivers() -> Iterator[None]:
    """Silence what native code writes to standard error, unless `is_verbose()`.

    All threads share that file, so it is left alone if the program has started others.
    """
    progress_displays = ("export_model.cli.", "rich.", "tqdm.")  # their threads do not count
    thread_modules = [type(thread).__module__ for thread in threading.enumerate()]
    if is_verbose() or sum(not name.startswith(progress_displays) for name in thread_modules) > 1:
        yield
        return
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def library_warnings() -> Iterator[list[str]]:
    """Collect what diffusers and peft log as a warning, even inside `quiet_libraries`."""
    messages: list[str] = []

    def is_collected(logger: logging.Logger) -> bool:
        return logger.name.partition(".")[0] in ("diffusers", "peft")

    def is_enabled(unpatched: Callable[..., bool], logger: logging.Logger, level: int) -> bool:
        return level >= logging.WARNING if is_collected(logger) else unpatched(logger, level)

    def handle(
        unpatched: Callable[..., None], logger: logging.Logger, record: logging.LogRecord
    ) -> None:
        if is_collected(logger):
            messages.append(record.getMessage())
        else:
            unpatched(logger, record)

    with (
        _ONE_JOB,
        wrapped_in_this_thread(logging.Logger, "isEnabledFor", is_enabled),
        wrapped_in_this_thread(logging.Logger, "handle", handle),
    ):
        yield messages
