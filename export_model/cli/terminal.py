"""Progress while a command works, and what it does when it cannot go on."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import json
import logging
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from export_model import progress
from export_model.cli import summary
from export_model.errors import ExportError, InputError, ValidationError
from export_model.logs import ExportWarning, quiet_libraries
from export_model.report import Report

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters as text, since a name from a file must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _discard_output() -> None:
    """The reader has gone, as `head` does. The job's exit status still stands."""
    assert sys.__stdout__ is not None
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())


class _Console(Console):
    def render_str(self, text: str, **style: Any) -> Text:
        return super().render_str(printable(text), **style)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        if self.file is sys.__stdout__:
            _discard_output()


class Terminal:
    """Results go to standard output. Progress, notes and errors go to standard error."""

    def __init__(self, as_json: bool) -> None:
        # Names and paths are the user's text, so rich must not read them as markup.
        plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
        self.out = _Console(file=sys.stdout, width=None if sys.stdout.isatty() else 200, **plain)
        self.err = _Console(file=sys.stderr, soft_wrap=True, **plain)
        self.as_json = as_json
        self._live: Progress | None = None
        self._stage: tuple[str, float] | None = None

    def advance(self) -> None:
        if self._live is not None:
            self._live.advance(self._live.task_ids[0])

    def start(self, name: str, total: int | None) -> None:
        self.finish_stage()
        self._stage = name, time.monotonic()
        if self.err.is_terminal:
            columns = [
                SpinnerColumn(),
                TextColumn("{task.description}", markup=False),
                TimeElapsedColumn(),
            ]
            self._live = Progress(
                *columns,
                console=self.err,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.add_task(printable(name), total=total)
            self._live.start()

    def finish_stage(self) -> None:
        if self._live is not None:
            self._live.stop()
        if self._stage is not None:
            name, start = self._stage
            self.err.print(f"{name} ({time.monotonic() - start:.1f} s)", style="dim")
        self._live = self._stage = None

    def stream(self, text: str) -> None:
        """A piece of a model's text."""
        if not self.as_json:
            self.out.out(printable(text), end="")

    def _print_json(self, content: Any) -> None:
        try:
            print(json.dumps(content, indent=1), file=self.out.file, flush=True)
        except BrokenPipeError:
            _discard_output()

    def show(
        self, facts: dict[str, Any], as_text: Callable[[Console, dict[str, Any]], None]
    ) -> None:
        self.finish_stage()
        if self.as_json:
            self._print_json(facts)
        else:
            as_text(self.out, facts)

    def show_report(self, report: Report, **extra: Any) -> None:
        facts = report.to_dict() | {"folder": str(report.folder)} | extra
        self.show(facts, lambda out, _: summary.show_report(out, report))

    def show_error(self, error: ExportError) -> None:
        self.finish_stage()
        details = {"error": error.cause, "remedy": error.remedy}
        if isinstance(error, ValidationError):
            self.show_report(error.report, **details)
        elif self.as_json:
            self._print_json(details)
        self.err.print(Text.assemble(("Error: ", "bold red"), printable(str(error))))

    def show_warning(self, message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        self.err.print(f"{'Note' if category is ExportWarning else category.__name__}: {message}")


def _accept_any_character(stream: Any) -> None:
    """Redirected on Windows, a stream has the ANSI code page, which lacks most characters."""
    if isinstance(stream, io.TextIOWrapper):
        is_chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
        stream.reconfigure(encoding=None if is_chosen else "utf-8", errors="backslashreplace")


def _collect_garbage_less() -> None:
    """Torch and a traced graph are millions of objects, which each full collection visits."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def working(as_json: bool = False, verbose: bool = False) -> Iterator[Terminal]:
    """The one place where our errors become messages and exit statuses."""
    _accept_any_character(sys.stdout)
    _accept_any_character(sys.stderr)
    terminal = Terminal(as_json)
    _collect_garbage_less()
    if verbose:
        logging.getLogger("export_model").setLevel(logging.DEBUG)
    if threading.current_thread() is threading.main_thread():
        # As Ctrl-C, so that partial files are removed.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            quiet_libraries(printing=False),
            contextlib.redirect_stdout(sys.stderr),
            warnings.catch_warnings(),
            progress.reporting_to(terminal),
        ):
            warnings.showwarning = terminal.show_warning
            yield terminal
    except ExportError as error:
        if verbose and error.__cause__ is not None:
            terminal.finish_stage()
            sys.excepthook(type(error), error, error.__traceback__)
        terminal.show_error(error)
        sys.exit(error.exit_status)
    except MemoryError:
        terminal.show_error(
            InputError("There is not enough memory for that.", "Use smaller sizes.")
        )
        sys.exit(InputError.exit_status)
    except KeyboardInterrupt:
        terminal.show_error(ExportError("Interrupted.", "Any earlier export is untouched."))
        sys.exit(130)
    finally:
        terminal.finish_stage()
