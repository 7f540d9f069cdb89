"""From checks to a verdict, and from a failed verdict to an error."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from operator import attrgetter

from export_model.errors import ValidationError
from export_model.report import Check, Report, Validation
from export_model.validation.criteria import Criteria


def verdict(checks: list[Check], criteria: Criteria) -> Validation:
    passed = all(check.status != "failed" for check in checks)
    found = Validation(passed, criteria.min_psnr, checks, min_snr=criteria.min_snr)
    if criteria.tokens and any(x.by_tokens for check in checks for x in check.comparisons):
        found.max_kl, found.min_agreement = criteria.tokens
    return found


def failing_check(validation: Validation) -> Check:
    """The failure that says most about the graph itself."""
    failed = [check for check in validation.checks if check.status == "failed"]
    return min(failed, key=lambda check: (not check.emulated, check.offloaded))


def failure(report: Report, remedy: str) -> ValidationError:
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


def absorb(whole: Check, part: Check, component: str, worst_only: bool = False) -> None:
    """Add a component's figures and placement to the same check of its bundle."""
    shown = part.comparisons
    if worst_only:
        measured = [x for x in shown if x.snr is not None]
        lowest = (min(measured, key=attrgetter(name), default=None) for name in ("psnr", "snr"))
        shown = list({id(x): x for x in lowest if x is not None}.values())
    whole.comparisons += [dataclasses.replace(x, output=f"{component}/{x.output}") for x in shown]
    whole.taken = dict((Counter(whole.taken) + Counter(part.taken)).most_common())
    whole.left_on_cpu += [f"{component}/{node}" for node in part.left_on_cpu]


def add_components(whole: Validation, components: Mapping[str, Report]) -> None:
    """Give a pipeline's checks the lowest figures, and every CPU fallback, of its components."""
    running = [check for check in whole.checks if check.status != "not run"]
    for name, component in components.items():
        for check in component.validation.checks if component.validation else ():
            same_provider = [each for each in running if each.provider == check.provider]
            if same_provider:
                closest = max(same_provider, key=lambda each: each.emulated == check.emulated)
                absorb(closest, check, name, worst_only=True)


def blank(check: Check) -> Check:
    """The same way of running, with nothing found yet."""
    return dataclasses.replace(check, comparisons=[], taken={}, left_on_cpu=[])


def merged(parts: Mapping[str, Validation]) -> Validation:
    """The checks of a bundle's components as one, with each output named after its component."""
    checks: dict[tuple[str, str], Check] = {}
    diagnosis = None
    for name, part in parts.items():
        for check in part.checks:
            absorb(checks.setdefault((check.label, check.status), blank(check)), check, name)
        if diagnosis is None and part.diagnosis is not None:
            diagnosis = dataclasses.replace(
                part.diagnosis, message=f"In {name}: {part.diagnosis.message}"
            )
    passed = all(part.passed for part in parts.values())
    loosest = min(parts.values(), key=lambda part: part.floor_db)
    found = Validation(passed, loosest.floor_db, list(checks.values()), diagnosis, loosest.min_snr)
    for part in (part for part in parts.values() if part.max_kl is not None):
        found.max_kl, found.min_agreement = part.max_kl, part.min_agreement
    return found
