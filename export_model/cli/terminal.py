"""What a command prints: its result, its log records and its errors."""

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
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from export_model import progress
from export_model.cli.progress_display import ProgressDisplay
from export_model.cli.summary import Section, summary
from export_model.errors import ExportError, InputError, ValidationError
from export_model.logs import ExportWarning, quiet_libraries
from export_model.report import Report, validation_wording, wording

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_VERDICT_STYLES = {True: "bold green", False: "bold red", None: "bold yellow"}


def _printable(text: str) -> str:
    """Escape control characters, since a name from a file must not control the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _discard_output() -> None:
    """Discard output after its reader, such as `head`, has left. The exit status is unchanged."""
    assert sys.__stdout__ is not None
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())


class _Console(Console):
    def render_str(self, text: str, **style: Any) -> Text:
        return super().render_str(_printable(text), **style)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        if self.file is sys.__stdout__:
            _discard_output()


class _LogHandler(logging.Handler):
    """Prints our log records through the console, which keeps them above the progress bar."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{record.name.removeprefix('export_model.')}: {self.format(record)}"
        self._console.print("  " + text.replace("\n", "\n    "), style="cyan")


class Terminal:
    """Results go to standard output. Progress, logs, notes and errors go to standard error."""

    def __init__(self, as_json: bool) -> None:
        # Names and paths are the user's text, so rich must not read them as markup.
        plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
        self.out = _Console(file=sys.stdout, width=None if sys.stdout.isatty() else 200, **plain)
        self.err = _Console(file=sys.stderr, soft_wrap=True, **plain)
        self.as_json = as_json
        self.progress = ProgressDisplay(self.err)

    def stream(self, text: str) -> None:
        """Print the next piece of a generated text."""
        if not self.as_json:
            self.progress.finish()
            self.out.out(_printable(text), end="")

    def show(self, result: Mapping[str, object], *text: str | Section) -> None:
        """Print `result` with --json, and otherwise `text`, which is lines and sections."""
        self.progress.finish()
        if self.as_json:
            try:
                print(json.dumps(result, indent=1), file=self.out.file, flush=True)
            except BrokenPipeError:
                _discard_output()
            return
        for part in text:
            if isinstance(part, str):
                self.out.print(part, soft_wrap=True)
            else:
                self._print_section(*part)

    def _print_section(self, heading: str, rows: Iterable[wording.Row]) -> None:
        table = Table.grid(padding=(0, 2))
        for row in rows:
            while len(table.columns) <= len(row):
                table.add_column(overflow="fold")
            table.add_row("", *row)
        if table.rows:
            self.out.print(f"\n{heading}", style="bold", soft_wrap=True)
            for line in self.out.render_lines(table, pad=False):
                self.out.print("".join(segment.text for segment in line).rstrip(), soft_wrap=True)

    def show_report(self, report: Report, **extra: str) -> None:
        result = report.to_dict() | {"folder": str(report.folder)} | extra
        if self.as_json:
            self.show(result)
            return
        self.show(result, *summary(report))
        self.out.print(
            f"\n{validation_wording.verdict(report)}", style=_VERDICT_STYLES[report.passed]
        )
        if report.files:
            self.out.print(f"Files: {report.folder} (open report.html for more)", soft_wrap=True)

    def show_error(self, error: ExportError) -> None:
        details = {"error": error.cause, "remedy": error.remedy}
        if isinstance(error, ValidationError):
            self.show_report(error.report, **details)
        else:
            self.show(details)
        self.err.print(Text.assemble(("Error: ", "bold red"), _printable(str(error))))

    def show_warning(
        self, message: object, category: type[Warning], *_: object, **__: object
    ) -> None:
        self.err.print(f"{'Note' if category is ExportWarning else category.__name__}: {message}")


@contextlib.contextmanager
def _logging_to(console: Console) -> Iterator[None]:
    """Show all the records of our loggers on `console`, and on no other handler."""
    logger, handler = logging.getLogger("export_model"), _LogHandler(console)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _accept_any_character(stream: object) -> None:
    """Use UTF-8 when redirected. Windows would use its ANSI code page, with few characters."""
    if isinstance(stream, io.TextIOWrapper):
        is_chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
        stream.reconfigure(encoding=None if is_chosen else "utf-8", errors="backslashreplace")


@contextlib.contextmanager
def open_terminal(as_json: bool = False, verbose: bool = False) -> Iterator[Terminal]:
    """Run a command. This is the one place where our errors become messages and exit statuses."""
    _accept_any_character(sys.stdout)
    _accept_any_character(sys.stderr)
    terminal = Terminal(as_json)
    # Torch and a traced graph are millions of objects, which each full garbage collection visits.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if threading.current_thread() is threading.main_thread():
        # Treat SIGTERM as Ctrl-C, so that partial files are removed.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            _logging_to(terminal.err) if verbose else contextlib.nullcontext(),
            quiet_libraries(printing=False),
            contextlib.redirect_stdout(sys.stderr),
            warnings.catch_warnings(),
            progress.reporting_to(terminal.progress),
        ):
            warnings.showwarning = terminal.show_warning
            yield terminal
    except ExportError as error:
        if verbose and error.__cause__ is not None:
            terminal.progress.finish()
            sys.excepthook(type(error), error, error.__traceback__)
        terminal.show_error(error)
        sys.exit(error.exit_status)
    except MemoryError:
        terminal.show_error(InputError("There is not enough memory.", "Use smaller sizes."))
        sys.exit(InputError.exit_status)
    except KeyboardInterrupt:
        terminal.show_error(ExportError("Interrupted.", "Any earlier export is untouched."))
        sys.exit(130)
    finally:
        terminal.progress.finish()
