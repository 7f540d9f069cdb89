"""Naming the stage, and the first tensor, at which a failed export went wrong."""

from __future__ import annotations

import bisect
import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.observers import tensor_sample, with_tensor_samples
from export_model.graph.files import load_graph, save_external_data
from export_model.graph.inference import with_known_types
from export_model.graph.ports import as_input_types
from export_model.precision.lookup import emulated_scheme, emulation_for
from export_model.precision.search import Search
from export_model.providers.kernels import Kernels
from export_model.providers.lookup import provider_named
from export_model.providers.provider import Provider
from export_model.providers.sessions import SessionError
from export_model.report import Check, Comparison, Diagnosis, Validation
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.forced_decisions import (
    forced_case,
    forced_graph_and_criteria,
    may_be_ties,
    with_forced_run,
)
from export_model.validation.quantized import references_with_ties
from export_model.validation.runs import IN_PLACE
from export_model.validation.verdict import failing_check, tensor_diagnosis
from export_model.workflow.recipe import Plan, Recipe
from export_model.workflow.steps import BuildContext

logger = logging.getLogger(__name__)


def replay(
    model: ir.Model, recipe: Recipe, plan: Plan, search: Search | None
) -> list[tuple[str, ir.Model]]:
    """Build the captured `model` again. Return each stage that changed it, with the result."""
    steps = [
        *((f"pass {step.name}", step) for step in recipe.simplifying_passes()),
        *(("precision", step) for step in recipe.precision_passes(plan, search)),
        *((f"pass {step.name}", step) for step in recipe.target_passes(plan)),
    ]
    stages = [("capture", model.clone())]
    for stage, step in steps:
        if step(model).modified:
            stages.append((stage, model.clone()))
    return stages


def diagnose(
    build: BuildContext,
    plan: Plan,
    search: Search | None,
    validation: Validation,
    case: Case,
    criteria: Criteria,
) -> Diagnosis:
    """Find the stage of the build, and if possible the tensor, that makes `case` fail."""
    if case.rollout is not None:
        return Diagnosis("precision", "Rounding adds up over the steps.")
    progress.stage("Replaying the passes")
    diagnosis = _first_failing_stage(build, plan, search, case, criteria)
    build.source.release()
    path, kernels = build.destination.model_file, build.recipe.emulated.kernels
    if diagnosis is None:
        saved_case = _case_for(build, load_graph(path), case)
        diagnosis = diagnose_saved(path, validation, saved_case, criteria, kernels)
    logger.debug("Diagnosis: stage %s. %s", diagnosis.stage, diagnosis.message)
    return diagnosis


def _case_for(build: BuildContext, model: ir.Model, case: Case) -> Case:
    """Give a quantized module's case the reference that rounds as this graph does, unoptimized."""
    if not build.recipe.follows_rounding:
        return case
    reference = build.source.reference_with_rounding
    found = references_with_ties(in_standard_ops(model), reference, [case], as_written=True)
    return dataclasses.replace(case, expected=dict(found).get(case, case.expected))


def _first_failing_stage(
    build: BuildContext, plan: Plan, search: Search | None, case: Case, criteria: Criteria
) -> Diagnosis | None:
    """Replay the passes, and bisect for the first graph that fails. None if the last one passes."""
    source, captured, scratch = build.source, build.captured.model, build.destination.scratch
    model = captured.clone()
    save_external_data(model, scratch / "captured")
    source.release()
    stages, kernels = replay(model, build.recipe, plan, search), build.recipe.emulated.kernels

    def runnable(index: int) -> ir.Model:
        copy = stages[index][1].clone()
        save_external_data(copy, scratch / "stage")
        return copy

    def fails(index: int, rounding: bool = True) -> bool:
        try:
            graph = runnable(index)
            own_case = _case_for(build, graph, case)
            return not _passes_as_written(graph, own_case, criteria, kernels, rounding)
        except SessionError as error:
            logger.debug("The graph after %s does not run: %s", stages[index][0], error.cause)
            return True
        finally:
            progress.advance()

    progress.stage("Diagnosing", len(stages).bit_length() + 1)  # at most so many calls of `fails`
    first = bisect.bisect_left(range(len(stages)), True, key=fails)
    if first == len(stages):
        return None
    stage, graph = stages[first]
    scheme = emulated_scheme(graph, kernels)
    adds_rounding = scheme is not None and scheme != emulated_scheme(captured, kernels)
    if adds_rounding and not fails(first, rounding=False):
        stage = "precision"  # a sound pass can expose more tensors to rounding, as in attention
    may_amplify = stage.startswith("pass ") and not build.recipe.follows_rounding
    if may_amplify and (fault := _amplified_rounding(runnable(0), case, criteria)):
        return fault
    names = _tensor_names(graph)
    try:
        inputs = as_input_types(case.sample.inputs, graph)
        if stage == "precision" and scheme is not None:
            overflow = scheme.first_overflow(runnable(first), inputs)
            if overflow is not None:
                return overflow
        actual = tensor_samples(runnable(first), inputs, names, kernels)
        if first:
            expected = tensor_samples(runnable(first - 1), case.sample.inputs, names, kernels)
        else:
            outputs = {name: tensor_sample(array) for name, array in case.expected.items()}
            expected = source.tensor_samples(case.sample, names) | outputs
    except SessionError as error:
        return Diagnosis(stage, error.cause)
    fault = _first_divergence(graph, stage, actual, expected, criteria)
    has_traced_tensors = not first and expected.keys() > case.expected.keys()
    if fault is not None and has_traced_tensors and fault.tensor in case.expected:
        fault.message += (
            " Every tensor before it matches the traced program, so the model's Python code took"
            " another path in tracing than in eager mode, or keeps state between calls."
        )
    return fault or Diagnosis(stage, "The error builds up gradually: no single tensor stands out.")


