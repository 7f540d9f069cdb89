"""Naming the stage at which a failed export went wrong."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from export_model.analysis.probes import excerpt
from export_model.folder.cases import Case
from export_model.graph.files import spill
from export_model.passes.base import Pass
from export_model.precision.fp16.conversion import ConvertToFp16
from export_model.precision.fp16.emulation import computes_in_fp16
from export_model.report import Diagnosis
from export_model.samples.arrays import Arrays
from export_model.sessions import opening
from export_model.sessions.opening import SessionError
from export_model.sessions.reference_cpu import as_input_types, in_standard_ops
from export_model.validation import divergence
from export_model.validation.checks import passes_as_written
from export_model.validation.criteria import compare_all, shortfall
from export_model.workflow.subject import Subject


def diagnose(
    subject: Subject,
    captured: ir.Model,
    passes: Sequence[Pass],
    case: Case,
    floor: float,
    scratch: Path,
) -> Diagnosis | None:
    """Replay the passes, and bisect for the first graph that fails. None if the last one passes."""
    model = captured.clone()
    spill(model, scratch / "captured")
    subject.release()
    stages = [("capture", model.clone())]
    for step in passes:
        if step(model).modified:
            label = "precision" if isinstance(step, ConvertToFp16) else f"pass {step.name}"
            stages.append((label, model.clone()))

    def ready(index: int) -> ir.Model:
        copy = stages[index][1].clone()
        spill(copy, scratch / "stage")
        return copy

    def fails(index: int, rounding: bool = True) -> bool:
        try:
            return not passes_as_written(ready(index), case, floor, rounding)
        except SessionError:
            return True

    first = bisect.bisect_left(range(len(stages)), True, key=fails)
    if first == len(stages):
        return None
    stage, graph = stages[first]
    if computes_in_fp16(graph) and not computes_in_fp16(captured) and not fails(first, False):
        stage = "precision"  # a sound pass can expose more tensors to rounding, as in attention
    if stage.startswith("pass ") and (found := _amplified_rounding(ready(0), case, floor)):
        return found
    names = set(divergence.tensor_names(graph))
    try:
        inputs = as_input_types(case.sample.inputs, graph)
        if stage == "precision" and (overflow := divergence.first_overflow(ready(first), inputs)):
            return overflow
        actual = divergence.excerpts(ready(first), inputs, names)
        if first:
            expected = divergence.excerpts(ready(first - 1), case.sample.inputs, names)
        else:
            expected = subject.excerpts(case.sample, names) | _excerpts_of_outputs(case)
    except SessionError as error:
        return Diagnosis(stage, error.cause)
    found = divergence.first_divergence(graph, stage, actual, expected, floor)
    traced = not first and expected.keys() > case.expected.keys()
    if found is not None and traced and found.tensor in case.expected:
        found.message += (
            " Every tensor before it matches the traced program, so the model's Python code took"
            " another path in tracing than in eager mode, or keeps state between calls."
        )
    return found or Diagnosis(stage, "The error builds up gradually: no single tensor stands out.")


def _amplified_rounding(captured: ir.Model, case: Case, floor: float) -> Diagnosis | None:
    """No pass is to blame if onnxruntime's own rewrites also take the graph under the floor."""
    try:
        outputs = opening.run(opening.open_session(in_standard_ops(captured)), case.sample.inputs)
    except SessionError:
        return None
    for found in compare_all(outputs, case.expected, floor):
        if not found.passed:
            return Diagnosis(
                "model",
                "The model amplifies fp32's rounding. With no pass of ours, and only onnxruntime's "
                f"optimizer, '{found.output}' {shortfall(found, floor)}.",
            )
    return None


def _excerpts_of_outputs(case: Case) -> Arrays:
    return {name: excerpt(array) for name, array in case.expected.items()}
