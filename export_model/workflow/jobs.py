"""The jobs that write an export, as the command line and the Python functions start them."""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from export_model.errors import InputError
from export_model.folder import layout
from export_model.folder.staging import Staging, staging
from export_model.kinds import FACTORY, FAMILIES, PIPELINE, PROGRAM, Request
from export_model.options import FP16_FLOOR_DB, Options
from export_model.passes import order
from export_model.report import Report
from export_model.sessions import opening
from export_model.validation import checks
from export_model.workflow.build import Build
from export_model.workflow.checking import remedy
from export_model.workflow.foreign import OnnxSubject, model_name
from export_model.workflow.subject import Progress, silent

if TYPE_CHECKING:
    from export_model.exporters.spec import Spec

StrPath = str | os.PathLike[str]


def default_output(model: str, kind: str, fp16: bool) -> Path:
    path = Path(model).expanduser()
    path = path.resolve() if path.is_dir() else path
    name = path.stem if path.is_file() else path.name
    parts = [re.sub(r"[^\w.-]+", "-", part).strip(".-") for part in (name, kind, "fp16" * fp16)]
    return Path("onnx") / "-".join(filter(None, parts))


def deliver(make: Callable[[Staging], Report], options: Options, output: StrPath) -> Report:
    """Check what can be checked at once, `make` the export, and put it in place if it is good."""
    order.check_skips(options.skip)
    for provider in options.providers:
        opening.require(provider)
    with staging(Path(output)) as stage:
        report = make(stage)
        report.folder = stage.keep_failed() if report.passed is False else stage.publish()
    if report.passed is False:
        advice = f"{remedy(report)} The failed files are in {report.folder}."
        raise checks.failure(report, advice)
    return report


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
    model, kind = request.model, request.kind
    if kind == FACTORY:
        model, _, kind = model.rpartition(":")
    output = output or default_output(model, "" if kind == PROGRAM else kind, options.fp16)
    if request.kind != PIPELINE:
        return export_spec(lambda: specify(request), options, output, progress, request.cache)

    def build(stage: Staging) -> Report:
        progress("Loading the pipeline")
        build_pipeline = torch_side("workflow.pipeline:build_pipeline")
        return build_pipeline(request, options, specify, stage, progress)

    return deliver(build, options, output)


def specify(request: Request) -> Spec:
    return torch_side(f"models.{FAMILIES[request.kind]}")(request)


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
    output = output or default_output(model_name(file), "optimized", options.fp16)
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
        if subject.rounding and options.min_psnr is None:
            chosen = dataclasses.replace(options, min_psnr=FP16_FLOOR_DB)
            subject.notes.append(
                f"The original is {subject.rounding}, so the floor is that of fp16."
            )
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
