"""`validate`, and what to tell the user when an export fails it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from export_model import progress
from export_model.data.cases import read_cases
from export_model.folder import layout
from export_model.folder.checksums import changed_files
from export_model.folder.reports import read_report
from export_model.options import Options
from export_model.precision.lookup import emulation_for, scheme_named
from export_model.providers.availability import require
from export_model.providers.lookup import provider_named
from export_model.report import Diagnosis, Report, Validation
from export_model.shapes.decoder import DecoderSpec
from export_model.targets.lookup import planned_for
from export_model.validation.checks import ProvidersToCheck, run_checks
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import TokenLimits
from export_model.validation.verdict import failure, merged
from export_model.workflow.diagnosis import diagnose_saved
from export_model.workflow.recipe import skippable_passes

_REMEDIES = {
    "capture": "Rewrite that step of the model, or fix its dynamic axes with --shape.",
    "precision": "Pin that module with --keep-fp32, lower the threshold, or export without {flag}.",
    "provider": "Try another --optimize-for, or another release of onnxruntime.",
    "model": "Give typical samples with --inputs, or lower --min-snr or --min-psnr.",
    "graph": "Export again.",
    "pipeline": "Please report this bug. To export without the check, pass --no-validate.",
}


def remedy(report: Report) -> str:
    diagnosis = report.validation.diagnosis if report.validation else None
    stage = diagnosis.stage if diagnosis else "graph"
    if (name := stage.removeprefix("pass ")) in skippable_passes():
        return f"Leave that pass out with --skip {name}, and please report this bug."
    return _REMEDIES.get(stage, "Please report this bug.").format(
        flag=f"--{report.scheme or 'fp16'}"
    )


def validate_folder(
    path: str | os.PathLike[str],
    providers: Sequence[str] | None = None,
    min_psnr: float | None = None,
    min_snr: float | None = None,
    **token_limits: Any,
) -> Report:
    """Check an export again from its saved references. The folder is only read."""
    folder = Path(path).expanduser()
    saved = read_report(folder)
    options = Options(providers=providers or (), min_psnr=min_psnr, min_snr=min_snr, **token_limits)
    if DecoderSpec.of(saved) is None:
        options.refuse_token_limits()
    criteria = _saved_criteria(saved).overridden(*options.limits)
    criteria = criteria.for_model(saved.kind, DecoderSpec.of(saved))
    asked = [provider_named(name) for name in options.providers]
    for provider in asked:
        require(provider)
    report = Report(
        saved.model,
        saved.kind,
        saved.fp16,
        saved.optimize_for,
        criteria.min_psnr,
        versions={},
        folder=folder,
        scheme=saved.scheme,
        min_snr=criteria.min_snr,
        min_channel_snr=criteria.min_channel_snr,
        axis_rules=saved.axis_rules,
        domain=saved.domain,
        source=saved.source,
    )
    to_check = ProvidersToCheck(asked, planned_for(saved), emulation_for)
    if saved.components:
        parts = {name: folder / name for name in saved.components}
        parts |= {"decoder": folder} if saved.inputs else {}
        results = {}
        for name, part in parts.items():
            with progress.component(name):
                results[name] = _check(part, criteria, to_check)
        report.validation = merged(results)
        whole = "text" if saved.inputs else "image"
        report.notes = [f"Each component was checked. The whole {whole} is checked only at export."]
        if not saved.inputs:
            _verify_files(report.validation, folder, saved)
    else:
        report.validation = _check(folder, criteria, to_check)
    if not saved.checksums:
        report.notes.append(
            "An earlier release wrote this export. It has no checksums, and no record of the "
            "sizes at which it holds. Export again to get both."
        )
    if not report.validation.passed:
        raise failure(report, remedy(report))
    return report


def _saved_criteria(saved: Report) -> Criteria:
    if (
        not saved.checksums
    ):  # from before SNR was judged: a default threshold means today's defaults
        for defaults in (Criteria(), scheme_named("fp16").criteria):
            if saved.floor_db == defaults.min_psnr:
                return defaults
    limits = None if saved.max_kl is None else TokenLimits(saved.max_kl, saved.min_agreement or 0)
    channels = saved.min_channel_snr or Criteria.min_channel_snr
    return Criteria(saved.floor_db, saved.min_snr, tokens=limits, min_channel_snr=channels)


def _check(folder: Path, criteria: Criteria, to_check: ProvidersToCheck) -> Validation:
    saved, file = read_report(folder), folder / layout.MODEL
    cases = read_cases(folder, saved)
    outcome = run_checks(file, cases, criteria, to_check)
    result = outcome.validation(range(len(cases)))
    if not result.passed:
        progress.stage("Diagnosing")
        worst = cases[outcome.worst(range(len(cases)))]
        result.diagnosis = diagnose_saved(
            file, result, worst, outcome.criteria, to_check.emulated.kernels
        )
    _verify_files(result, folder, saved)
    return result


def _verify_files(result: Validation, folder: Path, saved: Report) -> None:
    """A few samples reach only a part of the weights, so they cannot show that all are intact."""
    if changed := changed_files(folder, saved):
        fault = f"These files are missing, or do not match their checksums: {', '.join(changed)}."
        result.passed = False
        if result.diagnosis is None:
            result.diagnosis = Diagnosis("graph", fault)
        else:
            result.diagnosis.message += f" {fault}"
