"""A transformers model's export: its graphs, and then one real input through its whole pipeline."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from typing import TYPE_CHECKING

from export_model.errors import ExportError
from export_model.folder import layout
from export_model.folder.reports import write_report
from export_model.folder.staging import Staging
from export_model.logs import ExportWarning
from export_model.progress import Progress, about
from export_model.report import Diagnosis, Example, Report, Validation
from export_model.runtime.model import Model
from export_model.targets.lookup import default_provider, host
from export_model.validation.output_kinds import Kind
from export_model.validation.verdict import merged
from export_model.workflow import bundle
from export_model.workflow.build import Build
from export_model.workflow.forecasting import weakest
from export_model.workflow.recipe import Recipe
from export_model.workflow.reporting import new_report

if TYPE_CHECKING:
    from export_model.models.task_model import TaskModel
    from export_model.pipelines.rehearsal import Rehearsal


def build_whole_model(
    model: TaskModel, recipe: Recipe, stage: Staging, progress: Progress
) -> Report:
    """The main graph is at the top of the folder. An encoder that feeds it has a subfolder."""
    seeds = itertools.count()

    def attempt(recipe: Recipe) -> tuple[Report, bool]:
        stage.clear()
        rehearsal = None
        if recipe.options.validate:
            progress("Running the PyTorch pipeline")
            rehearsal = model.rehearse(next(seeds))
        report = _build_graphs(model, recipe, stage, progress)
        report.task, graphs_passed = model.task, bool(report.passed)
        if report.validation is not None and graphs_passed and rehearsal is not None:
            write_report(stage.folder, report)  # the pipeline is opened as users open it
            report.example = _rehearse(model, rehearsal, report.validation, recipe, stage, progress)
        return report, graphs_passed

    report = bundle.with_room_to_add_up(attempt, recipe, several=model.has_encoder)
    write_report(stage.folder, report)
    return report


def _build_graphs(model: TaskModel, recipe: Recipe, stage: Staging, progress: Progress) -> Report:
    provider = host() if recipe.target.runs_anywhere else default_provider(recipe.target.name)
    if not model.has_encoder:
        return Build(model.open(provider), recipe, stage.folder, stage.scratch, progress).run()
    name = layout.ENCODER
    part = bundle.build_component(model.open_encoder(), name, recipe, stage, about(name, progress))
    if part.validation is not None and not part.validation.passed:
        report = new_report(part.model, part.kind, recipe)
        report.validation = merged({name: part.validation})
    else:
        report = Build(
            model.open(provider),
            recipe,
            stage.folder,
            stage.scratch,
            about("decoder", progress),
            allow_unmatched_pins=True,
            lender=stage.folder / name / layout.MODEL,
        ).run()
        if report.validation is not None and report.validation.passed:
            bundle.add_components(report.validation, {name: part})
            report.forecasts = weakest([(name, part), ("decoder", report)])
    report.components[name] = part
    report.notes += [f"{name}: {note}" for note in part.notes if note not in report.notes]
    if recipe.options.keep_fp32 and not any(map(bundle.has_pins, (part, report))):
        report.notes.append("--keep-fp32 matched nothing in any component.")
    return report


def _rehearse(
    model: TaskModel,
    rehearsal: Rehearsal,
    validation: Validation,
    recipe: Recipe,
    stage: Staging,
    progress: Progress,
) -> Example:
    """Adds to the checks. One that ends in a single pass has judged this input already."""
    example = Example(rehearsal.description, rehearsal.answer, "")
    kind = Kind.LOGITS if recipe.criteria.tokens is None else Kind.NEXT_TOKENS
    criteria = dataclasses.replace(recipe.criteria, kinds={"logits": kind})
    running = [check for check in validation.checks if check.status != "not run"]
    for check in running if model.writes else running[:1]:
        progress(f"Running the pipeline on {check.label}")
        emulate = check.kernels_of or check.emulated
        opener = functools.partial(Model, provider=check.provider, emulate=emulate)
        try:
            with warnings.catch_warnings(action="ignore", category=ExportWarning):
                pipeline = model.pipeline(stage.folder, opener)
            outputs = rehearsal.repeat(pipeline)
            example.exported = example.exported or rehearsal.answer_of(pipeline)
        except ExportError as error:
            check.reason = error.cause
            validation.diagnosis = Diagnosis("pipeline", "The graph alone passes.")
        else:
            found = criteria.raised(check.margin_db).compare_all(
                outputs, rehearsal.expected, "each step of a generated text"
            )
            check.comparisons += [dataclasses.replace(x, output="generated text") for x in found]
        if check.reason or not all(each.passed for each in check.comparisons):
            check.status, validation.passed = "failed", False
    if not validation.passed and validation.diagnosis is None:
        validation.diagnosis = Diagnosis(
            "pipeline" if recipe.scheme is None else "precision",
            "Each step passes alone, but not a whole text.",
        )
    return example
