"""The probe runs. They differ in one size each, and so show the recorded calls' dynamic axes."""

from __future__ import annotations

import logging
from typing import NamedTuple

from export_model import progress
from export_model.errors import InputError, first_line, is_internal_error
from export_model.inference.diffusers import generation
from export_model.models.diffusers.recording.recorder import CallRecorder
from export_model.models.diffusers.recording.run_arguments import RunArguments
from export_model.models.diffusers.recording.runs import BASE, Call
from export_model.report.notes import add_note, collecting_notes

logger = logging.getLogger(__name__)


class ProbeResult(NamedTuple):
    run_arguments: RunArguments
    calls: list[Call]
    rounds_sizes: bool
    """Whether two sizes gave images of one size, which hides an axis."""


def probe(recorder: CallRecorder, run_arguments: RunArguments, static: bool) -> ProbeResult:
    """Make the probe runs with the first of the candidate arguments that works.

    A `static` export needs only to know that the base run works.
    """
    errors: list[Exception] = []
    best, best_notes = None, []
    for candidate in run_arguments.candidates():
        # If the pipeline rounds sizes, larger ones are tried once.
        if best is not None and candidate.unit != 2 * best.run_arguments.unit:
            break
        try:
            with collecting_notes() as notes:
                result = _run_probes(recorder, candidate, static)
        except Exception as error:
            if type(error) is InputError:  # no other candidate would avoid it
                raise
            logger.debug("A probe run fails at multiples of %d: %s", candidate.unit, error)
            errors.append(error)
            continue
        if best is None or not result.rounds_sizes:
            best, best_notes = result, notes
        if not result.rounds_sizes:
            break
    if best is not None:
        add_note(*best_notes)
        return best
    if bugs := list(filter(_is_bug, errors)):
        raise bugs[0]
    raise InputError(
        f"{type(recorder.pipeline).__name__} does not run in PyTorch on a prompt, a label or an "
        f"image: {first_line(errors[-1])}",
        "If it needs other arguments, export each component as FILE.py:FACTORY.",
    ) from errors[-1]


def _run_probes(recorder: CallRecorder, run_arguments: RunArguments, static: bool) -> ProbeResult:
    runs, shapes, calls = run_arguments.probe_runs(), {}, []
    for run, count, arguments in progress.track(runs[:1] if static else runs, "Finding the axes"):
        try:
            outputs, run_calls = recorder.record(run, range(500, 500 + count), arguments)
        except Exception as error:
            if run != "batch" or _is_bug(error):
                raise
            add_note(f"It takes one prompt at a time: {first_line(error)}")
        else:
            shapes[run] = outputs[generation.IMAGES].shape
            calls += run_calls
    rounds_sizes = shapes[BASE] in (shapes.get("height"), shapes.get("width"))
    return ProbeResult(run_arguments, [] if static else calls, rounds_sizes)


def _is_bug(error: Exception) -> bool:
    return not isinstance(error, generation.RefusedError) and is_internal_error(error)
