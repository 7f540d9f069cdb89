"""The end-to-end parity check: a whole exported pipeline against PyTorch's."""

from __future__ import annotations

import dataclasses
import functools
import gc
import logging
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from export_model import progress
from export_model.errors import ExportError
from export_model.folder import layout
from export_model.graph.analysis.decisions import choices
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.logs import ExportWarning
from export_model.models.bundle import Bundle, ReferenceRun
from export_model.providers.lookup import provider_named
from export_model.report import Check, Comparison, Diagnosis, Validation
from export_model.report.notes import add_note
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import TokenLimits
from export_model.validation.near_ties import FOLLOWED, choices_on
from export_model.validation.verdict import (
    failing_check,
)
from export_model.workflow.recipe import Recipe

logger = logging.getLogger(__name__)

_SEVERAL_TIES_DB = 4
"""PyTorch's run changes one expert of a token, and an export may change more."""
_LARGEST_ALLOWANCE_DB = 30
"""For near ties between experts. It takes fp32's threshold on SNR down to that of fp16."""


def check_parity(
    bundle: Bundle, reference: ReferenceRun, validation: Validation, recipe: Recipe
) -> None:
    """Compare the whole pipeline with PyTorch's on each provider, and add that to `validation`.

    A pipeline with no outputs of its own to compare runs once, to test its files.
    """
    criteria = recipe.criteria
    if validation.max_kl is not None:  # as the decoder was judged
        limits = TokenLimits(validation.max_kl, validation.min_agreement or 0)
        criteria = dataclasses.replace(criteria, tokens=limits)
    criteria = criteria.for_logits(reference.outputs if reference.are_logits else ())
    checks = [check for check in validation.checks if check.status != "not run"]
    # The example comes from the first, so that is in the runtime which `load` will use.
    checks.sort(key=lambda check: provider_named(check.provider).runtime != recipe.provider.runtime)
    for check in checks if reference.outputs else checks[:1]:
        progress.stage(f"Running the pipeline on {check.label}")
        if check is not checks[0]:
            gc.collect()  # frees the last check's sessions
        emulate = check.kernels_of or check.emulated
        open_model = functools.partial(Model, provider=check.provider, emulate=emulate)
        try:
            # The check's label already says how the model is run.
            with warnings.catch_warnings(action="ignore", category=ExportWarning):
                outputs = bundle.run_export(open_model)
        except ExportError as error:
            logger.debug("The pipeline does not run on %s", check.label, exc_info=True)
            check.reason = error.cause
        else:
            strict = criteria.with_margin(check.margin_db)
            results = _compare_runs(outputs, reference, strict)
            if recipe.scheme is None and not all(result.passed for result in results):
                results = _following_ties(bundle, reference, outputs, strict, check) or results
            check.comparisons += results
            if validation.passed:  # the HTML report shows the first failure, if there is one
                bundle.save_example(outputs, provider_named(check.provider).runtime)
        if check.reason or not check.comparisons or not all(x.passed for x in check.comparisons):
            check.status, validation.passed = "failed", False
    if not validation.passed:
        validation.diagnosis = _parity_diagnosis(validation, recipe)


def _following_ties(
    bundle: Bundle, reference: ReferenceRun, outputs: Arrays, criteria: Criteria, check: Check
) -> list[Comparison] | None:
    """Compare with a run of PyTorch that breaks its near ties as the graphs do, if it has any."""
    if reference.following_ties is None or check.offloaded:
        return None
    made: list[np.ndarray] = []

    class RecordingModel(Model):
        def __init__(self, folder: Path) -> None:
            super().__init__(folder, provider=check.provider)
            self._graph = with_known_types(load_graph(folder / layout.MODEL))

        def checked(self, inputs: Mapping[str, object], ports: Any = None) -> Arrays:
            arrays = super().checked(inputs, ports)
            if choices(self._graph.graph):
                made.extend(x for run in choices_on(self._graph, [arrays]) for x in run)
            return arrays

    with warnings.catch_warnings(action="ignore", category=ExportWarning):
        bundle.run_export(RecordingModel)
    followed = reference.following_ties(made) if made else None
    if followed is None:
        return None
    add_note(FOLLOWED)
    return criteria.compare_all(outputs, followed, reference.label)


def _compare_runs(outputs: Arrays, reference: ReferenceRun, criteria: Criteria) -> list[Comparison]:
    """In fp32, an export may differ from PyTorch as PyTorch does when its near ties flip."""
    results = criteria.compare_all(outputs, reference.outputs, reference.label)
    flipped = reference.with_ties_flipped
    if flipped is None or all(x.passed for x in results):
        return results
    ratio = criteria.error_ratio(criteria.compare_all(flipped, reference.outputs))
    if not 1 < ratio < math.inf:
        return results
    allowance_db = min(10 * math.log10(ratio) + _SEVERAL_TIES_DB, _LARGEST_ALLOWANCE_DB)
    lowered = criteria.with_margin(-allowance_db)
    allowed = lowered.compare_all(outputs, reference.outputs, reference.label)
    if not all(x.passed for x in allowed):
        return results
    add_note(
        "In the generated text, two experts' scores were at times equal up to rounding. Choosing "
        "the other changes PyTorch's own logits, so the thresholds for that text were "
        f"{allowance_db:.0f} dB lower."
    )
    return allowed


def _parity_diagnosis(validation: Validation, recipe: Recipe) -> Diagnosis:
    if any(check.status == "failed" and check.reason for check in validation.checks):
        return Diagnosis("pipeline", "Each graph passes alone.")
    stage = "provider" if failing_check(validation).offloaded else "pipeline"
    return Diagnosis(
        stage if recipe.scheme is None else "precision",
        "Each graph passes alone, but the errors add up over the steps.",
    )
