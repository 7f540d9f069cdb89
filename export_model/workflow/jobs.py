"""The jobs that write an export, as the command line and the Python functions start them."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from export_model.errors import InputError, needing_all_packages
from export_model.folder import layout
from export_model.folder.reports import write_report
from export_model.folder.staging import Staging, staging
from export_model.kinds import FACTORY, PIPELINE, PROGRAM, TRANSFORMERS, Request
from export_model.options import Options
from export_model.precision.lookup import scheme_named
from export_model.progress import Progress, silent
from export_model.report import Report
from export_model.sessions.availability import require
from export_model.sessions.isolation import running_worker
from export_model.validation.verdict import failure
from export_model.workflow.build import Build
from export_model.workflow.bundle import build_bundle
from export_model.workflow.checking import remedy
from export_model.workflow.foreign import OnnxOriginal, model_name
from export_model.workflow.recipe import Recipe, check_skips
from export_model.workflow.whole_model import build_whole_model

if TYPE_CHECKING:
    from export_model.exporters.spec import CaptureSpec

StrPath = str | os.PathLike[str]


def default_output(model: str, kind: str, scheme: str | None) -> Path:
    path = Path(model).expanduser()
    path = path.resolve() if path.is_dir() else path
    name = path.stem if path.is_file() else path.name
    parts = [re.sub(r"[^\w.-]+", "-", part).strip(".-") for part in (name, kind, scheme or "")]
    return Path("onnx") / "-".join(filter(None, parts))


def deliver(make: Callable[[Staging], Report], recipe: Recipe, output: StrPath) -> Report:
    """Check what can be checked at once, `make` the export, and put it in place if it is good."""
    check_skips(recipe.options.skip)
    for provider in recipe.providers:
        require(provider)
    running_worker()
    with staging(Path(output)) as stage:
        report = make(stage)
        if recipe.options.max_weight_growth is not None and not _can_grow_weights(recipe):
            report.notes.append(
                f"--max-weight-growth had no effect: the {recipe.target.name} target never "
                "enlarges the weights."
            )
            write_report(stage.folder, report)
        report.folder = stage.keep_failed() if report.passed is False else stage.publish()
    if report.passed is False:
        raise failure(report, f"{remedy(report)} The failed files are in {report.folder}.")
    return report


def _can_grow_weights(recipe: Recipe) -> bool:
    return recipe.target.added_bytes(1 << 20, None) > 0


def export_spec(
    make: Callable[[], CaptureSpec],
    recipe: Recipe,
    output: StrPath,
    progress: Progress = silent,
    cache: bool = True,
) -> Report:
    def build(stage: Staging) -> Report:
        progress("Loading the model")
        with needing_all_packages():
            from export_model.exporters.original import TorchOriginal

        original = TorchOriginal(make(), cache)
        return Build(original, recipe, stage.folder, stage.scratch, progress).run()

    return deliver(build, recipe, output)


def export_request(
    request: Request, options: Options, output: StrPath | None, progress: Progress = silent
) -> Report:
    """The main job. torch is imported last, so that mistakes are told without that wait."""
    recipe = Recipe.from_options(options)
    request.static = recipe.target.static_shapes
    model, kind = request.model, request.kind
    if kind == FACTORY:
        model, _, kind = model.rpartition(":")
    kind = request.task or ("" if kind == PROGRAM else kind)
    output = output or default_output(model, kind, options.scheme)

    def make_spec() -> CaptureSpec:
        from export_model.models.lookup import specify

        return specify(request)

    def build_pipeline(stage: Staging) -> Report:
        progress("Loading the pipeline")
        with needing_all_packages():
            from export_model.models.pipeline_bundle import PipelineBundle

        return build_bundle(PipelineBundle(request), recipe, stage, progress)

    def build_task_model(stage: Staging) -> Report:
        progress("Loading the model")
        with needing_all_packages():
            from export_model.models.task_model import TaskModel

        return build_whole_model(TaskModel(request), recipe, stage, progress)

    if request.kind == TRANSFORMERS:
        return deliver(build_task_model, recipe, output)
    if request.kind == PIPELINE:
        return deliver(build_pipeline, recipe, output)
    return export_spec(make_spec, recipe, output, progress, request.cache)


def optimize_file(
    path: StrPath,
    options: Options,
    output: StrPath | None,
    sizes: Mapping[str, int],
    samples: Sequence[Any],
    progress: Progress = silent,
) -> Report:
    recipe, file = Recipe.from_options(options), Path(path).expanduser()
    file = file / layout.MODEL if (file / layout.MODEL).is_file() else file
    output = output or default_output(model_name(file), "optimized", options.scheme)
    if file.resolve().is_relative_to(Path(output).expanduser().resolve()):
        raise InputError(
            f"The output folder {output} holds the original, {file.name}.",
            "Choose another folder with -o.",
        )

    def build(stage: Staging) -> Report:
        progress("Loading the model")
        needs_samples = options.validate or recipe.scheme is not None
        original = OnnxOriginal(file, sizes, recipe.target.static_shapes, samples, needs_samples)
        chosen = recipe
        if original.rounding and options.min_psnr is None:
            chosen = dataclasses.replace(
                recipe, criteria=scheme_named("fp16").criteria.overridden(None, options.min_snr)
            )
            original.notes.append(
                f"The original is {original.rounding}, so it gets the lower floors."
            )
        try:
            return Build(original, chosen, stage.folder, stage.scratch, progress).run()
        finally:
            original.release()

    return deliver(build, recipe, output)
