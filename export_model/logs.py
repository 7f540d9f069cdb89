"""Keeping other libraries' warnings out of the way, in the thread that does our work alone."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ONE_JOB = threading.RLock()
"""torch.export keeps its state in globals, and swaps the weights of the module that it traces."""
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=lambda: globals().update(_ONE_JOB=threading.RLock()))


class ExportWarning(UserWarning):
    """Something of ours that the user should know, and that is never silenced."""


def is_verbose() -> bool:
    return logging.getLogger("export_model").isEnabledFor(logging.DEBUG)


@contextlib.contextmanager
def wrapped_in_this_thread(
    owner: Any, name: str, wrapper: Callable[..., Any], or_if: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """This thread's calls of a function go to `wrapper(function, *args)`. Others' are unchanged."""
    usual, stored, threads = getattr(owner, name), vars(owner)[name], {threading.get_ident()}

    def call(*args: Any, **kwargs: Any) -> Any:
        if or_if() or threading.get_ident() in threads:
            return wrapper(usual, *args, **kwargs)
        return usual(*args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, stored)
        threads.clear()  # a module that was imported meanwhile may have kept `call`


@contextlib.contextmanager
def quiet_libraries(printing: bool = True) -> Iterator[None]:
    """Silence this thread's logs and warnings, unless our logger is at DEBUG.

    Without `printing`, what it writes to `sys.stderr` too. Threads take turns in here.
    """
    with _ONE_JOB, contextlib.ExitStack() as stack:
        if not is_verbose():
            stack.enter_context(wrapped_in_this_thread(logging.Logger, "isEnabledFor", _critical))
            stack.enter_context(_no_warnings())
            if not printing:
                stack.enter_context(_no_printing())
        yield


def _critical(usual: Callable[..., bool], logger: logging.Logger, level: int) -> bool:
    return level > logging.ERROR and usual(logger, level)


def _in_this_thread(category: type[Warning]) -> Any:
    """A category for a warnings filter, which matches nothing in other threads."""
    thread = threading.current_thread()

    class Matching(type):
        def __subclasscheck__(cls, other: type) -> bool:
            return threading.current_thread() is thread and issubclass(other, category)

    return Matching(category.__name__, (Warning,), {})


@contextlib.contextmanager
def _no_warnings() -> Iterator[None]:
    """Afterwards, the filters that this thread added are removed, and other threads' stay."""
    added: list[Any] = []

    def noting(usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before = list(warnings.filters)
        usual(*args, **kwargs)
        added.extend(each for each in warnings.filters if each not in before)

    with (
        wrapped_in_this_thread(warnings, "simplefilter", noting),
        wrapped_in_this_thread(warnings, "filterwarnings", noting),
    ):
        warnings.simplefilter("ignore", _in_this_thread(Warning))
        warnings.simplefilter("default", _in_this_thread(ExportWarning))
        try:
            yield
        finally:
            filters: Any = warnings.filters
            for each in [each for each in filters if any(each is own for own in added)]:
                filters.remove(each)


class _Muted:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        is_muted = threading.get_ident() == self.thread or self.stream is None
        return len(text) if is_muted else self.stream.write(text)

    def flush(self) -> None:
        if self.stream is not None:
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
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
    """Silence what native code writes to standard error, unless our logger is at DEBUG.

    All threads share that file, so it is left alone if the program has started others.
    """
    bars = ("rich.", "tqdm.")  # their threads only draw progress
    threads = [x for x in threading.enumerate() if not type(x).__module__.startswith(bars)]
    if is_verbose() or len(threads) > 1:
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
    """Collects what diffusers and peft log as a warning, even inside `quiet_libraries`."""
    said: list[str] = []

    def is_collected(logger: logging.Logger) -> bool:
        return logger.name.partition(".")[0] in ("diffusers", "peft")

    def is_enabled(usual: Callable[..., bool], logger: logging.Logger, level: int) -> bool:
        return level >= logging.WARNING if is_collected(logger) else usual(logger, level)

    def handle(usual: Callable[..., None], logger: logging.Logger, record: Any) -> None:
        if is_collected(logger):
            said.append(record.getMessage())
        else:
            usual(logger, record)

    with (
        _ONE_JOB,
        wrapped_in_this_thread(logging.Logger, "isEnabledFor", is_enabled),
        wrapped_in_this_thread(logging.Logger, "handle", handle),
    ):
        yield said
