"""Checking a saved graph against its references, on each provider."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.errors import ProviderError
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import as_input_types, in_standard_ops
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.providers import sessions
from export_model.providers.availability import (
    require,
    why_not_by_default,
    why_unavailable,
    why_unsuitable,
)
from export_model.providers.kernels import Kernels
from export_model.providers.lookup import (
    all_providers,
    host,
    provider_named,
    tied_to,
    why_left_to_the_cpu,
)
from export_model.providers.provider import Provider
from export_model.report import Check, Comparison, Validation
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import TINY, Criteria
from export_model.validation.metrics.measures import NOT_FINITE, with_rms_error
from export_model.validation.verdict import verdict

RESIZED = ", resized to "
"""What marks the label of a resized copy, which is all that a saved sample keeps."""
_DRAWS_FOR_TINY_OUTPUTS = 4
Result = list[Comparison] | str
"""One case in one check: each output's comparison, or the error that stopped it."""


@dataclass
class Outcome:
    """Every check's result on every case, before it is settled which cases count."""

    criteria: Criteria
    results: list[tuple[Check, list[Result]]]
    allowances: Mapping[int, float] = field(default_factory=dict)
    """By case, in dB."""

    def noise(self, case: int) -> float:
        """The worst of any check. Above 1 it fails."""
        found = ((check, results[case]) for check, results in self.results if results)
        return max(self._noise(self.criteria_of(case), *each) for each in found)

    def criteria_of(self, case: int) -> Criteria:
        return self.criteria.raised(-self.allowances.get(case, 0))

    def finite_failures(self, case: int) -> list[Comparison] | None:
        """None if a check did not run, or gave a NaN or an infinity that the reference lacks."""
        failures = []
        for found in (results[case] for _, results in self.results if results):
            if isinstance(found, str) or any(x.problem in NOT_FINITE for x in found):
                return None
            failures += [each for each in found if not each.passed]
        return failures

    def passes(self, case: int) -> bool:
        found = [results[case] for _, results in self.results if results]
        return all(not isinstance(each, str) and all(x.passed for x in each) for each in found)

    def worst(self, cases: Iterable[int]) -> int:
        return max(cases, key=lambda case: (not self.passes(case), self.noise(case)))

    def _noise(self, criteria: Criteria, check: Check, result: Result) -> float:
        criteria = criteria.raised(check.margin_db)
        return float("inf") if isinstance(result, str) else criteria.noise(result)

    def validation(self, cases: Sequence[int]) -> Validation:
        checks = []
        for planned, results in self.results:
            checks.append(check := dataclasses.replace(planned, comparisons=[]))
            for result in (results[case] for case in cases if results):
                if isinstance(result, str):
                    check.reason = check.reason or result
                else:
                    check.comparisons += result
            if not check.reason and check.comparisons and all(x.passed for x in check.comparisons):
                check.status = "passed"
        return verdict(checks, self.criteria)


@dataclass(frozen=True)
class ProvidersToCheck:
    """Where a graph is checked."""

    asked: Sequence[Provider]
    """With none, it is checked on every provider that works here."""
    emulated: Provider
    """Whose kernels the CPU emulates."""
    emulation_for: Callable[[ir.Model, Kernels], Pass | None]
    """Gives the pass that makes the CPU round a graph as those kernels would."""
    named: Provider | None = None
    """One that the user named in another way, so that a software adapter will do for it."""

    def emulations(self, model: ir.Model, kernels: Kernels, cases: Sequence[Case]) -> list[Pass]:
        """Empty if the graph needs none. One draw of an estimate says little of a tiny output."""
        tiny = any(0 < x.size < TINY for case in cases[:1] for x in case.expected.values())
        draws = kernels.draws(_DRAWS_FOR_TINY_OUTPUTS if tiny else 1)
        return [step for each in draws if (step := self.emulation_for(model, each)) is not None]


def profiled(criteria: Criteria, model: ir.Model, cases: Sequence[Case]) -> Criteria:
    """The criteria, knowing how each output varies. Probes and resized copies do not show that."""
    real = [
        case for case in cases if not (case.allowance_db or RESIZED in case.sample.label)
    ] or cases
    return criteria.for_outputs(model, [x.expected for x in real], [x.sample.inputs for x in real])


