"""What validation needs for a detector: references that no tie decides, and empty results."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.errors import InputError, OriginalError
from export_model.execution.blocks import BlockRunner
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import detectors
from export_model.graph.ports import as_input_types
from export_model.providers.sessions import SessionError
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays, Sample
from export_model.validation.criteria import Criteria
from export_model.validation.forced_decisions import run_with_operands
from export_model.validation.metrics.measures import rms
from export_model.validation.metrics.profiles import TINY
from export_model.validation.near_ties import FOLLOWED, choices_on
from export_model.validation.source import SourceModel

logger = logging.getLogger(__name__)

NOTHING_DETECTED = "The original detects nothing in any sample, so no detection could be compared."
_MOST_MOVES = 3
_MOVE = 2.0**-10
_ROUNDING = 2.0**-17
"""An input's relative change that stands for the rounding errors of a whole fp32 network."""
_MOVED = ", moved off a tie"


def record_operands(
    model: ir.Model, source: SourceModel, case: Case, run: tuple[Arrays, Arrays]
) -> None:
    """Give a case its operands, from its `run` in the fp32 graph.

    That graph and the source model may break a tie differently too. If they differ, the source
    model follows the graph's choices. If that is not enough, and a change the size of rounding also
    changes the source model's detections, the sample is moved a little.
    """
    criteria = Criteria().for_outputs(model, [case.expected])
    for seed in range(_MOST_MOVES):
        if not run[0] or _agree(run[0], case.expected, criteria):
            break
        (choices,) = choices_on(model, [case.sample.inputs])
        followed, changed = source.reference_with_ties(case.sample, choices)
        if changed and _agree(run[0], followed, criteria):
            logger.debug("%d near ties went the other way on %s", changed, case.sample.label)
            case.expected = followed
            if case.probe is None:
                add_note(FOLLOWED)
            break
        if not (changed or _is_tied(source, case, criteria)):
            break
        logger.debug("The source model's own result on %s depends on rounding", case.sample.label)
        if case.probe is not None:
            case.is_tied = True
            break
        label = case.sample.label.removesuffix(_MOVED) + _MOVED
        inputs = _perturbed(case.sample.inputs, _MOVE, seed)
        case.sample = dataclasses.replace(case.sample, label=label, inputs=inputs)
        case.expected = source.reference(case.sample)
        (run,) = run_with_operands(model, list(run[1]), [inputs])
        add_note(
            "On some samples, rounding alone changes the original's own detections. Noise of 0.1% "
            "was added to those, for both sides."
        )
    case.decision_operands = run[1]


def _agree(outputs: Arrays, expected: Arrays, criteria: Criteria) -> bool:
    return all(result.passed for result in criteria.compare_all(outputs, expected))


def _is_tied(source: SourceModel, case: Case, criteria: Criteria) -> bool:
    """Try changes in opposite directions, since only one of them breaks a tie the other way."""
    changes = ((size, seed) for seed in range(3) for size in (_ROUNDING, -_ROUNDING))
    samples = (Sample("a perturbed sample", _perturbed(case.sample.inputs, *x)) for x in changes)
    try:
        return not all(_agree(source.reference(x), case.expected, criteria) for x in samples)
    except OriginalError as error:
        logger.debug("The source model refuses a perturbed sample: %s", error.cause)
        return False


def _perturbed(inputs: Arrays, size: float, seed: int) -> Arrays:
    """Add noise to the floats. A few numbers, such as an image's size, are left as they are."""
    rng, perturbed = np.random.default_rng(seed), dict(inputs)
    for name, array in inputs.items():
        if array.dtype.kind == "f" and array.size >= TINY:
            finite = array[np.isfinite(array)].astype(float)
            noisy = array + size * (rms(finite) or 1) * rng.uniform(-1, 1, array.shape)
            if finite.size and finite.min() < finite.max():  # stay in the sample's own range
                noisy = np.where(np.isfinite(array), noisy.clip(finite.min(), finite.max()), array)
            perturbed[name] = noisy.astype(array.dtype)
    return perturbed


def require_detections(model: ir.Model, cases: Sequence[Case]) -> None:
    """Refuse samples on which NMS keeps nothing. Padded or dense outputs would not show that."""
    copy = model.clone()
    kept = [node.outputs[0] for node in detectors.last_suppressions(copy.graph)]
    if not kept:
        return
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(kept)
    progress.stage("Looking for detections")
    samples = [case.sample.inputs for case in cases if case.required]
    with BlockRunner(in_standard_ops(copy), samples, keep_going=True) as runner:
        sizes = [array.size for outputs in runner.outputs() for array in outputs.values()]
    if sizes and not any(sizes):
        raise InputError(
            NOTHING_DETECTED,
            "Give a sample on which it finds something, with --inputs or as the example.",
        )


def fault_without_detections(fp32: ir.Model, saved: ir.Model, inputs: Arrays) -> str:
    """Describe how the saved graph fails if it finds nothing, which no sample need show."""

    def shapes(model: ir.Model, at_every_step: bool) -> dict[str, tuple[int, ...]] | str:
        runnable = in_standard_ops(detectors.finding_nothing(model, at_every_step))
        try:
            with IsolatedSession(runnable) as session:
                outputs = session.run(as_input_types(inputs, model))
        except SessionError as error:
            return error.cause
        return {q.name_of(x): outputs[q.name_of(x)].shape for x in fp32.graph.outputs}

    for at_every_step in (False, True) if detectors.last_suppressions(fp32.graph) else ():
        expected, actual = shapes(fp32, at_every_step), shapes(saved, at_every_step)
        if not isinstance(expected, str) and actual != expected:
            return actual if isinstance(actual, str) else f"it gives the shapes {actual}"
    return ""
