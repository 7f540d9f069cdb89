"""The steps that differ for a module that was quantized in PyTorch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from export_model import progress
from export_model.data.cases import Case
from export_model.errors import InputError
from export_model.providers.lookup import provider_named
from export_model.report import Check
from export_model.report.notes import add_note
from export_model.report.validation import metric_values
from export_model.shapes.arrays import Arrays
from export_model.validation.checks import Outcome, run_checks
from export_model.validation.criteria import Criteria
from export_model.validation.quantized import round_as_in
from export_model.validation.source import CapturedGraph, SourceModel
from export_model.workflow.recipe import Recipe


def recipe_for(captured: CapturedGraph, recipe: Recipe) -> Recipe:
    """Keep a model's own quantization. One with integer layers gets no other precision."""
    scheme, options = recipe.scheme, recipe.options
    if scheme is not None and captured.has_integer_layers:
        if not scheme.trades_accuracy:
            raise InputError(
                f"The model is already quantized, and --{scheme.name} would change which integers "
                "its activations are rounded to.",
                f"Drop --{scheme.name}: its weights are stored as integers anyway.",
            )
        add_note(
            f"--{scheme.name} had no effect: the model is already quantized, and keeps its own "
            "scales. To have them chosen here, export the float model."
        )
        options = dataclasses.replace(options, scheme=None, with_bf16=False, processor=None)
        recipe = Recipe.from_options(options)
    return dataclasses.replace(recipe, is_quantized=captured.is_quantized)


def check_with_same_rounding(
    path: Path, source: SourceModel, cases: Sequence[Case], recipe: Recipe
) -> Outcome:
    """Give each provider references that round as it does. The cases keep those of the CPU."""
    kept: dict[Case, Arrays] = {}

    def prepare(check: Check) -> None:
        progress.stage(f"Running the reference, with the rounding of {check.label}")
        round_as_in(check, path, source.reference_with_rounding, cases)
        if provider_named(check.provider).is_host and not check.emulated:
            kept.update((case, case.expected) for case in cases)

    outcome = run_checks(path, cases, recipe.criteria, recipe.to_check, prepare=prepare)
    for case, expected in kept.items():
        case.expected = expected
    _note_ties(source, [case for case in cases if case.required], recipe.criteria)
    return outcome


def _note_ties(source: SourceModel, cases: Sequence[Case], criteria: Criteria) -> None:
    plain = (criteria.compare_all(case.expected, source.reference(case.sample)) for case in cases)
    differing = [result for results in plain for result in results if not result.passed]
    lowest = min(metric_values(differing, "snr"), default=None)
    figure = (
        ""
        if lowest is None
        else f" Against plain PyTorch, the samples' lowest SNR is {lowest:.1f} dB."
    )
    add_note(
        "The model is quantized, and a value halfway between two integers may be rounded either "
        f"way. So it is compared with PyTorch rounding such values as the export does.{figure}"
    )
