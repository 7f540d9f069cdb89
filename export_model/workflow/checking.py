"""`validate`, and what to tell the user when an export fails it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from export_model.folder import layout
from export_model.folder.cases import read_cases
from export_model.folder.reports import read_report
from export_model.options import Options
from export_model.passes import order
from export_model.report import Report, Validation
from export_model.sessions import opening
from export_model.validation import checks
from export_model.workflow.subject import Progress, about, silent

_REMEDIES = {
    "capture": "Rewrite that step of the model, or fix its dynamic axes with --shape.",
    "precision": "Pin that module with --keep-fp32, lower --min-psnr, or export without --fp16.",
    "provider": "Try another --optimize-for, or another release of onnxruntime.",
    "model": "Give typical samples with --inputs, or lower --min-psnr.",
    "graph": "Export again.",
}


def remedy(report: Report) -> str:
    diagnosis = report.validation.diagnosis if report.validation else None
    stage = diagnosis.stage if diagnosis else "graph"
    if (name := stage.removeprefix("pass ")) in order.SKIPPABLE:
        return f"Leave that pass out with --skip {name}, and please report this bug."
    return _REMEDIES.get(stage, "Please report this bug.")


def validate_folder(
    path: str | os.PathLike[str],
    providers: Sequence[str] | None = None,
    min_psnr: float | None = None,
    progress: Progress = silent,
) -> Report:
    """Check an export again from its saved references. The folder is only read."""
    folder = Path(path).expanduser()
    saved = read_report(folder)
    options = Options(
        providers=providers or (), min_psnr=saved["floor_db"] if min_psnr is None else min_psnr
    )
    for provider in options.providers:
        opening.require(provider)
    facts = {key: saved[key] for key in ("model", "kind", "fp16", "optimize_for")}
    report = Report(**facts, floor_db=options.floor, versions={}, folder=folder)
    if names := saved.get("components"):
        parts = {name: _check(folder / name, options, about(name, progress)) for name in names}
        report.validation = checks.merged(parts)
        report.notes = ["Each component was checked. The whole picture is checked only at export."]
    else:
        report.validation = _check(folder, options, progress)
    if not report.validation.passed:
        raise checks.failure(report, remedy(report))
    return report


def _check(folder: Path, options: Options, progress: Progress) -> Validation:
    cases, file = read_cases(folder, read_report(folder)), folder / layout.MODEL
    result = checks.validate_file(file, cases, options.floor, options.providers, progress)
    if not result.passed:
        progress("Diagnosing")
        result.diagnosis = checks.diagnose_saved(file, result, cases)
    return result
