"""Running a saved graph on its test cases, with one check for each provider."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.errors import ProviderError
from export_model.graph import query as q
from export_model.graph.analysis.bf16 import computes_in_bf16
from export_model.graph.analysis.randomness import random_nodes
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
    required_provider,
    why_left_to_the_cpu,
)
from export_model.providers.provider import Provider
from export_model.report import Check, Comparison, Validation
from export_model.report.notes import add_note
from export_model.report.validation import BF16_EMULATED
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.forced_decisions import (
    forced_case,
    forced_graph_and_criteria,
    forces_quantizers,
    may_be_ties,
    with_forced_run,
)
from export_model.validation.metrics.measures import NOT_FINITE, with_rms_error
from export_model.validation.metrics.profiles import TINY
from export_model.validation.runs import Run, run_cases
from export_model.validation.verdict import verdict

logger = logging.getLogger(__name__)

_EMULATIONS_FOR_TINY_OUTPUTS = 4
_BF16_MARGIN_DB = 2
"""OpenVINO's own conversion truncates half of the numbers. That gives a layer's input, which is one
of its three roundings, 2.5 times the error power of rounding to nearest."""
CaseResult = list[Comparison] | str
"""One case in one check: each output's comparison, or the error that stopped the run."""
Observer = Callable[[Check, Case, Arrays], None]
"""Is shown the export's outputs for each case, which are not kept."""


@dataclass
class Outcome:
    """Every check's result on every case, before it is decided which cases are in the domain."""

    criteria: Criteria
    results: list[tuple[Check, dict[Case, CaseResult]]]

    def _results_of(self, case: Case) -> list[tuple[Check, CaseResult]]:
        return [(check, results[case]) for check, results in self.results if results]

    def criteria_of(self, case: Case) -> Criteria:
        return _for_case(self.criteria, case)

    def passes(self, case: Case) -> bool:
        return self.finite_failures(case) == []

    def finite_failures(self, case: Case) -> list[Comparison] | None:
        """Return what failed, or None if a run stopped or gave a wrong NaN or infinity."""
        failures = []
        for _, result in self._results_of(case):
            if isinstance(result, str) or any(output.problem in NOT_FINITE for output in result):
                return None
            failures += [output for output in result if not output.passed]
        return failures

    def error_ratio(self, case: Case) -> float:
        """Return the largest error of any check, as a multiple of its limit."""
        criteria = self.criteria_of(case)
        return max(
            math.inf
            if isinstance(result, str)
            else criteria.with_margin(check.margin_db).error_ratio(result)
            for check, result in self._results_of(case)
        )

    def worst(self, cases: Iterable[Case]) -> Case:
        return max(cases, key=lambda case: (not self.passes(case), self.error_ratio(case)))

    def validation(self, cases: Sequence[Case]) -> Validation:
        """Give the verdict on these cases alone."""
        checks = []
        for planned, results in self.results:
            check = dataclasses.replace(planned, comparisons=[])
            for result in (results[case] for case in cases if results):
                if isinstance(result, str):
                    check.reason = check.reason or result
                else:
                    check.comparisons += result
            if not check.reason and check.comparisons and all(x.passed for x in check.comparisons):
                check.status = "passed"
            checks.append(check)
        return verdict(checks, self.criteria)


@dataclass(frozen=True)
class ProvidersToCheck:
    """Where a graph is checked."""

    asked: Sequence[Provider]
    """Those that the user asked for. With none, all that work here and are not opt-in."""
    emulated: Provider
    """The provider whose kernels the CPU emulates."""
    emulation_for: Callable[[ir.Model, Kernels], Pass | None]
    """Returns the pass that makes the CPU round a graph as those kernels would."""
    named: Provider | None = None
    """The provider of --optimize-for. The user chose it, so it may run on a software GPU."""

    def emulations(self, model: ir.Model, kernels: Kernels, cases: Sequence[Case]) -> list[Pass]:
        """Return the passes that emulate `kernels`, or none if the graph needs no emulation.

        Emulated rounding is random, and one run says little about a tiny output.
        """
        count = _EMULATIONS_FOR_TINY_OUTPUTS if any(map(has_tiny_output, cases[:1])) else 1
        passes = (self.emulation_for(model, seeded) for seeded in kernels.with_seeds(count))
        return [step for step in passes if step is not None]


