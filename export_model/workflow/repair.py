"""Validating a graph, and repairing its precision plan or narrowing its domain until it passes."""

from __future__ import annotations

import dataclasses
import logging
import math

from export_model import progress
from export_model.data.cases import Case
from export_model.precision.search import Search
from export_model.report import Diagnosis, Validation
from export_model.validation.checks import Outcome
from export_model.validation.guards.resolver import GuardResolver
from export_model.workflow.diagnosis import diagnose
from export_model.workflow.steps import (
    BuildContext,
    SavedGraph,
    check,
    lower_and_save,
    offload_weights,
)

logger = logging.getLogger(__name__)

_NEAR_MISS = 100
"""An error of up to this many times the allowed power may be rounding that no emulation shows."""


def validate_and_repair(
    build: BuildContext, saved: SavedGraph, search: Search | None, resolver: GuardResolver
) -> tuple[SavedGraph, Validation]:
    """Return the graph that is left in the folder, and its validation, which may have failed.

    Each round takes the worst case. If rounding caused its failure, the search makes the plan more
    accurate. Otherwise the case's shapes or values are left out of the domain, if they may be.
    """
    first_plan, outcome = saved.plan, check(build, resolver)
    if search is not None and build.recipe.margin_db and not search.aims_at_threshold:
        saved, outcome = _reduce_error(build, saved, search, resolver, outcome)
    diagnoses: dict[Case, Diagnosis] = {}

    def diagnosis_of(case: Case) -> Diagnosis:
        if case not in diagnoses:
            criteria = outcome.criteria_of(case)
            diagnoses[case] = diagnose(build, saved.plan, search, validation, case, criteria)
        return diagnoses[case]

    while not (validation := _verdict(outcome, resolver, search)).passed:
        failed = resolver.worst_case(outcome)
        error_ratio = outcome.error_ratio(failed)
        logger.debug("Failed on %s, at %.3g times the limit", failed.sample.label, error_ratio)
        if search is not None:
            search.record(error_ratio)
            is_near_miss = 1 <= error_ratio < _NEAR_MISS
            if (
                (is_near_miss and (search.aims_at_threshold or search.repairs_near_misses))
                or diagnosis_of(failed).stage == "precision"
                or (is_near_miss and diagnosis_of(failed).stage == "provider")
            ):
                progress.stage("Repairing precision")
                offload_weights(build)
                inputs, criteria = failed.sample.inputs, outcome.criteria_of(failed)
                if search.repair(inputs, criteria, validation.psnr, error_ratio):
                    if failed.sample.held_out:
                        resolver.suite.replace_held_out(failed)
                    saved, outcome = _rebuild(build, saved, search, resolver)
                    continue
        if resolver.add_cases_near(failed, outcome):
            outcome = check(build, resolver)
        elif not resolver.exclude(failed, outcome):
            break
    if validation.passed:
        return saved, validation
    if search is None or saved.plan is first_plan:
        validation.diagnosis = diagnosis_of(failed)
        return saved, validation

    # Repair has failed. Leave the files of its best plan for the user to study.
    if search.return_to_best():
        saved, outcome = _rebuild(build, saved, search, resolver)
    validation = _verdict(outcome, resolver, search)
    if not validation.passed:
        diagnoses.clear()
        validation.diagnosis = diagnosis_of(resolver.worst_case(outcome))
        validation.diagnosis.message += f" {search.what_was_tried()}"
    return saved, validation


def _reduce_error(
    build: BuildContext,
    saved: SavedGraph,
    search: Search,
    resolver: GuardResolver,
    outcome: Outcome,
) -> tuple[SavedGraph, Outcome]:
    """Cut the worst sample's error by the recipe's margin, for the sake of the whole pipeline."""
    worst = max(resolver.reported_cases(), key=outcome.error_ratio)
    goal = min(outcome.error_ratio(worst), 1) / 10 ** (build.recipe.margin_db / 10)
    while goal and (excess := outcome.error_ratio(worst) / goal) > 1:
        progress.stage("Repairing precision")
        offload_weights(build)
        criteria = outcome.criteria_of(worst).with_margin(-10 * math.log10(goal))
        psnr = resolver.validation(outcome).psnr
        if not search.repair(worst.sample.inputs, criteria, psnr, excess):
            break
        worst.sample.held_out = False
        saved, outcome = _rebuild(build, saved, search, resolver)
    return saved, outcome


def _rebuild(
    build: BuildContext, saved: SavedGraph, search: Search, resolver: GuardResolver
) -> tuple[SavedGraph, Outcome]:
    plan = dataclasses.replace(saved.plan, precision=search.plan)
    return lower_and_save(build, plan, search, resolver.suite.cases), check(build, resolver)


def _verdict(outcome: Outcome, resolver: GuardResolver, search: Search | None) -> Validation:
    validation, cases = resolver.validation(outcome), resolver.reported_cases()
    has_seen_samples = search is not None and search.has_seen_samples
    validation.held_out = sum(case.sample.held_out or not has_seen_samples for case in cases)
    return validation
