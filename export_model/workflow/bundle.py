"""Several graphs that work together: export each in turn, then check them end to end."""

from __future__ import annotations

import dataclasses
import functools
import gc
import math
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
from export_model.validation.criteria import Criteria
from export_model.validation.verdict import absorb, blank, merged, verdict
from export_model.workflow.build import Build
from export_model.workflow.forecasting import weakest
from export_model.workflow.original import Original
from export_model.workflow.recipe import Recipe
from export_model.workflow.reporting import new_report

_SPARE_DB = 4
"""How far above the floor each component aims at first, since their errors add up."""
_MOST_REBUILDS = 2


class Bundle(Protocol):
    """Its methods are first called in the order in which they stand here."""

    name: str
    kind: str
    source: Source | None
    components: list[str]
    """Each is exported to a subfolder of this name."""
    activity: str
    """What a run does, for the progress line: "Drawing"."""
    run_label: str
    """Which run is compared, for the report. `run_original` may set it."""
    natural_shapes: dict[str, list[int]]
    """Of that run, for the report. `run_original` may set it."""

    @property
    def notes(self) -> list[str]: ...

    @property
    def main_component(self) -> str:
        """The whole is checked in each way that this one was."""

    def write_shared_files(self, folder: Path) -> None:
        """What lies beside the components, such as tokenizers and schedulers."""

    def weight_bytes(self) -> int: ...

    def run_original(self, calibrating: bool, progress: Progress) -> Arrays:
        """The outputs of one whole run. If `calibrating`, the components need samples for that.

        A second call makes another run, so that a second plan is not judged by what led to it.
        """

    def open(self, component: str) -> Original: ...

    def take_apart(self, component: str) -> bool:
        """Put its parts in its place in `components`, if they may be captured where it was not."""

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        """The same run, on the exported components."""

    def illustrate(self, outputs: Arrays, exported: bool) -> None:
        """Save a run's outputs for the page, if they can be shown."""


def build_bundle(bundle: Bundle, recipe: Recipe, stage: Staging, progress: Progress) -> Report:
    """It stops at the first component that fails, and returns the report either way."""
    recipe.options.refuse_token_limits()
    bundle.write_shared_files(stage.folder)
    require_space(stage.folder, recipe.disk_needed(bundle.weight_bytes()))

    def attempt(recipe: Recipe) -> tuple[Report, bool]:
        for folder in filter(Path.exists, map(stage.folder.joinpath, bundle.components)):
            shutil.rmtree(folder)
        report = _build_whole(bundle, recipe, stage, progress)
        return report, all(part.passed for part in report.components.values())

    report = with_room_to_add_up(attempt, recipe, several=True)
    write_report(stage.folder, report)
    return report


def with_room_to_add_up(
    attempt: Callable[[Recipe], tuple[Report, bool]], recipe: Recipe, several: bool
) -> Report:
    """Plan higher while each graph passes, which `attempt` says, and the whole run does not."""

    def attempt_and_release(recipe: Recipe) -> tuple[Report, bool]:
        outcome = attempt(recipe)
        # A pipeline's sessions are held in reference cycles, and keep the weights' files mapped.
        # Windows cannot rename or delete such a file's folder.
        gc.collect()
        return outcome

    trades = recipe.scheme is not None and recipe.scheme.trades_accuracy
    recipe = dataclasses.replace(recipe, spare_db=_SPARE_DB if trades and several else 0)
    report, parts_passed = attempt_and_release(recipe)
    for _ in range(_MOST_REBUILDS if trades else 0):
        if not parts_passed or (missing := _shortfall_of_whole(report, recipe.criteria)) is None:
            break
        recipe = dataclasses.replace(recipe, spare_db=recipe.spare_db + missing + _SPARE_DB)
        report, parts_passed = attempt_and_release(recipe)
        report.notes.append(
            f"The components' errors added up, so each was planned again, {recipe.spare_db:.0f} dB "
            "above the floor."
        )
    return report


def _shortfall_of_whole(report: Report, criteria: Criteria) -> float | None:
    """In decibels."""
    checks = report.validation.checks if report.validation else []
    missed = [x for check in checks for x in check.comparisons if not x.passed]
    return 10 * math.log10(min(max(criteria.noise(missed), 1), 100)) if missed else None


def _build_whole(bundle: Bundle, recipe: Recipe, stage: Staging, progress: Progress) -> Report:
    report = new_report(bundle.name, bundle.kind, recipe)
    report.source = bundle.source
    expected = bundle.run_original(recipe.scheme is not None, progress)
    report.natural_shapes = bundle.natural_shapes
    _build_components(bundle, report, recipe, stage, progress)
    report.notes += bundle.notes
    report.notes += [f"{name}: {x}" for name, part in report.components.items() for x in part.notes]
    if recipe.options.keep_fp32 and not any(map(has_pins, report.components.values())):
        report.notes.append("--keep-fp32 matched nothing in any component.")
    bundle.illustrate(expected, exported=False)
    if recipe.options.validate and report.validation is None:
        main = report.components[bundle.main_component].validation
        assert main is not None
        report.validation = _validate_whole(bundle, main, expected, recipe, progress)
        add_components(report.validation, report.components)
        report.forecasts = weakest(report.components.items())
    return report


def _build_components(
    bundle: Bundle, report: Report, recipe: Recipe, stage: Staging, progress: Progress
) -> None:
    """The report gets a validation only if one of them fails."""
    built = report.components
    while name := next((x for x in bundle.components if x not in built), None):
        about(name, progress)("Loading")
        built[name] = build_component(bundle.open(name), name, recipe, stage, about(name, progress))
        if (found := built[name].validation) is None or found.passed:
            continue
        if not (found.diagnosis and found.diagnosis.stage == "capture" and bundle.take_apart(name)):
            report.validation = merged({name: found})
            return
        for gone in built.keys() - bundle.components:
            del built[gone]
            shutil.rmtree(stage.folder / gone)


def build_component(
    original: Original, name: str, recipe: Recipe, stage: Staging, progress: Progress
) -> Report:
    folder = stage.folder / name
    folder.mkdir()
    report = Build(
        original, recipe, folder, stage.scratch, progress, allow_unmatched_pins=True
    ).run()
    try:
        shutil.rmtree(stage.scratch)
    except PermissionError:  # on Windows, while a graph that is no longer used maps its weights
        gc.collect()
        shutil.rmtree(stage.scratch)
    stage.scratch.mkdir()
    return report


def add_components(whole: Validation, components: Mapping[str, Report]) -> None:
    """So that the verdict has the lowest figure, and every fallback, of any part."""
    running = [check for check in whole.checks if check.status != "not run"]
    for name, part in components.items():
        for check in part.validation.checks if part.validation else ():
            alike = [each for each in running if each.provider == check.provider]
            for home in [each for each in alike if each.emulated == check.emulated][:1] or alike[
                :1
            ]:
                absorb(home, check, name, worst_only=True)


def has_pins(part: Report) -> bool:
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
