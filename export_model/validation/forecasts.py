"""Predicting, by emulation, on which providers a portable export in a lower precision passes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from export_model.catalog import EMULATED
from export_model.data.cases import Case
from export_model.graph import query as q
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.providers.joint_kernels import JointKernels
from export_model.providers.lookup import emulated_provider, host
from export_model.providers.provider import Provider
from export_model.report import Check, Forecast, Report, Validation
from export_model.validation.checks import (
    Outcome,
    ProvidersToCheck,
    emulated_check,
    run_check,
    with_output_profiles,
)
from export_model.validation.criteria import Criteria

_MOST_MACS_FOR_EVERY_CASE = 2e9
"""Emulating sums is slow, so a larger model is tried on three cases at most."""
_MOST_NODES_FOR_EACH_PROVIDER = 100
"""Above either limit, the providers that sum in fp16 first try to share one emulation."""


def predict_providers(
    path: Path,
    report: Report,
    cases: Sequence[Case],
    criteria: Criteria,
    to_check: ProvidersToCheck,
) -> list[Forecast]:
    """Predict the results of an export that has passed, if any of its arithmetic is emulated."""
    assert report.validation is not None and report.after is not None
    done = next((check for check in report.validation.checks if check.emulated), None)
    if done is None:
        return []
    model = with_known_types(load_graph(path))
    criteria = with_output_profiles(criteria, model, cases)
    is_large = report.after.macs["total"] > _MOST_MACS_FOR_EVERY_CASE
    if is_large and done.worst is not None:
        labels = (cases[0].sample.label, done.worst.sample, max(cases, key=_item_size).sample.label)
        cases = [case for case in cases if case.sample.label in labels]

    def emulate(group: Sequence[Provider]) -> Check:
        stage = f"Predicting the result on {' and '.join(provider.name for provider in group)}"
        members = [provider.kernels for provider in group]
        kernels = members[0] if len(members) == 1 else JointKernels(members)
        check = emulated_check(model, max(group, key=lambda provider: provider.kernels.margin_db))
        emulations = to_check.emulations(model, kernels, cases)
        results = run_check(stage, check, path, model, emulations, cases, criteria)
        return Outcome(criteria, [(check, results)]).validation(cases).checks[0]

    providers = [emulated_provider(name) for name in EMULATED if name != host().name]
    providers = [provider for provider in providers if not provider.is_opt_in]
    known = {provider: _without_a_run(provider, model, done) for provider in providers}
    fp16_sums = [x for x in providers if known[x] is None and x.kernels.sums_in_fp16]
    if len(fp16_sums) > 1 and (is_large or len(model.graph) > _MOST_NODES_FOR_EACH_PROVIDER):
        joint = emulate(fp16_sums)
        if joint.status == "passed":
            known |= {provider: _from_check(provider, joint) for provider in fp16_sums}
    return [known[x] or _from_check(x, emulate([x])) for x in providers]


def _without_a_run(provider: Provider, model: ir.Model, done: Check) -> Forecast | None:
    """Predict from what is known. Returns None if the provider needs an emulation of its own."""
    if fault := provider.known_fault(model):
        return Forecast(provider.name, False, reason=fault)
    in_fp16 = (node for node in model.graph.all_nodes() if node.outputs[0].dtype == q.FLOAT16)
    if unknown := sorted({node.op_type for node in in_fp16 if provider.kernels.unmodelled(node)}):
        reason = f"its fp16 {', '.join(unknown)} is not emulated"
        return Forecast(provider.name, None, reason=reason)
    is_done = emulated_check(model, provider).kernels_of == done.kernels_of
    return _from_check(provider, done) if is_done else None


def _item_size(case: Case) -> int:
    """Return the size of one item of the batch. The largest has the longest sums."""
    return sum(math.prod(array.shape[1:]) for array in case.sample.inputs.values())


def _from_check(provider: Provider, check: Check) -> Forecast:
    if check.reason:
        return Forecast(provider.name, None, reason=f"its emulation did not run: {check.reason}")
    figures, worst = Validation(True, 0, [check]), check.worst
    reason = "" if worst is None or worst.passed else f"'{worst.output}' {worst.shortfall}"
    return Forecast(provider.name, check.status == "passed", figures.psnr, figures.snr, reason)


def worst_predictions(components: Mapping[str, Report]) -> list[Forecast]:
    """Return, for each provider, the worst prediction among a bundle's components."""
    by_provider: dict[str, list[Forecast]] = {}
    for name, component in components.items():
        for forecast in component.forecasts:
            reason = forecast.reason and f"in {name}, {forecast.reason}"
            named = dataclasses.replace(forecast, reason=reason)
            by_provider.setdefault(forecast.provider, []).append(named)
    return [
        min(forecasts, key=lambda x: ([False, None, True].index(x.holds), x.snr or 0))
        for forecasts in by_provider.values()
    ]
