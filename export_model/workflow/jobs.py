"""The jobs that write an export, as the command line and the Python functions start them."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from export_model import progress, remote_code
from export_model.errors import InputError, PassFailedError, needing_all_packages, require_packages
from export_model.execution.blocks import spilling_to
from export_model.execution.heap import collecting_garbage_rarely, existing_objects_frozen
from export_model.execution.isolation import running_worker
from export_model.exporters.onnx_source import load_onnx_source, model_name
from export_model.folder import caches, layout
from export_model.folder.reports import write_report
from export_model.folder.staging import Staging, staging
from export_model.kinds import FACTORY, PIPELINE, PROGRAM, TRANSFORMERS, Request
from export_model.options import Options
from export_model.precision.lookup import scheme_named
from export_model.providers.availability import require
from export_model.report import Report
from export_model.report.notes import add_note, collecting_notes
from export_model.validation.source import SourceModel
from export_model.validation.verdict import validation_error
from export_model.workflow.build import build_graph
from export_model.workflow.bundle import build_bundle
from export_model.workflow.estimate import ModelSize, estimate_from_weights
from export_model.workflow.recipe import Recipe, check_skips, skippable_passes
from export_model.workflow.revalidation import blamed_pass, remedy
from export_model.workflow.steps import Destination

if TYPE_CHECKING:
    from export_model.exporters.spec import CaptureSpec

logger = logging.getLogger(__name__)
StrPath = str | os.PathLike[str]


def default_output(model: str, kind: str, scheme: str | None) -> Path:
    """Name the output folder after the model, its kind and its precision."""
    path = Path(model).expanduser()
    path = path.resolve() if path.is_dir() else path
    name = path.stem if path.is_file() else path.name
    parts = [re.sub(r"[^\w.-]+", "-", part).strip(".-") for part in (name, kind, scheme or "")]
    return Path("onnx") / "-".join(filter(None, parts))


def run_job(
    build: Callable[[Staging], Report],
    recipe: Recipe,
    output: StrPath,
    samples: Sequence[object] = (),
) -> Report:
    """Run `build` in a staging folder, and move the export to `output` if it passes.

    An export that fails is kept beside `output`, and raises `ValidationError`. `samples` are
    those that the user gave.
    """
    check_skips(recipe.options.skip)
    if recipe.options.cache:
        caches.size_limit()  # a mistake in it is told before the model is loaded
    for provider in recipe.providers:
        require(provider)
    if recipe.provider.is_opt_in and recipe.options.validate and not recipe.providers:
        require(recipe.provider)
    running_worker()
    with (
        staging(Path(output)) as stage,
        spilling_to(stage.scratch),
        collecting_notes() as notes,
        collecting_garbage_rarely(),
    ):
        progress.stage("Loading the model")
        report = build(stage)
        if recipe.options.max_weight_growth is not None and not recipe.can_grow_weights:
            add_note(
                f"--max-weight-growth had no effect: the {recipe.target.name} target never "
                "enlarges the weights."
            )
        if samples:
            add_note(_users_data_note(report))
        report.notes = notes
        write_report(stage.folder, report)
        report.folder = stage.keep_failed() if report.passed is False else stage.publish()
    if report.passed is False:
        raise validation_error(report, f"{remedy(report)} The failed files are in {report.folder}.")
    return report


def _users_data_note(report: Report) -> str:
    package = ", as 'export-model package' does" if report.kind == TRANSFORMERS else ""
    return (
        f"Your samples can be recovered from {layout.REFERENCES}/, and the reports may show them. "
        f"To share the model without them, leave out every {layout.REFERENCES}/, {layout.REPORT} "
        f"and {layout.PAGE}{package}."
    )


def _build_single(source: SourceModel, recipe: Recipe, stage: Staging) -> Report:
    recipe.options.refuse_token_limits()
    size = ModelSize(source.weight_bytes(), source.stored_weight_bytes())
    estimate_from_weights(size, recipe, stage.folder)
    return build_graph(source, recipe, Destination(stage.folder, stage.scratch))


def export_spec(
    specify: Callable[[], CaptureSpec],
    recipe: Recipe,
    output: StrPath,
    samples: Sequence[object] = (),
) -> Report:
    """Export the one PyTorch module that `specify` loads."""

    def build(stage: Staging) -> Report:
        with needing_all_packages():
            from export_model.exporters.torch_source import TorchSource

        source = TorchSource(specify(), recipe.options.cache, recipe.options.outputs)
        return _build_single(source, recipe, stage)

    return run_job(build, recipe, output, samples)


def export_request(request: Request, options: Options, output: StrPath | None) -> Report:
    """Export a checkpoint or a file. torch is imported last, so that mistakes are told at once."""
    require_packages("torch", "onnxscript", "networkx")
    recipe = Recipe.from_options(options)
    request.static, request.cache = recipe.target.static_shapes, options.cache
    if options.outputs and request.kind == PIPELINE:
        raise InputError(
            "--outputs chooses among one graph's outputs, and a pipeline has several graphs, whose "
            "outputs it reads itself.",
            "Drop it, or export one component, such as diffusers-text-encoder.",
        )
    model, kind = request.model, request.kind
    if kind == FACTORY:
        model, _, kind = model.rpartition(":")
    kind = request.task or ("" if kind == PROGRAM else kind)
    output = output or default_output(model, kind, options.scheme)

    def specify() -> CaptureSpec:
        from export_model.models import lookup

        return lookup.specify(request)

    def build_diffusers(stage: Staging) -> Report:
        with needing_all_packages():
            from export_model.models.diffusers.bundle import DiffusersBundle
            from export_model.models.diffusers.pipeline import open_pipeline_checkpoint

        with existing_objects_frozen():
            return build_bundle(DiffusersBundle(open_pipeline_checkpoint(request)), recipe, stage)

    def build_transformers(stage: Staging) -> Report:
        with needing_all_packages():
            from export_model.models.transformers.bundle import load_bundle

        with existing_objects_frozen(), remote_code.trusting(request.trust_remote_code):
            return build_bundle(
                load_bundle(request, recipe.provider, options.outputs), recipe, stage
            )

    if request.kind == TRANSFORMERS:
        return run_job(build_transformers, recipe, output, request.samples)
    if request.kind == PIPELINE:
        return run_job(build_diffusers, recipe, output, request.samples)
    return export_spec(specify, recipe, output, request.samples)


def optimize_file(
    path: StrPath,
    options: Options,
    output: StrPath | None,
    sizes: Mapping[str, int],
    samples: Sequence[object],
) -> Report:
    """Optimize an ONNX file from any exporter. `sizes` fixes some of its dynamic axes."""
    require_packages("onnxscript", "networkx")
    recipe, file = Recipe.from_options(options), Path(path).expanduser()
    file = file / layout.MODEL if (file / layout.MODEL).is_file() else file
    output = output or default_output(model_name(file), "optimized", options.scheme)
    if file.resolve().is_relative_to(Path(output).expanduser().resolve()):
        raise InputError(
            f"The output folder {output} holds the original, {file.name}.",
            "Choose another folder with -o.",
        )

    def build(recipe: Recipe, stage: Staging) -> Report:
        needs_samples = options.validate or recipe.scheme is not None
        static = recipe.target.static_shapes
        source = load_onnx_source(
            file, stage.scratch, sizes, static, samples, needs_samples, options.outputs
        )
        criteria = recipe.criteria
        if source.rounding and options.min_psnr is None:
            criteria = scheme_named("fp16").criteria.overridden(None, options.min_snr)
            add_note(f"The original is {source.rounding}, so it gets the lower thresholds.")
        try:
            return _build_single(source, dataclasses.replace(recipe, criteria=criteria), stage)
        finally:
            source.release()

    return run_job(
        lambda stage: _without_faulty_passes(build, recipe, stage), recipe, output, samples
    )


def _without_faulty_passes(
    build: Callable[[Recipe, Staging], Report], recipe: Recipe, stage: Staging
) -> Report:
    """Build again without each pass that fails on this graph, if the graph can do without it."""
    while True:
        with collecting_notes() as notes:
            try:
                outcome: Report | PassFailedError = build(recipe, stage)
            except PassFailedError as error:
                logger.debug("A pass failed", exc_info=True)
                outcome = error
        name = outcome.name if isinstance(outcome, PassFailedError) else blamed_pass(outcome)
        if name not in skippable_passes() or name in recipe.options.skip:
            break
        fault = "failed on" if isinstance(outcome, PassFailedError) else "changed the results of"
        add_note(f"Pass '{name}' {fault} this graph, so it was left out. Please report this bug.")
        options = dataclasses.replace(recipe.options, skip=(*recipe.options.skip, name))
        recipe = dataclasses.replace(recipe, options=options)
        stage.clear()
    if isinstance(outcome, PassFailedError):
        raise outcome
    add_note(*notes)
    return outcome