def has_tiny_output(case: Case) -> bool:
    return any(0 < array.size < TINY for array in case.expected.values())


def with_output_profiles(criteria: Criteria, model: ir.Model, cases: Sequence[Case]) -> Criteria:
    """Tell the criteria how much each output varies, which probes and resized copies don't show."""
    real = [case for case in cases if case.probe is None and not case.is_resized] or cases
    return criteria.for_outputs(model, [x.expected for x in real], [x.sample.inputs for x in real])


def run_checks(
    path: Path,
    cases: Sequence[Case],
    criteria: Criteria,
    to_check: ProvidersToCheck,
    observe: Observer | None = None,
    prepare: Callable[[Check], None] | None = None,
) -> Outcome:
    """Run the file at `path` on every case and every provider.

    `prepare` is called before each check, and may give the cases other inputs for it.
    """
    model = with_known_types(load_graph(path))
    emulations = to_check.emulations(model, to_check.emulated.kernels, cases)
    outcome = Outcome(with_output_profiles(criteria, model, cases), [])
    _note_randomness(model)
    has_bf16 = any(map(computes_in_bf16, model.graph))
    for check in list(_planned_checks(model, to_check, emulated=bool(emulations))):
        results = {}
        if check.status != "not run":
            if has_bf16 and not provider_named(check.provider).has_bf16_kernels:
                _mark_bf16_as_emulated(check, model)
            if prepare is not None:
                prepare(check)
            stage = f"Validating on {check.label}"
            results = run_check(
                stage, check, path, model, emulations, cases, outcome.criteria, observe
            )
        outcome.results.append((check, results))
    return outcome


def _note_randomness(model: ir.Model) -> None:
    kinds = sorted({node.op_type for node in random_nodes(model)})
    if kinds:
        add_note(
            f"The model is random ({', '.join(kinds)}), so both sides were given the same noise "
            "in place of those ops. The file still draws its own on each run."
        )
    if "Dropout" in kinds:
        add_note(
            "A Dropout can run in training mode. If that is a mistake, call eval() and export the "
            "original again. onnxruntime's optimizer may remove that Dropout, from either file."
        )


def _mark_bf16_as_emulated(check: Check, model: ir.Model) -> None:
    """Give the check a margin too, except beside int8, where bf16 causes little of the error."""
    check.bf16 = BF16_EMULATED
    is_quantized = any(value.dtype == q.INT8 for value in model.graph.initializers.values())
    if not is_quantized:
        check.margin_db = max(check.margin_db, _BF16_MARGIN_DB)


def run_check(
    stage: str,
    check: Check,
    path: Path | None,
    model: ir.Model,
    emulations: Sequence[Pass],
    cases: Sequence[Case],
    criteria: Criteria,
    observe: Observer | None = None,
) -> dict[Case, CaseResult]:
    """Run one check. An emulated one runs with each of `emulations`, and averages their errors."""
    rounds = list(emulations) if check.emulated else [None]
    progress.stage(stage, len(rounds) * len(cases))
    runs: dict[Case, list[Run]] = {case: [] for case in cases}
    results: dict[Case, CaseResult] = {}

    def take(case: Case, run: Run) -> None:
        if observe is not None and not isinstance(run, str):
            observe(check, case, run)
        runs[case].append(run)
        if len(runs[case]) == len(rounds):
            results[case] = _compare(runs.pop(case), case, criteria.with_margin(check.margin_db))

    def take_in_place(case: Case, step: Case, run: Run) -> None:
        if isinstance(earlier := results[case], list):
            result = _compare([run], step, criteria.with_margin(check.margin_db))
            if not isinstance(result, str):
                result = earlier + [dataclasses.replace(x, in_place=True) for x in result]
            results[case] = result

    try:
        for emulation in rounds:
            run_cases(check, path, model, emulation, cases, take, take_in_place)
    except sessions.SessionError as error:
        logger.debug("No session opens on %s: %s", check.label, error.cause)
        return dict.fromkeys(cases, error.cause)
    tied = {
        case: result
        for case, result in results.items()
        if case.decision_operands and not isinstance(result, str) and may_be_ties(result)
    }
    return results | (_with_ties_forced(check, model, emulations, tied, criteria) if tied else {})


