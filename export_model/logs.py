"""Keeping other libraries' warnings out of the way, but for those that matter."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path


def is_verbose() -> bool:
    return logging.getLogger("export_model").isEnabledFor(logging.DEBUG)


@contextlib.contextmanager
def quiet_libraries(printing: bool = True) -> Iterator[None]:
    """Silence logs and warnings, unless our logger is at DEBUG. Without `printing`, stderr too."""
    if is_verbose():
        yield
        return
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    hidden = contextlib.nullcontext() if printing else contextlib.redirect_stderr(io.StringIO())
    try:
        with warnings.catch_warnings(), hidden:
            warnings.simplefilter("ignore")
            warnings.simplefilter("default", ExportWarning)
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def quiet_drivers() -> Iterator[None]:
    """Silence what native code writes to standard error, unless our logger is at DEBUG."""
    saved = os.dup(2)
    try:
        if not is_verbose():
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


class ExportWarning(UserWarning):
    """Something of ours that the user should know, and that is never silenced."""


@contextlib.contextmanager
def library_warnings() -> Iterator[list[str]]:
    """Collects what diffusers and peft log as a warning, even inside `quiet_libraries`."""
    said: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            said.append(record.getMessage())

    loggers = [logging.getLogger(name) for name in ("diffusers", "peft")]
    before = logging.root.manager.disable, [(x.handlers, x.level, x.propagate) for x in loggers]
    others = logging.getLogger("transformers")
    level = others.level
    if before[0] >= logging.WARNING:
        others.setLevel(logging.CRITICAL)
    for logger in loggers:
        logger.handlers, logger.propagate = [Collector(logging.WARNING)], False
        logger.setLevel(logging.WARNING)
    logging.disable(logging.INFO)
    try:
        yield said
    finally:
        logging.disable(before[0])
        others.setLevel(level)
        for logger, (handlers, own_level, propagate) in zip(loggers, before[1], strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(own_level)
