"""Showing a job's progress: a bar or spinner on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import threading
import time
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

SECONDS_BETWEEN_LINES = 15.0


class _Stage(threading.Thread):
    """One stage of a job. As a thread, it prints its status at intervals until it has finished."""

    def __init__(self, console: Console, title: str, total: int | None) -> None:
        super().__init__(daemon=True)
        self.console, self.title, self.total, self.completed = console, title, total, 0
        self.start_time = self.last_step_time = time.monotonic()
        self.finished = threading.Event()
        self._spinner = Spinner("dots")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start_time

    def status(self) -> str:
        """Give the count, and the time left at the mean speed of the completed steps."""
        if self.total is None:
            return "running"
        count = f"{self.completed}/{self.total}"
        if not 0 < self.completed < self.total:
            return count
        expected = (self.last_step_time - self.start_time) * self.total / self.completed
        return f"{count}, {timedelta(seconds=max(round(expected - self.elapsed), 1))} left"

    def run(self) -> None:
        while not self.finished.wait(SECONDS_BETWEEN_LINES):
            self.console.print(f"{self.title}: {self.status()} ({self.elapsed:.0f} s)")

    def __rich__(self) -> Table:
        row, elapsed = Table.grid(padding=(0, 1)), f"({self.elapsed:.0f} s)"
        if self.total is None:
            row.add_row(self._spinner, self.title, elapsed)
        else:
            bar = ProgressBar(self.total, self.completed, width=30)
            row.add_row(self.title, bar, self.status(), elapsed)
        return row


class ProgressDisplay:
    """A `progress.Listener` that shows the current stage, and leaves a line for each past one."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._stage: _Stage | None = None
        self._live: Live | None = None

    def start(self, name: str, total: int | None) -> None:
        self.finish()
        self._stage = stage = _Stage(self._console, name, total)
        if self._console.is_interactive:
            self._live = Live(
                stage,
                console=self._console,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)
        else:
            stage.start()

    def advance(self) -> None:
        if self._stage is not None:
            self._stage.completed += 1
            self._stage.last_step_time = time.monotonic()

    def announce(self, line: str) -> None:
        self.finish()
        self._console.print(line)

    def finish(self) -> None:
        """End the current stage, if there is one, and print how long it took."""
        stage, self._stage = self._stage, None
        if stage is None:
            return
        stage.finished.set()
        if stage.is_alive():
            stage.join()
        if self._live is not None:
            self._live.stop()
        self._console.print(f"{stage.title} ({stage.elapsed:.1f} s)", style="dim")
