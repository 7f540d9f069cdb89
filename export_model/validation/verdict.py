"""From checks to a verdict, and from a failed verdict to an error."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from export_model.errors import ValidationError
from export_model.folder.cases import Case
from export_model.report import Check, Report, Validation
from export_model.validation.criteria import Criteria


def verdict(checks: list[Check], criteria: Criteria) -> Validation:
    return Validation(all(check.status != "failed" for check in checks), criteria.min_psnr, checks)


def failing_case(check: Check, cases: Sequence[Case]) -> Case:
    """The case on which the check did worst, or on which it stopped."""
    each = len(cases[0].expected)
    if check.worst is None or check.worst.passed:
        return cases[min(len(check.comparisons) // each, len(cases) - 1)]
    return cases[check.comparisons.index(check.worst) // each]


def failing_check(validation: Validation) -> Check:
    """The failure that says most about the graph itself."""
    failed = [check for check in validation.checks if check.status == "failed"]
    return min(failed, key=lambda check: (not check.emulated, check.offloaded))


def failure(report: Report, remedy: str) -> ValidationError:
    validation = report.validation
    assert validation is not None
    check = failing_check(validation)
    worst, what = check.worst, check.reason.rstrip(".")
    if not what and worst is not None:
        what = (
            f"'{worst.output}' {Criteria.from_report(report).shortfall(worst)}, on {worst.sample}"
        )
    cause = f"Validation failed on {check.label}: {what}."
    if validation.diagnosis is not None:
        cause += f"\nStage at fault: {validation.diagnosis.stage}. {validation.diagnosis.message}"
    return ValidationError(cause, remedy, report)


def merged(parts: Mapping[str, Validation]) -> Validation:
    """The checks of a bundle's components as one, with each output named after its component."""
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
