"""Several graphs that work together: export each in turn, then check them end to end."""

from __future__ import annotations

import functools
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from export_model.folder.reports import write_report
from export_model.folder.staging import Staging, require_space
from export_model.logs import ExportWarning
from export_model.progress import Progress, about
from export_model.report import Diagnosis, Report, Source, Validation
from export_model.runtime.model import Model
from export_model.samples.arrays import Arrays
from export_model.sessions import SessionError
from export_model.validation.verdict import absorb, blank, merged, verdict
from export_model.workflow.build import Build
from export_model.workflow.forecasting import weakest
from export_model.workflow.original import Original
from export_model.workflow.recipe import Recipe
from export_model.workflow.reporting import new_report


class Bundle(Protocol):
    """Its methods are first called in the order in which they stand here."""

    name: str
    kind: str
    notes: list[str]
    source: Source | None
    components: list[str]
    """Each is exported to a subfolder of this name."""
    main_component: str
    """The whole is checked in each way that this one was."""
    activity: str
    """What a run does, for the progress line: "Drawing"."""
    run_label: str
    """Which run is compared, for the report. `run_original` may set it."""
    natural_shapes: dict[str, list[int]]
    """Of that run, for the report. `run_original` may set it."""

    def write_shared_files(self, folder: Path) -> None:
        """What lies beside the components, such as tokenizers and schedulers."""

    def weight_bytes(self) -> int: ...

    def run_original(self, calibrating: bool, progress: Progress) -> Arrays:
        """The outputs of one whole run. If `calibrating`, the components need samples for that."""

    def open(self, component: str) -> Original: ...

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        """The same run, on the exported components."""

    def illustrate(self, outputs: Arrays, exported: bool) -> None:
        """Save a run's outputs for the page, if they can be shown."""


def build_bundle(bundle: Bundle, recipe: Recipe, stage: Staging, progress: Progress) -> Report:
    """It stops at the first component that fails, and returns the report either way."""
    folder = stage.folder
    bundle.write_shared_files(folder)
    require_space(folder, recipe.disk_needed(bundle.weight_bytes()))
    report = new_report(bundle.name, bundle.kind, recipe)
    report.notes += bundle.notes
    report.source = bundle.source
    expected = bundle.run_original(recipe.scheme is not None, progress)
    report.natural_shapes = bundle.natural_shapes
    for name in bundle.components:
        part = _build_component(bundle, name, recipe, stage, about(name, progress))
        report.components[name] = part
        report.notes += [f"{name}: {note}" for note in part.notes]
        if part.validation is not None and not part.validation.passed:
            report.validation = merged({name: part.validation})
            break
    if recipe.options.keep_fp32 and not any(map(_has_pins, report.components.values())):
        report.notes.append("--keep-fp32 matched nothing in any component.")
    bundle.illustrate(expected, exported=False)
    if recipe.options.validate and report.validation is None:
        main = report.components[bundle.main_component].validation
        assert main is not None
        report.validation = _validate_whole(bundle, main, expected, recipe, progress)
        _add_components(report.validation, report.components)
        report.forecasts = weakest(report.components.items())
    write_report(folder, report)
    return report


def _build_component(
    bundle: Bundle, name: str, recipe: Recipe, stage: Staging, progress: Progress
) -> Report:
    progress("Loading")
    original, folder = bundle.open(name), stage.folder / name
    folder.mkdir()
    report = Build(
        original, recipe, folder, stage.scratch, progress, allow_unmatched_pins=True
    ).run()
    shutil.rmtree(stage.scratch)
    stage.scratch.mkdir()
    return report


def _add_components(whole: Validation, components: Mapping[str, Report]) -> None:
    """So that the verdict has the lowest figure, and every fallback, of any part."""
    running = [check for check in whole.checks if check.status != "not run"]
    for name, part in components.items():
        for check in part.validation.checks if part.validation else ():
            alike = [each for each in running if each.provider == check.provider]
            for home in [each for each in alike if each.emulated == check.emulated][:1] or alike[
                :1
            ]:
                absorb(home, check, name, worst_only=True)


def _has_pins(part: Report) -> bool:
    regions = part.precision.regions if part.precision else []
    return any(region.kind == "pinned" for region in regions)


def _validate_whole(
    bundle: Bundle, main: Validation, expected: Arrays, recipe: Recipe, progress: Progress
) -> Validation:
    checks = [blank(check) for check in main.checks]
    failed_before = False
    for check in checks:
        if check.status == "not run":
            continue
        progress(f"{bundle.activity} on {check.label}")
        emulate = check.kernels_of or check.emulated
        opener = functools.partial(Model, provider=check.provider, emulate=emulate)
        try:
            with warnings.catch_warnings(action="ignore", category=ExportWarning):
                outputs = bundle.run_export(opener)  # the check's label says how it is run
        except SessionError as error:
            check.status, check.reason = "failed", error.cause
        else:
            criteria = recipe.criteria.raised(check.margin_db)
            check.comparisons = criteria.compare_all(outputs, expected, bundle.run_label)
            passed = check.comparisons and all(each.passed for each in check.comparisons)
            check.status = "passed" if passed else "failed"
            if not failed_before:  # the page shows the first failure, if there is one
                bundle.illustrate(outputs, exported=True)
        failed_before |= check.status == "failed"
    validation = verdict(checks, recipe.criteria)
    if not validation.passed:
        validation.diagnosis = Diagnosis(
            "provider" if recipe.scheme is None else "precision",
            "Each component passes alone, but their errors add up over the steps.",
        )
    return validation
