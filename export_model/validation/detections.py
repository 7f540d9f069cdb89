"""Near ties in a detector, where rounding alone decides which boxes are kept.

A run whose detections differ from the reference's is repeated with teacher forcing: each decision
of the export, such as a score filter or NMS, gets the operands that it had in the fp32 graph. Then
every detection must match, and so must the operands that the export computed itself. A wrong
threshold still fails, since the export's own nodes decide.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.errors import InputError, OriginalError
from export_model.execution.blocks import BlockRunner
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import decisions, detectors
from export_model.graph.ports import as_input_types
from export_model.providers.sessions import SessionError
from export_model.report import Comparison
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays, Sample
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.measures import NOT_FINITE, rms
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


def run_with_operands(
    model: ir.Model, keys: Collection[str], samples: Sequence[Arrays]
) -> Iterator[tuple[Arrays, Arrays]]:
    """Run an fp32 graph, and yield each sample's outputs and the operands with these keys.

    Both are empty for a sample on which the graph stops.
    """
    runnable = in_standard_ops(decisions.observing(model, keys))
    with BlockRunner(runnable, samples, keep_going=True) as runner:
        for index, run in enumerate(runner.outputs()):
            operands = {key: run.pop(key) for key in keys if key in run}
            yield ({}, {}) if index in runner.errors else (run, operands)


def forced_graph_and_inputs(model: ir.Model, inputs: Arrays) -> tuple[ir.Model, Arrays]:
    """Fix an fp32 detector's decisions on one sample, so that its outputs follow errors smoothly.

    Any other graph is returned as it is.
    """
    keys = detectors.detector_keys(model.graph)
    if not keys:
        return model, inputs
    ((_, operands),) = run_with_operands(model, keys, [inputs])
    return decisions.forced(model, operands), decisions.forced_inputs(inputs, operands)


def forced_case(case: Case, forced_model: ir.Model) -> Case:
    """Return the case for `decisions.forced`. Its operands are both inputs and expected outputs."""
    names = {value.name for value in forced_model.graph.outputs}
    operands = {key: x for key, x in (case.decision_operands or {}).items() if key in names}
    inputs = decisions.forced_inputs(case.sample.inputs, operands)
    sample = dataclasses.replace(case.sample, inputs=inputs)
    return dataclasses.replace(
        case, sample=sample, expected=case.expected | operands, decision_operands=None
    )


def may_be_ties(results: Sequence[Comparison]) -> bool:
    is_finite = not any(result.problem in NOT_FINITE for result in results)
    return is_finite and not all(result.passed for result in results)


def with_forced_run(
    own: Sequence[Comparison], forced: list[Comparison], criteria: Criteria
) -> list[Comparison]:
    """Judge by the forced run, and by how many detections the ties changed in the export's own."""
    forced = [dataclasses.replace(x, detections=None, unpaired=None) for x in forced]
    return [*forced, *(criteria.judge_count(x) for x in own if x.detections is not None)]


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
        choices = next(iter(choices_on(model, [case.sample.inputs])), [])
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


def record_rankings(original: ir.Model, cases: Sequence[Case]) -> None:
    """Give cases the operands of an ONNX file's ArgMin, ArgMax and TopK, such as a codebook's.

    A file cannot follow the export's choices as PyTorch does, so the export is to follow its.
    """
    deciding = filter(None, (value.producer() for value in decisions.choices(original.graph)))
    ranking = [node for node in deciding if q.kind(node) in ("ArgMax", "ArgMin", "TopK")]
    keys, samples = (
        decisions.operand_keys(original.graph, ranking),
        [x.sample.inputs for x in cases],
    )
    for case, (_, operands) in zip(cases, run_with_operands(original, keys, samples), strict=True):
        case.decision_operands = operands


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
