"""Checking a saved graph against its references, on each provider."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from export_model import sessions
from export_model.errors import ProviderError
from export_model.folder.cases import Case
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.progress import Progress
from export_model.report import Check, Comparison, Validation
from export_model.sessions.availability import require, why_unavailable, why_unsuitable
from export_model.sessions.isolation import IsolatedSession
from export_model.sessions.reference_cpu import as_input_types, in_standard_ops
from export_model.targets.lookup import all_providers, provider_named, tied_to
from export_model.targets.provider import Provider
from export_model.validation.criteria import Criteria
from export_model.validation.verdict import verdict

Result = list[Comparison] | str
"""One case in one check: each output's comparison, or the error that stopped it."""


@dataclass
class Outcome:
    """Every check's result on every case, before it is settled which cases count."""

    criteria: Criteria
    results: list[tuple[Check, list[Result]]]

    def noise(self, case: int) -> float:
        """The worst of any check. Above 1 it fails."""
        return max(self._noise(results[case]) for _, results in self.results if results)

    def passes(self, case: int) -> bool:
        found = [results[case] for _, results in self.results if results]
        return all(not isinstance(each, str) and all(x.passed for x in each) for each in found)

    def worst(self, cases: Iterable[int]) -> int:
        return max(cases, key=lambda case: (not self.passes(case), self.noise(case)))

    def _noise(self, result: Result) -> float:
        return float("inf") if isinstance(result, str) else self.criteria.noise(result)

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


def run_checks(
    path: Path,
    cases: Sequence[Case],
    criteria: Criteria,
    asked: Sequence[Provider],
    emulation_for: Callable[[ir.Model], Pass | None],
    progress: Progress,
) -> Outcome:
    """Check on the providers that were `asked` for, or with none, on every one that works here.

    `emulation_for` gives the pass that makes the CPU round a graph as other hardware would.
    """
    model = with_known_types(load_graph(path))
    emulation = emulation_for(model)
    outcome = Outcome(criteria.for_outputs(model, [case.expected for case in cases]), [])
    for check in list(_planned_checks(model, asked, emulated=emulation is not None)):
        results: list[Result] = []
        if check.status != "not run":
            progress(f"Validating on {check.label}")
            try:
                with _open(check, path, model, emulation) as session:
                    results = [_run(session, model, case, outcome.criteria) for case in cases]
            except sessions.SessionError as error:
                results = [error.cause] * len(cases)
        outcome.results.append((check, results))
    return outcome


def _planned_checks(model: ir.Model, asked: Sequence[Provider], emulated: bool) -> Iterator[Check]:
    """Each one that is to run counts as failed until it has passed."""
    owner = tied_to(model)
    for provider in asked or all_providers():
        reason = why_unavailable(provider) or why_unsuitable(provider, owner)
        if reason is not None and asked:
            require(provider)
            raise ProviderError(
                f"Provider {provider.name} cannot run this export: {reason}.",
                "Export again for it.",
            )
        if reason is not None:
            yield Check(provider.name, "not run", reason=reason)
        elif not provider.is_host:
            yield Check(provider.name, "failed", offloaded=True)
        else:
            expanded = owner is not None
            ways = sorted({False, emulated}, reverse=expanded)
            yield from (Check(provider.name, "failed", way, expanded) for way in ways)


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


def _run(session: IsolatedSession, model: ir.Model, case: Case, criteria: Criteria) -> Result:
    try:
        outputs = session.run(as_input_types(case.sample.inputs, model))
    except sessions.SessionError as error:
        return f"{error.cause.rstrip('.')}, on {case.sample.label}"
    return criteria.compare_all(outputs, case.expected, case.sample.label)