def _with_ties_forced(
    check: Check,
    model: ir.Model,
    emulations: Sequence[Pass],
    failed: Mapping[Case, list[Comparison]],
    criteria: Criteria,
) -> dict[Case, CaseResult]:
    """Run failed cases again, with the operands of the reference's decisions."""
    keys = next(iter(failed)).decision_operands or {}
    is_quantized = forces_quantizers(model, keys)
    model, criteria = forced_graph_and_criteria(model, keys, criteria)
    cases = {case: forced_case(case, model) for case in failed}
    stage, copy = f"Looking for near ties on {check.label}", dataclasses.replace(check)
    forced = run_check(stage, copy, None, model, emulations, list(cases.values()), criteria)
    results: dict[Case, CaseResult] = {}
    for case, own in failed.items():
        result = forced[cases[case]]
        if isinstance(result, str):
            logger.debug("The run with forced decisions stopped: %s", result)
        elif not is_quantized or all(x.passed for x in result):
            # In a probe such as a constant image, every detection may be a tie.
            results[case] = with_forced_run(() if case.probe else own, result, criteria)
    return results


def emulated_check(model: ir.Model, provider: Provider) -> Check:
    """Plan the check in which the CPU emulates `provider`."""
    expanded = required_provider(model) is not None
    check = Check(host().name, "failed", emulated=True, expanded=expanded)
    if provider.kernels.inexact_nodes(model):
        check.kernels_of, check.margin_db = provider.name, provider.kernels.margin_db
    return check


def _planned_checks(model: ir.Model, to_check: ProvidersToCheck, emulated: bool) -> Iterator[Check]:
    """Yield each provider's checks. One that is to run counts as failed until it has passed."""
    required, asked = required_provider(model), to_check.asked
    usual = [each for each in all_providers() if not each.is_opt_in or each == to_check.named]
    for provider in asked or usual:
        if provider.is_opt_in:
            _require_right(provider, model)
        why_not = why_unavailable if asked or provider == to_check.named else why_not_by_default
        reason = why_not(provider) or why_unsuitable(provider, required)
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
            checks = [Check(provider.name, "failed", expanded=required is not None)]
            is_for_another = to_check.named is not None and not to_check.named.is_host
            if emulated and is_for_another and provider.kernels.sums_in_fp16:
                reason = "this CPU sums fp16 in fp16, which the export is not built for"
                checks = [Check(provider.name, "not run", reason=reason)]
            if emulated:
                checks.append(emulated_check(model, to_check.emulated))
            yield from checks if required is None else reversed(checks)


def _require_right(provider: Provider, model: ir.Model) -> None:
    require(provider)
    if (fault := provider.known_fault(model)) is not None:
        raise ProviderError(
            f"{provider.title} would give wrong results for this model: {fault}.",
            f"Use --optimize-for {host().name}, with the {host().name} provider.",
        )


def _for_case(criteria: Criteria, case: Case) -> Criteria:
    return criteria.with_margin(-case.allowance_db).for_sample(case.sample)


def _compare(runs: Sequence[Run], case: Case, criteria: Criteria) -> CaseResult:
    outputs = []
    for run in runs:
        if isinstance(run, str):
            return run
        outputs.append(run)
    if case.decision_operands:  # each run may have other detections
        del outputs[1:]
    typical = {
        name: with_rms_error([arrays[name] for arrays in outputs], expected)
        for name, expected in case.expected.items()
        if name in outputs[0]
    }
    criteria = _for_case(criteria, case)
    return criteria.compare_all(typical, case.expected, case.sample.label, case.sample.inputs)
