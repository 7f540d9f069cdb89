"""Validating a saved export again, and the remedy for a failed validation."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from export_model import progress, remote_code
from export_model.data.cases import read_cases
from export_model.errors import InputError
from export_model.folder import layout
from export_model.folder.checksums import changed_files
from export_model.folder.reports import read_report
from export_model.options import Options
from export_model.precision.lookup import emulation_for
from export_model.providers.availability import require
from export_model.providers.lookup import provider_named
from export_model.report import Diagnosis, Report, Validation
from export_model.report.notes import add_note, collecting_notes
from export_model.report.upgrade import upgrade_thresholds
from export_model.shapes.decoder import DecoderSpec
from export_model.targets.lookup import default_provider, planned_for
from export_model.validation.checks import ProvidersToCheck, run_checks
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import TokenLimits
from export_model.validation.pooled import note_users_threshold
from export_model.validation.verdict import merge, validation_error
from export_model.workflow.diagnosis import diagnose_saved
from export_model.workflow.recipe import skippable_passes

_REMEDIES = {
    "capture": "Rewrite that step of the model, or fix its dynamic axes with --shape.",
    "precision": "Exclude that module with --keep-fp32, lower the threshold, or export in fp32.",
    "provider": "Try another --optimize-for, or another release of that runtime.",
    "model": "Give typical samples with --inputs, or lower --min-snr or --min-psnr.",
    "graph": "Export again.",
    "references": "Compare with the module itself, with --inputs and --model.",
    "domain": "Leave such items out, or export again with sizes and samples that cover them.",
    "pipeline": "Please report this bug. To export without the check, pass --no-validate.",
}


def blamed_pass(report: Report) -> str:
    """Return the name of the pass that the diagnosis blames, or "" if it blames none."""
    diagnosis = report.validation.diagnosis if report.validation else None
    return "" if diagnosis is None else diagnosis.stage.partition("pass ")[2]


def remedy(report: Report) -> str:
    """Say what the user can do about the stage that the diagnosis blames."""
    diagnosis = report.validation.diagnosis if report.validation else None
    if diagnosis is None and report.validation and report.validation.items:
        return "Export again with this data in --inputs, or lower the threshold."
    stage = diagnosis.stage if diagnosis else "graph"
    if stage == "capture" and report.kind == "onnx":  # the file is its own reference
        return "Please report this bug: we misread the file. --shape may avoid it."
    pass_name = blamed_pass(report)
    if pass_name in skippable_passes():
        return f"Leave that pass out with --skip {pass_name}, and please report this bug."
    return _REMEDIES.get(stage, "Please report this bug.")


def validate_folder(
    folder: Path,
    options: Options,
    samples: object = None,
    trust_remote_code: bool = False,
    **source: Any,
) -> Report:
    """Compare an export with its saved reference outputs. The folder is only read.

    With `samples`, compare it with its source model on those. `source` has the fields of
    `SourceLocation`.
    """
    if samples is None and any(value not in (None, [], ()) for value in source.values()):
        raise InputError(
            "--model, --lora and --config name the source model, which only --inputs needs.",
            "Add --inputs, or drop them.",
        )
    if trust_remote_code and samples is not None and source.get("model") is None:
        raise InputError(
            "--trust-remote-code needs --model, since a report must not choose whose code runs.",
            "Give the checkpoint that you trust with --model.",
        )
    with collecting_notes() as notes, remote_code.trusting(trust_remote_code):
        saved = upgrade_thresholds(read_report(folder))
        criteria = saved_criteria(saved, options)
        providers = [provider_named(name) for name in options.providers]
        for provider in providers:
            require(provider)
        own = default_provider(saved.optimize_for)
        named = own if own.is_opt_in else None
        to_check = ProvidersToCheck(providers, planned_for(saved), emulation_for, named)
        if samples is not None:
            validation = _validate_on_data(folder, saved, samples, source, criteria, to_check)
        elif saved.components:
            validation = _validate_bundle(folder, saved, criteria, to_check)
        else:
            validation = _validate_graph(folder, criteria, to_check)
        add_note(*validation.notes)
    if validation.passed and saved.passed is False:
        # The saved samples leave out value probes, end-to-end checks and graphs never written.
        validation.passed = False
        passing = "The saved samples" if samples is None else "These items"
        validation.diagnosis = Diagnosis(
            "graph", f"{passing} pass, but this export failed its own, fuller validation."
        )
    report = Report(
        saved.model,
        saved.kind,
        saved.fp16,
        saved.optimize_for,
        criteria.min_psnr,
        versions={},
        folder=folder,
        scheme=saved.scheme,
        follows_rounding=saved.follows_rounding,
        min_snr=criteria.min_snr,
        min_channel_snr=criteria.min_channel_snr,
        allowances_db=dict(criteria.allowances_db),
        axis_rules=saved.axis_rules,
        domain=saved.domain,
        source=saved.source,
        validation=validation,
        notes=notes,
    )
    if not validation.passed:
        raise validation_error(report, remedy(report))
    return report


def saved_criteria(saved: Report, options: Options) -> Criteria:
    """Return the criteria that the export was saved with, overridden by the user's."""
    decoder = DecoderSpec.of(saved)
    if decoder is None:
        options.refuse_token_limits()
    assert saved.min_channel_snr is not None
    limits = None if saved.max_kl is None else TokenLimits(saved.max_kl, saved.min_agreement or 0)
    criteria = Criteria(
        saved.floor_db,
        saved.min_snr,
        tokens=limits,
        min_channel_snr=saved.min_channel_snr,
        allowances_db=saved.allowances_db,
    )
    criteria = criteria.overridden(*options.limits)
    if saved.allowances_db and not criteria.allowances_db:
        note_users_threshold(saved.allowances_db)
    return criteria.for_model(saved.kind, decoder)


