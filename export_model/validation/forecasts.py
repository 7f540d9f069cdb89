"""On which providers and processors a portable export in a lower precision is expected to pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from export_model import progress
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
    profiled,
    run_check,
)
from export_model.validation.criteria import Criteria

_MOST_MACS_FOR_EVERY_CASE = 2e9
"""Emulating sums is slow, so a larger model is tried on three cases at most."""
_MOST_NODES_FOR_EACH_PROVIDER = 100
"""Above either limit, the providers that sum in fp16 first try to share one emulation."""


def forecast(
    path: Path,
    report: Report,
    cases: Sequence[Case],
    criteria: Criteria,
    to_check: ProvidersToCheck,
) -> list[Forecast]:
    """For an export that has passed. Empty if none of its arithmetic needed emulating."""
    assert report.validation is not None and report.after is not None
    done = next((check for check in report.validation.checks if check.emulated), None)
    if done is None:
        return []
    model = with_known_types(load_graph(path))
    criteria = profiled(criteria, model, cases)
    is_large = report.after.macs["total"] > _MOST_MACS_FOR_EVERY_CASE
    if is_large and done.worst is not None:
        telling = (cases[0].sample.label, done.worst.sample, max(cases, key=_length).sample.label)
        cases = [case for case in cases if case.sample.label in telling]

    def emulate(like: Sequence[Provider]) -> Check:
        progress.stage(f"Predicting the result on {' and '.join(each.name for each in like)}")
        members = [each.kernels for each in like]
        kernels = members[0] if len(members) == 1 else JointKernels(members)
        check = emulated_check(model, max(like, key=lambda each: each.kernels.margin_db))
        emulations = to_check.emulations(model, kernels, cases)
        results = run_check(check, path, model, emulations, cases, criteria)
        return Outcome(criteria, [(check, results)]).validation(range(len(cases))).checks[0]

    providers = [emulated_provider(name) for name in EMULATED if name != host().name]
    found = {each: _without_a_run(each, model, done) for each in providers}
    summing = [each for each in providers if found[each] is None and each.kernels.sums_in_fp16]
    is_slow = is_large or len(model.graph) > _MOST_NODES_FOR_EACH_PROVIDER
    if is_slow and len(summing) > 1 and (joint := emulate(summing)).status == "passed":
        found |= {each: _from_check(each, joint) for each in summing}
    return [found[each] or _from_check(each, emulate([each])) for each in providers]


def _without_a_run(provider: Provider, model: ir.Model, done: Check) -> Forecast | None:
    """None if the provider needs an emulation other than the one that validation has run."""
    if fault := provider.known_fault(model):
        return Forecast(provider.name, False, reason=fault)
    halves = (node for node in model.graph.all_nodes() if node.outputs[0].dtype == q.FLOAT16)
    if unknown := sorted({node.op_type for node in halves if provider.kernels.unmodelled(node)}):
        reason = f"its fp16 {', '.join(unknown)} is not emulated"
        return Forecast(provider.name, None, reason=reason)
    is_done = emulated_check(model, provider).kernels_of == done.kernels_of
    return _from_check(provider, done) if is_done else None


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
