"""Whole jobs, as the command line and the Python functions start them."""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from export_model import folder as layout
from export_model.errors import InputError
from export_model.kinds import FACTORY, FAMILIES, PIPELINE, PROGRAM, Request
from export_model.options import FP16_FLOOR_DB, PROVIDERS, Options, choice, listed
from export_model.passes import order
from export_model.report import Report, Validation
from export_model.runtime import sessions, validation
from export_model.workflow.build import Build
from export_model.workflow.foreign import OnnxSubject
from export_model.workflow.staging import Staging, staging
from export_model.workflow.subject import Progress

if TYPE_CHECKING:
    from export_model.exporters.spec import Spec

StrPath = str | os.PathLike[str]
_REMEDIES = {
    "capture": "Rewrite that step of the model, or fix its dynamic axes with --shape.",
    "precision": "Pin that module with --keep-fp32, lower --min-psnr, or export without --fp16.",
    "provider": "Try another --optimize-for, or another release of onnxruntime.",
    "graph": "Export again.",
}


def silent(stage: str) -> None:
    """A `Progress` that shows nothing."""


def default_output(model: str, kind: str, fp16: bool) -> Path:
    path = Path(model).expanduser()
    name = (
        path.resolve().stem if path.is_file() else (path.resolve() if path.exists() else path).name
    )
    parts = [re.sub(r"[^\w.-]+", "-", part).strip(".-") for part in (name, kind, "fp16" * fp16)]
    return Path("onnx") / "-".join(filter(None, parts))


def deliver(make: Callable[[Staging], Report], options: Options, output: StrPath) -> Report:
    """Check what can be checked at once, `make` the export, and put it in place if it is good."""
    order.check_skips(options.skip)
    for provider in options.providers:
        sessions.require(provider)
    with staging(Path(output)) as stage:
        report = make(stage)
        report.folder = stage.keep_failed() if report.passed is False else stage.publish()
    if report.passed is False:
        raise validation.failure(
            report, f"{_remedy(report)} The failed files are in {report.folder}."
        )
    return report


def _remedy(report: Report) -> str:
    stage = (
        report.validation.diagnosis.stage
        if report.validation and report.validation.diagnosis
        else "graph"
    )
    name = stage.removeprefix("pass ")
    bypass = (
        f"Leave that pass out with --skip {name}, and please"
        if name in order.SKIPPABLE
        else "Please"
    )
    return _REMEDIES.get(stage, f"{bypass} report this bug.")


def export_spec(
    make: Callable[[], Spec],
    options: Options,
    output: StrPath,
    progress: Progress = silent,
    cache: bool = True,
) -> Report:
    def build(stage: Staging) -> Report:
        progress("Loading the model")
        subject = torch_side("exporters.subject:TorchSubject")(make(), cache)
        return Build(subject, options, stage.folder, stage.scratch, progress).run()

    return deliver(build, options, output)


def export_request(
    request: Request, options: Options, output: StrPath | None, progress: Progress = silent
) -> Report:
    """The main job."""
    request.static = options.optimize_for == "coreml"
    model, kind = (
        request.model.rpartition(":")[::2]
        if request.kind == FACTORY
        else (request.model, request.kind)
    )
    output = output or default_output(model, "" if kind == PROGRAM else kind, options.fp16)
    if kind != PIPELINE:
        return export_spec(lambda: specify(request), options, output, progress, request.cache)

    def build(stage: Staging) -> Report:
        progress("Loading the pipeline")
        report: Report = torch_side("workflow.pipeline:build_pipeline")(
            request, options, specify, stage, progress
        )
        return report

    return deliver(build, options, output)


def specify(request: Request) -> Spec:
    spec: Spec = torch_side(f"models.{FAMILIES[request.kind]}")(request)
    return spec


def optimize_file(
    path: StrPath,
    options: Options,
    output: StrPath | None,
    sizes: Mapping[str, int],
    samples: Sequence[Any],
    progress: Progress = silent,
) -> Report:
    file = Path(path).expanduser()
    file = file / layout.MODEL if (file / layout.MODEL).is_file() else file
    output = output or default_output(
        str(file.parent if file.stem == "model" else file), "optimized", options.fp16
    )
    if file.resolve().is_relative_to(Path(output).expanduser().resolve()):
        raise InputError(
            f"The output folder {output} holds the original, {file.name}.",
            "Choose another folder with -o.",
        )

    def build(stage: Staging) -> Report:
        progress("Loading the model")
        subject = OnnxSubject(
            file, sizes, options.optimize_for == "coreml", samples, options.validate or options.fp16
        )
        chosen = options
        if subject.is_half and options.min_psnr is None:
            chosen = dataclasses.replace(options, min_psnr=FP16_FLOOR_DB)
            subject.notes.append("The original is already fp16, so the floor is that of fp16.")
        return Build(subject, chosen, stage.folder, stage.scratch, progress).run()

    return deliver(build, options, output)


def torch_side(reference: str) -> Callable[..., Any]:
    """Import "module:name" from the part of the package that needs torch."""
    module, _, name = reference.partition(":")
    try:
        return getattr(importlib.import_module(f"export_model.{module}"), name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This job needs the {error.name} package, which is not installed.",
            "Install export-model with all its dependencies.",
        ) from error


def validate_folder(
    path: StrPath,
    providers: Sequence[str] | None = None,
    min_psnr: float | None = None,
    progress: Progress = silent,
) -> Report:
    """Check an export again from its saved references. The folder is only read."""
    folder = Path(path).expanduser()
    saved = layout.read_report(folder)
    asked = [choice("provider", provider, PROVIDERS) for provider in listed(providers)]
    for provider in asked:
        sessions.require(provider)
    floor = Options(min_psnr=saved["floor_db"] if min_psnr is None else min_psnr).floor
    report = Report(
        saved["model"],
        saved["kind"],
        saved["fp16"],
        saved["optimize_for"],
        floor,
        {},
        folder=folder,
    )

    def check(part: Path) -> Validation:
        def announce(stage: str) -> None:
            progress(stage if part == folder else f"{part.name}: {stage}")

        cases, file = layout.read_cases(part, layout.read_report(part)), part / layout.MODEL
        result = validation.validate_file(file, cases, floor, asked, announce)
        if not result.passed:
            announce("Diagnosing")
            result.diagnosis = validation.diagnose_saved(file, result, cases)
        return result

    if saved.get("components"):
        report.validation = validation.merged(
            {name: check(folder / name) for name in saved["components"]}
        )
        report.notes.append(
            "Each component was checked. The whole picture is checked only at export."
        )
    else:
        report.validation = check(folder)
    if not report.validation.passed:
        raise validation.failure(report, _remedy(report))
    return report