def run_checks(
    path: Path,
    cases: Sequence[Case],
    criteria: Criteria,
    to_check: ProvidersToCheck,
) -> Outcome:
    model = with_known_types(load_graph(path))
    emulations = to_check.emulations(model, to_check.emulated.kernels, cases)
    allowances = {index: case.allowance_db for index, case in enumerate(cases)}
    outcome = Outcome(profiled(criteria, model, cases), [], allowances)
    for check in list(_planned_checks(model, to_check, emulated=bool(emulations))):
        results: list[Result] = []
        if check.status != "not run":
            progress.stage(f"Validating on {check.label}")
            results = run_check(check, path, model, emulations, cases, outcome.criteria)
        outcome.results.append((check, results))
    return outcome


def run_check(
    check: Check,
    path: Path,
    model: ir.Model,
    emulations: Sequence[Pass],
    cases: Sequence[Case],
    criteria: Criteria,
) -> list[Result]:
    """An emulated check runs once with each of `emulations`, and their errors are averaged."""
    runs = []
    try:
        for emulation in emulations if check.emulated else [None]:
            with _open(check, path, model, emulation) as session:
                runs.append([_run(session, model, case) for case in cases])
    except sessions.SessionError as error:
        return [error.cause] * len(cases)
    criteria = criteria.raised(check.margin_db)
    return [_compared(found, case, criteria) for case, *found in zip(cases, *runs, strict=True)]


def emulated_check(model: ir.Model, provider: Provider) -> Check:
    """The CPU's emulation of that provider, yet to be run."""
    check = Check(host().name, "failed", emulated=True, expanded=tied_to(model) is not None)
    if provider.kernels.rounding_inside(model):
        check.kernels_of, check.margin_db = provider.name, provider.kernels.margin_db
    return check


def _planned_checks(model: ir.Model, to_check: ProvidersToCheck, emulated: bool) -> Iterator[Check]:
    """Each one that is to run counts as failed until it has passed."""
    owner, asked = tied_to(model), to_check.asked
    for provider in asked or all_providers():
        why_not = why_unavailable if asked or provider == to_check.named else why_not_by_default
        reason = why_not(provider) or why_unsuitable(provider, owner)
        if not asked:
            reason = reason or why_left_to_the_cpu(provider, model) or provider.known_fault(model)
        if reason is not None and asked:
            require(provider)
            raise ProviderError(
                f"Provider {provider.name} cannot run this export: {reason}.",
                "Export again for it.",
            )
        if reason is not None:
            yield Check(provider.name, "not run", reason=reason)
        elif not provider.is_host:
            name, software = provider.adapter() or ("", False)
            yield Check(provider.name, "failed", offloaded=True, adapter=name, software=software)
        else:
            ways = [Check(provider.name, "failed", expanded=owner is not None)]
            is_for_another = to_check.named is not None and not to_check.named.is_host
            if emulated and is_for_another and provider.kernels.sums_in_fp16:
                reason = "this CPU sums fp16 in fp16, which the export is not built for"
                ways = [Check(provider.name, "not run", reason=reason)]
            ways += [emulated_check(model, to_check.emulated)] if emulated else []
            yield from ways if owner is None else reversed(ways)


def _open(check: Check, path: Path, model: ir.Model, emulation: Pass | None) -> IsolatedSession:
    """Unless it is emulated, this is the session that `load` opens. Records where nodes went."""
    if check.emulated:
        return IsolatedSession(in_standard_ops(model, emulation), as_written=True)
    if check.expanded:
        return IsolatedSession(in_standard_ops(model))
    session = IsolatedSession(path, provider_named(check.provider))
    placement = session.placement
    check.taken, check.left_on_cpu = placement.taken, placement.left_on_cpu
    check.reason = placement.fault
    return session


def _run(session: IsolatedSession, model: ir.Model, case: Case) -> Arrays | str:
    def call(inputs: Arrays) -> Arrays:
        with np.errstate(over="ignore"):  # a loud probe, for an input in fp16
            return session.run(as_input_types(inputs, model))

    try:
        return call(case.sample.inputs) if case.rollout is None else case.rollout.last_outputs(call)
    except sessions.SessionError as error:
        return f"{error.cause.rstrip('.')}, on {case.sample.label}"


def _compared(runs: Sequence[Arrays | str], case: Case, criteria: Criteria) -> Result:
    outputs = []
    for run in runs:
        if isinstance(run, str):
            return run
        outputs.append(run)
    typical = {
        name: with_rms_error([each[name] for each in outputs], expected)
        for name, expected in case.expected.items()
        if name in outputs[0]
    }
    criteria = criteria.raised(-case.allowance_db)
    return criteria.compare_all(typical, case.expected, case.sample.label, case.sample.inputs)
