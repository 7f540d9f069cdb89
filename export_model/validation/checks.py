"""Checking a saved graph against its references, on each provider."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from export_model.errors import ProviderError, ValidationError
from export_model.folder.cases import Case
from export_model.graph import ops
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.options import PROVIDERS
from export_model.precision.fp16.emulation import EmulateFp16, computes_in_fp16
from export_model.report import Check, Diagnosis, Report, Validation
from export_model.sessions import opening
from export_model.sessions.reference_cpu import as_input_types, evaluate, in_standard_ops
from export_model.targets.cuda.expansion import needs_cuda
from export_model.validation.criteria import compare_all, shortfall
from export_model.validation.divergence import rounding_fault

_PRODUCTS = ops.HEAVY | ops.names("Attention FusedConv FusedMatMul MultiHeadAttention NhwcConv")
_NO_WORK = ops.MOVEMENT | ops.names("Cast Constant MemcpyFromHost MemcpyToHost Shape Size")
CUDA_GRAPH = "the graph has ops that only the CUDA provider runs"


def validate_file(
    path: Path,
    cases: Sequence[Case],
    floor: float,
    providers: Sequence[str],
    progress: Callable[[str], None],
) -> Validation:
    """`providers` are those asked for by name. With none, every one that works here is used."""
    model = with_known_types(load_graph(path))
    expanded, emulated = any(map(needs_cuda, model.graph.all_nodes())), computes_in_fp16(model)
    checks = []
    for provider in providers or PROVIDERS:
        reason = opening.why_unavailable(provider) or (
            CUDA_GRAPH if expanded and provider == "coreml" else None
        )
        if reason is not None and providers:
            opening.require(provider)
            raise ProviderError(
                f"Provider {provider} cannot run this export: {reason}.", "Export again for it."
            )
        if reason is not None:
            checks.append(Check(provider, "not run", reason=reason))
            continue
        if provider != "cpu" or not expanded:
            checks.append(Check(provider, "failed"))
        if provider == "cpu" and (emulated or expanded):
            checks.append(Check(provider, "failed", emulated, expanded))
    for check in checks:
        if check.status != "not run":
            progress(f"Validating on {check.label}")
            _carry_out(check, path, model, cases, floor)
    return Validation(all(check.status != "failed" for check in checks), floor, checks)


def _carry_out(
    check: Check, path: Path, model: ir.Model, cases: Sequence[Case], floor: float
) -> None:
    try:
        if check.emulated or check.expanded:
            session = opening.open_session(in_standard_ops(model, EmulateFp16()), as_written=True)
        else:
            session = opening.open_session(path, check.provider)
            record_placement(check, opening.placement(session))
        for case in cases:
            outputs = opening.run(session, as_input_types(case.sample.inputs, model))
            check.comparisons += compare_all(outputs, case.expected, floor, case.sample.label)
    except opening.SessionError as error:
        check.reason = error.cause
    if not check.reason and check.comparisons and all(each.passed for each in check.comparisons):
        check.status = "passed"


def record_placement(check: Check, placed: dict[str, list[tuple[str, str]]]) -> None:
    """A provider must take some of the graph's products or, if it has none, its arithmetic."""
    check.taken = dict(Counter(op for _, op in placed.get(check.provider, [])).most_common())
    if check.provider == "cpu":
        return
    check.left_on_cpu = [f"{name} ({op})" for name, op in placed.get("cpu", [])]
    present = {op for nodes in placed.values() for _, op in nodes}
    real_work = present & _PRODUCTS or present - _NO_WORK or present
    if real_work.isdisjoint(check.taken):
        check.reason = "it took no real work, so the results came from the CPU"


def failing_case(check: Check, cases: Sequence[Case]) -> Case:
    """The case on which the check did worst, or on which it stopped."""
    each = len(cases[0].expected)
    if check.worst is None or check.worst.passed:
        return cases[min(len(check.comparisons) // each, len(cases) - 1)]
    return cases[check.comparisons.index(check.worst) // each]


def failing_check(validation: Validation) -> Check:
    """The failure that says most about the graph itself."""
    failed = [check for check in validation.checks if check.status == "failed"]
    return min(failed, key=lambda check: (not check.emulated, check.provider != "cpu"))


def passes_as_written(model: ir.Model, case: Case, floor: float, rounding: bool = True) -> bool:
    """On the CPU with no optimizer, and with fp16's rounding emulated unless that is turned off."""
    (outputs,) = evaluate(in_standard_ops(model, EmulateFp16(rounding)), [case.sample.inputs])
    return all(each.passed for each in compare_all(outputs, case.expected, floor))


def diagnose_saved(path: Path, validation: Validation, cases: Sequence[Case]) -> Diagnosis:
    """What can be told from the saved graph alone, without the model that it came from."""
    check, model = failing_check(validation), with_known_types(load_graph(path))
    case, floor = failing_case(check, cases), validation.floor_db
    try:
        inputs = as_input_types(case.sample.inputs, model)
        if passes_as_written(model, case, floor):
            return Diagnosis(
                "provider",
                "The graph passes on the CPU as it is written, so the fault is in the "
                f"{check.provider} provider or in onnxruntime's optimizer.",
            )
        if computes_in_fp16(model) and (found := rounding_fault(model, inputs, floor)) is not None:
            return found
    except opening.SessionError as error:
        return Diagnosis("graph", error.cause)
    return Diagnosis("graph", "The saved graph or its weights do not give the saved references.")


def failure(report: Report, remedy: str) -> ValidationError:
    validation = report.validation
    assert validation is not None
    check = failing_check(validation)
    worst, what = check.worst, check.reason.rstrip(".")
    if not what and worst is not None:
        what = f"'{worst.output}' {shortfall(worst, validation.floor_db)}, on {worst.sample}"
    cause = f"Validation failed on {check.label}: {what}."
    if validation.diagnosis is not None:
        cause += f"\nStage at fault: {validation.diagnosis.stage}. {validation.diagnosis.message}"
    return ValidationError(cause, remedy, report)


def merged(parts: Mapping[str, Validation]) -> Validation:
    """The checks of a pipeline's components as one, with each output named after its component."""
    checks: dict[tuple[str, str], Check] = {}
    diagnosis = None
    for name, part in parts.items():
        for check in part.checks:
            whole = checks.setdefault(
                (check.label, check.status), dataclasses.replace(check, comparisons=[])
            )
            whole.comparisons += [
                dataclasses.replace(c, output=f"{name}/{c.output}") for c in check.comparisons
            ]
        if diagnosis is None and part.diagnosis is not None:
            diagnosis = dataclasses.replace(
                part.diagnosis, message=f"In {name}: {part.diagnosis.message}"
            )
    passed = all(part.passed for part in parts.values())
    floor = min(part.floor_db for part in parts.values())
    return Validation(passed, floor, list(checks.values()), diagnosis)