def _validate_on_data(
    folder: Path,
    saved: Report,
    samples: object,
    source: dict[str, Any],
    criteria: Criteria,
    to_check: ProvidersToCheck,
) -> Validation:
    from export_model.workflow.user_data.comparison import compare_on_items
    from export_model.workflow.user_data.source import SourceLocation

    result = compare_on_items(folder, saved, samples, SourceLocation(**source), criteria, to_check)
    if layout.ENCODER in saved.components:
        _verify_checksums(result, folder / layout.ENCODER, read_report(folder / layout.ENCODER))
    _verify_checksums(result, folder, saved)
    if (
        not result.passed
        and not result.diagnosis
        and all(x.status != "failed" for x in result.checks)
    ):
        first = result.items[0]
        message = f"{first.location} is outside the export's domain. {first.reason}"
        result.diagnosis = Diagnosis("domain", message)
    return result


def _validate_bundle(
    folder: Path, saved: Report, criteria: Criteria, to_check: ProvidersToCheck
) -> Validation:
    add_note("Each component was validated. The whole pipeline is validated only at export.")
    graph_folders = {name: folder / name for name in saved.components}
    if saved.inputs:
        graph_folders["decoder"] = folder
    results = {}
    for name, graph_folder in graph_folders.items():
        with progress.component(name):
            results[name] = _validate_graph(graph_folder, criteria, to_check)
    validation = merge(results)
    if not saved.inputs:
        _verify_checksums(validation, folder, saved)
    return validation


def _validate_graph(folder: Path, criteria: Criteria, to_check: ProvidersToCheck) -> Validation:
    saved, file = read_report(folder), folder / layout.MODEL
    cases = read_cases(folder, saved)
    outcome = run_checks(file, cases, criteria, to_check)
    result = outcome.validation(cases)
    if not result.passed:
        progress.stage("Diagnosing")
        worst, kernels = outcome.worst(cases), to_check.emulated.kernels
        result.diagnosis = diagnose_saved(file, result, worst, outcome.criteria, kernels)
        if saved.follows_rounding and not changed_files(folder, saved):
            result.diagnosis = Diagnosis(
                "references",
                "The model is quantized, and the saved references round ties as the CPU did at "
                "export. They cannot tell a fault from a tie that goes the other way here.",
            )
    _verify_checksums(result, folder, saved)
    return result


def _verify_checksums(result: Validation, folder: Path, saved: Report) -> None:
    """Fail `result` if a file has changed. A few samples do not exercise all the weights."""
    changed = changed_files(folder, saved)
    if not changed:
        return
    fault = f"These files are missing, or do not match their checksums: {', '.join(changed)}."
    result.passed = False
    if result.diagnosis is None:
        result.diagnosis = Diagnosis("graph", fault)
    else:
        result.diagnosis.message += f" {fault}"
