"""Real processes that are stopped, starved of disk, or run side by side."""

import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from helpers import assert_refused, cli, contents, export_json

import export_model
from export_model.folder import staging

# The real command, which stops itself as it enters one function and waits there for the test.
PAUSING = """
import importlib, sys
from export_model.cli.main import main
module, name, *args = sys.argv[1:]
owner = importlib.import_module(module)
original = getattr(owner, name)
def pause(*given, **named):
    print("paused", file=sys.__stdout__, flush=True)
    sys.stdin.readline()
    return original(*given, **named)
setattr(owner, name, pause)
main(args)
"""
STAGES = {
    "calibrating": ("export_model.precision.mixed.search", "calibrate"),
    "saving": ("export_model.workflow.steps", "serialize"),
    "validating": ("export_model.workflow.steps", "run_checks"),
    "reporting": ("export_model.workflow.jobs", "write_report"),
    "swapping": ("export_model.folder.staging", "_exchange"),
}


@pytest.fixture
def job(small_export, tmp_path):
    """A command that would replace an earlier export, and that export's folder."""
    folder = shutil.copytree(small_export, tmp_path / "exports" / "out")
    return ["optimize", str(small_export), "--fp16", "-o", str(folder)], folder


def paused(stage, args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(
        [sys.executable, "-c", PAUSING, *STAGES[stage], *args],
        text=True,
        **pipes,
        # Background jobs ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.readline() == "paused\n", process.stderr.read()
    return process


@pytest.mark.parametrize(
    "stage",
    [
        "saving",
        "swapping",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("calibrating", "validating", "reporting")
        ),
    ],
)
@pytest.mark.slow
def test_a_kill_leaves_the_earlier_export_and_the_next_run_cleans_up(job, stage):
    args, folder = job
    before, process = contents(folder), paused(stage, args)
    process.kill()
    process.communicate()
    assert contents(folder) == before
    assert [path.name for path in folder.parent.iterdir() if not path.name.startswith(".")] == [
        "out"
    ]
    assert export_json(*args)["fp16"]
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "term"])
@pytest.mark.slow
def test_an_interrupt_leaves_nothing_behind(job, number):
    args, folder = job
    before, process = contents(folder.parent), paused("saving", args)
    process.send_signal(number)
    process.wait()
    assert (process.returncode, "Traceback" in process.communicate()[1]) == (130, False)
    assert contents(folder.parent) == before


def test_a_second_export_to_the_same_folder_is_refused_and_the_first_finishes(job):
    args, folder = job
    process = paused("validating", args)
    assert_refused(cli(*args), "Another export is writing")
    process.communicate("\n")
    assert process.returncode == 0
    assert export_model.validate(folder).fp16


def test_a_disk_that_fills_up_leaves_the_earlier_export(job):
    args, folder = job
    before = contents(folder.parent)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "export_model", *args],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500)),
    )
    assert (done.returncode, "The disk is full" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )
    assert contents(folder.parent) == before


def test_without_an_atomic_swap_a_stop_between_the_renames_is_undone(small_export, monkeypatch):
    before, work = contents(small_export), small_export.with_name(".linear.partial")
    work.mkdir()
    small_export.rename(work / "earlier-linear")
    with staging.staging(small_export):
        assert contents(small_export) == before
    monkeypatch.setattr(staging, "_exchange", lambda *folders: False)
    export_model.export(torch.nn.Linear(2, 2), (torch.ones(2),), small_export)
    assert export_model.load(small_export).inputs[0].shape == [2]
