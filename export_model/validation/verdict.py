"""From checks to a verdict, and from a failed verdict to an error."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from operator import attrgetter

import onnx_ir as ir

from export_model.errors import ValidationError
from export_model.graph import query as q
from export_model.report import Check, Comparison, Diagnosis, Report, Validation
from export_model.validation.criteria import Criteria


def verdict(checks: list[Check], criteria: Criteria) -> Validation:
    passed = all(check.status != "failed" for check in checks)
    validation = Validation(passed, criteria.min_psnr, checks, min_snr=criteria.min_snr)
    if criteria.tokens and any(x.by_tokens for check in checks for x in check.comparisons):
        validation.max_kl, validation.min_agreement = criteria.tokens
    return validation


def failing_check(validation: Validation) -> Check:
    """Return the failed check that says most about the graph itself: an emulation, or the CPU."""
    failed = [check for check in validation.checks if check.status == "failed"]
    return min(failed, key=lambda check: (not check.emulated, check.offloaded))


def validation_error(report: Report, remedy: str) -> ValidationError:
    validation = report.validation
    assert validation is not None
    if validation.diagnosis is not None and all(x.status != "failed" for x in validation.checks):
        return ValidationError(f"Validation failed: {validation.diagnosis.message}", remedy, report)
    check = failing_check(validation)
    worst, what = check.worst, check.reason.rstrip(".")
    if not what and worst is not None:
        what = f"'{worst.output}' {worst.shortfall}, on {worst.sample}"
    cause = f"Validation failed on {check.label}: {what}."
    if validation.diagnosis is not None:
        cause += f"\nStage at fault: {validation.diagnosis.stage}. {validation.diagnosis.message}"
    return ValidationError(cause, remedy, report)


def tensor_diagnosis(model: ir.Model, stage: str, name: str, fault: str) -> Diagnosis:
    """Describe a fault in the tensor `name`, with the op and the module that compute it."""
    node = next((value.producer() for value in q.all_values(model) if value.name == name), None)
    module = q.module_of(node)
    where = filter(None, ["" if node is None else node.op_type, module and f"in module {module}"])
    return Diagnosis(stage, f"Tensor '{name}' ({' '.join(where)}) {fault}.", name, module)


def _add_component(whole: Check, part: Check, component: str, shown: Iterable[Comparison]) -> None:
    """Add a component's node placement and the `shown` figures to the same check of its bundle."""
    whole.comparisons += [dataclasses.replace(x, output=f"{component}/{x.output}") for x in shown]
    whole.taken = dict((Counter(whole.taken) + Counter(part.taken)).most_common())
    whole.left_on_cpu += [f"{component}/{node}" for node in part.left_on_cpu]


def add_components(whole: Validation, components: Mapping[str, Report]) -> None:
    """Give a pipeline's checks the lowest figures, and every CPU fallback, of its components."""
    ran = [check for check in whole.checks if check.status != "not run"]
    for name, component in components.items():
        for check in component.validation.checks if component.validation else ():
            same_provider = [other for other in ran if other.provider == check.provider]
            if same_provider:
                closest = max(same_provider, key=lambda other: other.emulated == check.emulated)
                measured = [x for x in check.comparisons if x.snr is not None]
                lowest = (min(measured, key=attrgetter(key)) for key in ("psnr", "snr") if measured)
                _add_component(closest, check, name, {id(x): x for x in lowest}.values())


def without_results(check: Check) -> Check:
    return dataclasses.replace(check, comparisons=[], taken={}, left_on_cpu=[])


def merge(parts: Mapping[str, Validation]) -> Validation:
    """Merge the validations of a bundle's components, and prefix each output with its component."""
    checks: dict[tuple[str, str], Check] = {}
    diagnosis = None
    for name, part in parts.items():
        for check in part.checks:
            whole = checks.setdefault((check.label, check.status), without_results(check))
            _add_component(whole, check, name, check.comparisons)
            whole.updates_in_place |= check.updates_in_place
        if diagnosis is None and part.diagnosis is not None:
            message = f"In {name}: {part.diagnosis.message}"
            diagnosis = dataclasses.replace(part.diagnosis, message=message)
    passed = all(part.passed for part in parts.values())
    loosest = min(parts.values(), key=lambda part: part.floor_db)
    result = Validation(passed, loosest.floor_db, list(checks.values()), diagnosis, loosest.min_snr)
    for part in parts.values():
        if part.max_kl is not None:
            result.max_kl, result.min_agreement = part.max_kl, part.min_agreement
    return result
