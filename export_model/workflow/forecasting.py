"""On which providers and processors a portable export in a lower precision is expected to pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from export_model.catalog import EMULATED
from export_model.folder.cases import Case
from export_model.graph import query as q
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.progress import Progress
from export_model.report import Check, Forecast, Report, Validation
from export_model.targets.lookup import emulated_provider, host
from export_model.targets.provider import Provider
from export_model.validation.checks import Outcome, emulated_check, run_check
from export_model.workflow.recipe import Recipe

_MOST_MACS_FOR_EVERY_CASE = 2e9
"""Emulating sums is slow, so a larger model is tried on three cases at most."""


def forecast(
    path: Path, report: Report, cases: Sequence[Case], recipe: Recipe, progress: Progress
) -> list[Forecast]:
    """For an export that has passed. Empty if none of its arithmetic needed emulating."""
    assert report.validation is not None and report.after is not None
    done = next((check for check in report.validation.checks if check.emulated), None)
    if done is None:
        return []
    model = with_known_types(load_graph(path))
    criteria = recipe.criteria.for_outputs(model, [case.expected for case in cases])
    is_large = report.after.macs["total"] > _MOST_MACS_FOR_EVERY_CASE
    if is_large and done.worst is not None:
        telling = (cases[0].sample.label, done.worst.sample, max(cases, key=_length).sample.label)
        cases = [case for case in cases if case.sample.label in telling]
    found = []
    for provider in (emulated_provider(name) for name in EMULATED if name != host().name):
        halves = (n for n in model.graph.all_nodes() if n.outputs[0].dtype == q.FLOAT16)
        check = emulated_check(model, provider)
        if fault := provider.known_fault(model):
            found.append(Forecast(provider.name, False, reason=fault))
        elif unknown := sorted({n.op_type for n in halves if provider.kernels.unmodelled(n)}):
            reason = f"its fp16 {', '.join(unknown)} is not emulated"
            found.append(Forecast(provider.name, None, reason=reason))
        elif check.kernels_of == done.kernels_of:
            found.append(_from_check(provider, done))
        else:
            progress(f"Predicting the result on {provider.name}")
            emulations = recipe.venues.emulations(model, provider.kernels, cases)
            results = run_check(check, path, model, emulations, cases, criteria)
            outcome = Outcome(criteria, [(check, results)])
            (check,) = outcome.validation(range(len(cases))).checks
            found.append(_from_check(provider, check))
            if is_large and provider.kernels.sums_in_fp16:  # the next such one errs alike
                cases = [cases[outcome.worst(range(len(cases)))]]
    return found


def _length(case: Case) -> int:
    """The size of one item of its batch. The longest has the longest sums."""
    return sum(math.prod(array.shape[1:]) for array in case.sample.inputs.values())


def _from_check(provider: Provider, check: Check) -> Forecast:
    if check.reason:
        return Forecast(provider.name, None, reason=f"its emulation did not run: {check.reason}")
    figures, worst = Validation(True, 0, [check]), check.worst
    reason = "" if worst is None or worst.passed else f"'{worst.output}' {worst.shortfall}"
    return Forecast(provider.name, check.status == "passed", figures.psnr, figures.snr, reason)


def weakest(parts: Iterable[tuple[str, Report]]) -> list[Forecast]:
    """For each provider, the least hopeful forecast among a bundle's components."""
    found: dict[str, list[Forecast]] = {}
    for name, part in parts:
        for each in part.forecasts:
            reason = each.reason and f"in {name}, {each.reason}"
            found.setdefault(each.provider, []).append(dataclasses.replace(each, reason=reason))
    return [
        min(each, key=lambda x: ([False, None, True].index(x.holds), x.snr or 0))
        for each in found.values()
    ]