def diagnose_saved(
    path: Path, validation: Validation, case: Case, criteria: Criteria, kernels: Kernels
) -> Diagnosis:
    """Diagnose a failure from the saved graph alone, without its source model."""
    check, model = failing_check(validation), with_known_types(load_graph(path))
    if _fails_only_in_place(check):
        return Diagnosis(
            "provider",
            f"On {check.provider}, the graph passes with separate buffers for the past and the "
            "present, but not with the one buffer that generation uses. With --skip fuse-cache, "
            "an export's cache is copied instead.",
        )
    inputs = as_input_types(case.sample.inputs, model)
    try:
        if _passes_as_written(model, case, criteria, kernels):
            return _provider_fault(model, provider_named(check.provider), case, criteria)
        fault = _rounding_fault(model, inputs, criteria, kernels)
    except SessionError as error:
        return Diagnosis("graph", error.cause)
    return fault or Diagnosis(
        "graph", "The saved graph or its weights do not give the saved references."
    )


def _fails_only_in_place(check: Check) -> bool:
    in_place = [x.in_place for x in check.comparisons if not x.passed]
    if check.reason:  # a run that stopped has no comparison, and its error ends in its label
        in_place.append(check.reason.endswith(IN_PLACE))
    return bool(in_place) and all(in_place)


def _provider_fault(
    model: ir.Model, provider: Provider, case: Case, criteria: Criteria
) -> Diagnosis:
    """Explain why a graph that passes as it was planned to run fails on this provider."""
    kernels = provider.kernels
    if not kernels.inexact_nodes(model) or _passes_as_written(model, case, criteria, kernels):
        return Diagnosis(
            "provider",
            "The graph passes on the CPU as it is written, so the fault is in the "
            f"{provider.name} provider or in {provider.runtime}'s optimizer.",
        )
    inputs = as_input_types(case.sample.inputs, model)
    fault = _rounding_fault(model, inputs, criteria, kernels) or Diagnosis("", "")
    cause = f"{provider.title}'s kernels round more than this export was planned for."
    return dataclasses.replace(fault, stage="provider", message=f"{cause} {fault.message}".strip())


def _passes_as_written(
    model: ir.Model, case: Case, criteria: Criteria, kernels: Kernels, rounding: bool = True
) -> bool:
    """Check a graph on the CPU with no optimizer, and by default with its rounding emulated."""
    if rounding and kernels.inexact_nodes(model):
        criteria = criteria.with_margin(kernels.margin_db)

    def compare(model: ir.Model, case: Case) -> list[Comparison]:
        runnable = in_standard_ops(model, emulation_for(model, kernels, rounding))
        (outputs,) = evaluate(runnable, [case.sample.inputs])
        return criteria.compare_all(outputs, case.expected, inputs=case.sample.inputs)

    results = compare(model, case)
    if case.decision_operands and may_be_ties(results):
        keys = case.decision_operands
        forced, criteria = forced_graph_and_criteria(with_known_types(model), keys, criteria)
        own = () if case.probe else results
        results = with_forced_run(own, compare(forced, forced_case(case, forced)), criteria)
    return all(result.passed for result in results)


def _tensor_names(model: ir.Model) -> set[str]:
    return {q.name_of(value) for node in model.graph for value in node.outputs}


def tensor_samples(
    model: ir.Model, inputs: Arrays, names: Collection[str], kernels: Kernels, rounding: bool = True
) -> Arrays:
    """Run the graph, and return a part of each named tensor, in graph order."""
    runnable = in_standard_ops(model, emulation_for(model, kernels, rounding))
    observed, order = with_tensor_samples(runnable, names)
    return dict(zip(order, evaluate(observed, [inputs])[0].values(), strict=True)) if order else {}


def _first_divergence(
    model: ir.Model, stage: str, actual: Arrays, expected: Arrays, criteria: Criteria
) -> Diagnosis | None:
    for name, array in actual.items():
        if name in expected and not (result := criteria.compare(array, expected[name])).passed:
            fault = f"is the first to diverge: it {result.shortfall}"
            return tensor_diagnosis(model, stage, name, fault)
    return None


def _rounding_fault(
    model: ir.Model, inputs: Arrays, criteria: Criteria, kernels: Kernels
) -> Diagnosis | None:
    """Find where a graph in a lower precision diverges from the same graph computed in fp32."""
    scheme = emulated_scheme(model, kernels)
    if scheme is None:
        return None
    if (overflow := scheme.first_overflow(model, inputs)) is not None:
        return overflow
    names = _tensor_names(model)
    rounded = tensor_samples(model, inputs, names, kernels)
    exact = tensor_samples(model, inputs, names, kernels, rounding=False)
    return _first_divergence(model, "precision", rounded, exact, criteria)


def _amplified_rounding(captured: ir.Model, case: Case, criteria: Criteria) -> Diagnosis | None:
    """Blame the model, and not a pass, if onnxruntime's own optimizer also makes it fail."""
    try:
        with IsolatedSession(in_standard_ops(captured)) as session:
            outputs = session.run(case.sample.inputs)
    except SessionError as error:
        logger.debug("The captured graph does not run with the optimizer: %s", error.cause)
        return None
    for result in criteria.compare_all(outputs, case.expected, inputs=case.sample.inputs):
        if not result.passed:
            return Diagnosis(
                "model",
                "The model amplifies fp32's rounding. With no pass of ours, and only onnxruntime's "
                f"optimizer, '{result.output}' {result.shortfall}.",
            )
    return None
