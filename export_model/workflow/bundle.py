"""Exporting a pipeline: each of its graphs in turn, and then an end-to-end parity check."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import logging
import math
import shutil
from pathlib import Path

from export_model import progress
from export_model.folder import layout
from export_model.folder.reports import write_report
from export_model.folder.staging import Staging
from export_model.models.bundle import Bundle
from export_model.report import Report
from export_model.report.notes import add_component_notes, add_note, collecting_notes
from export_model.validation.forecasts import worst_predictions
from export_model.validation.verdict import (
    add_components,
    merge,
    verdict,
    without_results,
)
from export_model.workflow.build import build_graph, new_report
from export_model.workflow.estimate import ModelSize, estimate_from_weights
from export_model.workflow.parity import check_parity
from export_model.workflow.recipe import Recipe
from export_model.workflow.steps import Destination

logger = logging.getLogger(__name__)

_MARGIN_DB = 4
"""How far above the threshold each of several graphs is quantized, since their errors add up."""
_MOST_REBUILDS = 2


def build_bundle(bundle: Bundle, recipe: Recipe, stage: Staging) -> Report:
    """Export all the graphs, and return the report, which may show a failure.

    If each graph passes in a lower precision and the whole pipeline does not, all are planned again
    with a wider margin.
    """
    if not bundle.generates_text:
        recipe.options.refuse_token_limits()
    has_several = _has_several_graphs(bundle)
    trades_accuracy = recipe.scheme is not None and recipe.scheme.trades_accuracy
    margin_db: float = _MARGIN_DB if trades_accuracy and has_several else 0
    for attempt in range(1 + (0 if recipe.scheme is None else _MOST_REBUILDS)):
        recipe = dataclasses.replace(recipe, margin_db=margin_db, allow_unmatched_pins=has_several)
        stage.clear()
        with collecting_notes() as notes:
            report, graphs_passed = _build_and_check(bundle, recipe, stage)
        # A pipeline's sessions are held in reference cycles, and keep the weights' files mapped.
        # Windows cannot rename or delete such a file's folder.
        gc.collect()
        shortfall_db = _shortfall_db(report, recipe) if graphs_passed else None
        if attempt:
            notes.append(
                f"The components' errors added up, so each was planned again, with a margin of "
                f"{margin_db:.0f} dB."
            )
        if shortfall_db is None:
            break
        logger.debug("Each graph passes, and the pipeline misses by %.1f dB", shortfall_db)
        margin_db += shortfall_db + _MARGIN_DB
    add_note(*notes)
    return report


def _has_several_graphs(bundle: Bundle) -> bool:
    return bundle.top_level is None or bool(bundle.components)


def _shortfall_db(report: Report, recipe: Recipe) -> float | None:
    """Return how far the pipeline misses its thresholds, up to 20 dB, or None if it passes."""
    checks = report.validation.checks if report.validation else []
    missed = [result for check in checks for result in check.comparisons if not result.passed]
    if not missed:
        return None
    return 10 * math.log10(min(max(recipe.criteria.error_ratio(missed), 1), 100))


def _build_and_check(bundle: Bundle, recipe: Recipe, stage: Staging) -> tuple[Report, bool]:
    """Return the report, and whether every graph passed on its own."""
    bundle.write_shared_files(stage.folder)
    weights = bundle.weight_bytes(), bundle.stored_weight_bytes()
    size = ModelSize(*weights, bundle.generates_text, _has_several_graphs(bundle))
    estimate_from_weights(size, recipe, stage.folder)
    reference = bundle.run_reference(recipe.scheme is not None, recipe.options.validate)
    report = _build_graphs(bundle, recipe, stage)
    if report.passed is not False:
        bundle.write_derived_files(report)
    bundle.fill_report(report)
    for name, component in report.components.items():
        add_component_notes(name, component.notes)
    is_pinned = any(map(_has_pins, (report, *report.components.values())))
    if recipe.options.keep_fp32 and report.components and not is_pinned:
        add_note("--keep-fp32 matched nothing in any component.")
    if not recipe.options.validate or report.passed is False:
        return report, False
    graphs = dict(report.components)
    if bundle.top_level is None:
        main = graphs[bundle.main_component].validation
        assert main is not None
        report.validation = verdict(list(map(without_results, main.checks)), recipe.criteria)
    else:
        graphs[bundle.top_level] = report
    assert report.validation is not None
    if reference is not None:
        if bundle.top_level is not None:
            write_report(stage.folder, report)  # loading the top-level graph reads it
        check_parity(bundle, reference, report.validation, recipe)
        bundle.fill_report(report)
    if report.components:
        add_components(report.validation, report.components)
        report.forecasts = worst_predictions(graphs)
    return report, True


def _build_graphs(bundle: Bundle, recipe: Recipe, stage: Staging) -> Report:
    """Build the components and then the top-level graph. It stops at the first that fails."""
    components = _build_components(bundle, recipe, stage)
    failed = {name: x.validation for name, x in components.items() if x.validation and not x.passed}
    if failed or bundle.top_level is None:
        report = new_report(bundle.name, bundle.kind, recipe)
        report.source, report.validation = bundle.provenance, merge(failed) if failed else None
    else:
        if layout.VISION in components:  # their thresholds are far stricter than a decoder's
            recipe = dataclasses.replace(recipe, margin_db=max(recipe.margin_db - _MARGIN_DB, 0))
        shared = stage.folder / next(iter(components)) / layout.MODEL if components else None
        with progress.component(bundle.top_level) if components else contextlib.nullcontext():
            destination = Destination(stage.folder, stage.scratch, shared)
            report = build_graph(bundle.open(bundle.top_level), recipe, destination)
    report.components = components
    return report


def _build_components(bundle: Bundle, recipe: Recipe, stage: Staging) -> dict[str, Report]:
    """Export each component to its subfolder. One whose capture is wrong is split, if it can be."""
    built: dict[str, Report] = {}
    while name := next((name for name in bundle.components if name not in built), None):
        built[name] = _build_component(bundle, name, recipe, stage)
        validation = built[name].validation
        if validation is None or validation.passed:
            continue
        is_capture = validation.diagnosis is not None and validation.diagnosis.stage == "capture"
        if not (is_capture and bundle.split_component(name)):
            break
        logger.debug("Splitting %s into submodules, since its graph is wrong at some shapes", name)
        for replaced in built.keys() - bundle.components:
            del built[replaced]
            shutil.rmtree(stage.folder / replaced)
    return built


def _build_component(bundle: Bundle, name: str, recipe: Recipe, stage: Staging) -> Report:
    folder = stage.folder / name
    folder.mkdir()
    with progress.component(name), collecting_notes() as notes:
        progress.stage("Loading")
        report = build_graph(bundle.open(name), recipe, Destination(folder, stage.scratch))
    report.notes = notes
    write_report(folder, report)
    _empty(stage.scratch)
    return report


def _empty(scratch: Path) -> None:
    try:
        shutil.rmtree(scratch)
    except PermissionError as error:  # on Windows, while an unused graph still maps its weights
        logger.debug("Collecting garbage, since %s", error)
        gc.collect()
        shutil.rmtree(scratch)
    scratch.mkdir()


def _has_pins(report: Report) -> bool:
    regions = report.precision.regions if report.precision else []
    return any(region.kind == "pinned" for region in regions)
