"""What a job shows while it works: progress, and log records."""

import io
import logging
import os
import re
import sys
import threading
import time

import pytest
from helpers import cli

import export_model
from export_model import progress
from export_model.cli import progress_display
from export_model.cli.terminal import open_terminal
from export_model.logs import is_verbose, quiet_drivers, quiet_libraries

USER_TEXT, ESCAPED = "[bold]x\x1b[2J", r"[bold]x\x1b[2J"
logger = logging.getLogger("export_model.some.module")


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal

    def wait_for(self, pattern):
        """Wait until another thread has drawn this, in any colours."""
        deadline = time.monotonic() + 30
        while not re.search(pattern, re.sub(r"\x1b\[[\d;]*m", "", self.getvalue())):
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.01)


@pytest.fixture
def stderr(monkeypatch):
    def replace(is_terminal):
        monkeypatch.setattr(sys, "stderr", Screen(is_terminal))
        return sys.stderr

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    return replace


def test_a_terminal_shows_a_bar_with_the_count_and_time_left_or_a_spinner(capsys, stderr):
    screen = stderr(is_terminal=True)
    with open_terminal():
        progress.stage(USER_TEXT, 4)
        progress.advance()
        screen.wait_for(re.escape(ESCAPED) + r" ━.* 1/4, 0:00:\d\d left")
        progress.stage("Saving")
        screen.wait_for(r"[⠀-⣿] Saving")
    screen.wait_for(r"Saving \(\d+\.\d s\)\n")
    assert "\x1b[2J" not in screen.getvalue()
    assert capsys.readouterr().out == ""


def test_without_a_terminal_a_long_stage_prints_a_line_now_and_then(capsys, stderr, monkeypatch):
    screen, threads = stderr(is_terminal=False), set(threading.enumerate())
    monkeypatch.setattr(progress_display, "SECONDS_BETWEEN_LINES", 0.02)
    with open_terminal():
        progress.stage(USER_TEXT, 4)
        progress.advance()
        screen.wait_for(re.escape(ESCAPED) + r": 1/4, 0:00:\d\d left \(\d+ s\)\n")
        progress.stage("Saving")
        screen.wait_for(r"Saving: running \(\d+ s\)\n")
    assert re.search(r"\nSaving \(\d+\.\d s\)\n$", screen.getvalue())
    assert not set("\x1b\r") & set(screen.getvalue())
    assert capsys.readouterr().out == ""
    assert set(threading.enumerate()) <= threads


def test_without_a_terminal_a_short_stage_prints_one_line(stderr):
    screen = stderr(is_terminal=False)
    with open_terminal(), progress.component("unet"):
        assert list(progress.track("ab", "Calibrating")) == ["a", "b"]
        logger.debug("Only with -v")
    assert re.fullmatch(r"unet: Calibrating \(\d+\.\d s\)\n", screen.getvalue())


def test_the_time_left_follows_the_mean_speed(stderr, monkeypatch):
    screen, now = stderr(is_terminal=False), [0]
    monkeypatch.setattr(progress_display, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(progress_display, "SECONDS_BETWEEN_LINES", 0.02)
    with open_terminal():
        progress.stage("Calibrating", 10)
        for now[0] in (20, 60):
            progress.advance()
        now[0] = 70
        screen.wait_for(r"Calibrating: 2/10, 0:03:50 left \(70 s\)")


def test_the_progress_thread_does_not_keep_drivers_from_being_silenced(capfd, monkeypatch):
    earlier, every = set(threading.enumerate()) - {threading.current_thread()}, threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: set(every()) - earlier)
    with open_terminal():
        progress.stage("Validating")
        with quiet_drivers():
            os.write(2, b"native\n")
    assert "native" not in capfd.readouterr().err


@pytest.mark.parametrize("is_terminal", [False, True])
def test_verbose_shows_our_records_with_control_characters_escaped(capsys, stderr, is_terminal):
    screen = stderr(is_terminal)
    with open_terminal(verbose=True):
        progress.stage("Calibrating", 2)
        logger.debug("Chose %s", USER_TEXT, exc_info=ValueError("why"))
    screen.wait_for(re.escape(f"  some.module: Chose {ESCAPED}\n    ValueError: why\n"))
    assert "\x1b[2J" not in screen.getvalue()
    assert capsys.readouterr().out == ""
    assert not is_verbose()


def test_a_command_logs_only_with_verbose(small_export, tmp_path):
    command = "optimize", small_export, "--max-weight-growth", 2, "-o", tmp_path / "out"
    assert "  report.notes: Note: --max-weight-growth" in cli(*command, "-v").stderr
    assert all(line.endswith(" s)") for line in cli(*command).stderr.splitlines())


def test_python_users_get_the_stages_from_our_logger(small_export, tmp_path, caplog, capfd):
    export_model.optimize(small_export, tmp_path / "out")
    assert (caplog.messages, *capfd.readouterr()) == ([], "", "")
    with caplog.at_level(logging.INFO, "export_model"):
        export_model.optimize(small_export, tmp_path / "out")
    assert {"Loading the model", "Simplifying"} <= set(caplog.messages)


def test_other_libraries_stay_silent_while_our_logger_is_at_info(caplog):
    with caplog.at_level(logging.INFO, "export_model"), quiet_libraries():
        logging.getLogger("export_model_plugin").error("theirs")
        logger.debug("too detailed")
        logger.info("ours")
    assert caplog.messages == ["ours"]
