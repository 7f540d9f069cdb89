"""Validating a graph, and repairing its precision plan or narrowing its domain until it passes."""

from __future__ import annotations

import dataclasses
import logging

from export_model import progress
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
    diagnoses: dict[int, Diagnosis] = {}

    def diagnosis_of(index: int) -> Diagnosis:
        if index not in diagnoses:
            diagnoses[index] = _diagnose(build, saved, search, resolver, outcome, index)
        return diagnoses[index]

    while not (validation := _verdict(outcome, resolver, search)).passed:
        index = resolver.worst(outcome)
        failed, error_ratio = resolver.cases.all[index], outcome.noise(index)
        logger.debug("Failed on %s, at %.3g times the limit", failed.case.sample.label, error_ratio)
        if search is not None:
            search.record(error_ratio)
            is_near_miss = 1 <= error_ratio < _NEAR_MISS
            is_rounding = (
                (is_near_miss and search.aims_at_the_floor)
                or diagnosis_of(index).stage == "precision"
                or (is_near_miss and diagnosis_of(index).stage == "provider")
            )
            if is_rounding:
                progress.stage("Repairing precision")
                offload_weights(build)
            inputs, criteria = failed.case.sample.inputs, outcome.criteria_of(index)
            if is_rounding and search.repair(inputs, criteria, validation.psnr, error_ratio):
                if failed.case.sample.held_out:
                    resolver.cases.replace(failed)
                saved, outcome = _rebuild(build, saved, search, resolver)
                continue
        if resolver.narrow(failed, outcome):
            continue
        if search is None or saved.plan is first_plan:
            validation.diagnosis = diagnosis_of(index)
            return saved, validation
        return _keep_best_plan(build, saved, search, resolver, outcome)
    return saved, validation


def _rebuild(
    build: BuildContext, saved: SavedGraph, search: Search, resolver: GuardResolver
) -> tuple[SavedGraph, Outcome]:
    plan = dataclasses.replace(saved.plan, precision=search.plan)
    saved = lower_and_save(build, plan, search, resolver.cases.cases)
    return saved, check(build, resolver)


def _keep_best_plan(
    build: BuildContext,
    saved: SavedGraph,
    search: Search,
    resolver: GuardResolver,
    outcome: Outcome,
) -> tuple[SavedGraph, Validation]:
    """After repair has failed, leave the files of its best plan for the user to study."""
    if search.return_to_best():
        saved, outcome = _rebuild(build, saved, search, resolver)
    validation = _verdict(outcome, resolver, search)
    if not validation.passed:
        worst = resolver.worst(outcome)
        validation.diagnosis = _diagnose(build, saved, search, resolver, outcome, worst)
        validation.diagnosis.message += f" {search.what_was_tried()}"
    return saved, validation


def _verdict(outcome: Outcome, resolver: GuardResolver, search: Search | None) -> Validation:
    validation = resolver.validation(outcome)
    has_seen_samples = search is not None and search.has_seen_samples
    samples = (resolver.cases.all[index].case.sample for index in resolver.samples())
    validation.held_out = sum(sample.held_out or not has_seen_samples for sample in samples)
    return validation


def _diagnose(
    build: BuildContext,
    saved: SavedGraph,
    search: Search | None,
    resolver: GuardResolver,
    outcome: Outcome,
    index: int,
) -> Diagnosis:
    case = resolver.cases.all[index].case
    if case.rollout is not None:
        return Diagnosis("precision", "Rounding adds up over the steps.")
    validation = resolver.validation(outcome)
    found = diagnose(build, saved.plan, search, validation, case, outcome.criteria_of(index))
    logger.debug("Diagnosis: stage %s. %s", found.stage, found.message)
    return found
