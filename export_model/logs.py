"""Keeping other libraries' warnings out of the way."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator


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


class ExportWarning(UserWarning):
    """Something of ours that the user should know, and that is never silenced."""
