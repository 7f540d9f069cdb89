"""The guard resolver: from the results of the test cases to the export's domain and verdict."""

from __future__ import annotations

import copy
import itertools
import logging

from export_model import progress
from export_model.data.cases import Case
from export_model.errors import InputError
from export_model.report import Domain, Validation
from export_model.report.notes import add_note
from export_model.shapes.axes import format_sizes
from export_model.shapes.expressions import Expression
from export_model.shapes.input_checks import AxisRules
from export_model.validation.checks import Outcome
from export_model.validation.guards import noise_cases
from export_model.validation.guards.edge_shapes import IMPRACTICAL_TENSOR_SIZE, EdgeShapes
from export_model.validation.guards.guard_probes import GuardProbes
from export_model.validation.guards.narrowing import Narrowing
from export_model.validation.guards.shape_cases import add_edge_cases
from export_model.validation.guards.suite import ValidationSuite
from export_model.validation.guards.value_cases import ValueCases

logger = logging.getLogger(__name__)

_SIZES_SCANNED = 1 << 13


class GuardResolver:
    """Decides which guards an export keeps. Add cases, run them, and `update` with the results.

    A guard is dropped only if it was probed, and no probe failed. If it is a branch in the model's
    own code, both paths must also run the same ops.
    """

    def __init__(self, suite: ValidationSuite, is_lower_precision: bool) -> None:
        self.suite, self._probes = suite, GuardProbes(suite)
        self._values, self._narrowing = ValueCases(suite, is_lower_precision), Narrowing(suite)
        self._required_sizes = list(map(suite.sizes_of, suite.source.dataset.test))
        """The export must take these. A guard of a PyTorch op that one violates is never kept."""
        self._untried: list[str] = []
        self._kept: dict[Expression, str] = {}
        """Each guard that is kept, with the reason."""
        self._added: list[Expression] = []
        """Guards that tracing missed, which exclude a case that failed."""

    def add_cases(self, with_texts: bool = False) -> None:
        """Add all the cases that validation runs. `with_texts` adds a decoder's long texts."""
        noise_cases.require_fixable_noise(self.suite)
        self.suite.add_test_split()
        self._probes.add()
        progress.stage("Running the reference, at edge-case shapes")
        self._untried = add_edge_cases(self.suite)
        if with_texts:
            self._required_sizes += [case.sizes for case in self.suite.add_texts()]
        self._values.add()
        noise_cases.add_other_noise(self.suite)

    def add_minimal_cases(self) -> None:
        """Without validation, add one sample to save, and guard probes for the user's own code."""
        progress.stage("Running the reference")
        samples = self.suite.source.dataset.test
        if samples:
            smallest = min(samples, key=lambda x: sum(array.size for array in x.inputs.values()))
            self.suite.add_required(smallest)
        if self.suite.source.is_users_code:
            self._required_sizes = []
            self._probes.add()
        self._kept = dict.fromkeys(self._candidates(), "it was not probed")

    @property
    def has_guard_probes(self) -> bool:
        return bool(self._probes.by_guard)

    def _candidates(self) -> list[Expression]:
        guards, branches = self.suite.guards, self.suite.branches
        return [x for x in guards if x in branches or all(map(x.at, self._required_sizes))]

    def update(self, outcome: Outcome) -> None:
        """Decide again which guards and value ranges the export needs."""
        failed = [
            case
            for case in self.suite.cases
            if case.probe is None and (case.runs_traced_ops is False or not outcome.passes(case))
        ]
        reasons = {guard: self._reason_to_keep(guard, failed) for guard in self._candidates()}
        self._kept = {guard: reason for guard, reason in reasons.items() if reason is not None}
        for case in filter(self._meets_guards, failed):
            violated = (guard for guard in reasons if not guard.at(case.sizes))
            self._kept |= dict.fromkeys(violated, f"{case.sample.label} fails")
        self._values.update(outcome)
        for case in self.suite.cases:
            branches = [x for x in self.suite.violated_branches(case.sizes) if x in self._kept]
            if case.required and branches:
                raise InputError(
                    f"At the sizes of {case.sample.label}, the model takes another branch "
                    f"than on the example. The graph holds only if {branches[0].text}.",
                    "Leave that sample out, export once for each branch, or write both as one "
                    "computation, as `x[:, :128]` needs no `if`."
                    if self.suite.source.is_users_code
                    else "Fix that axis with --shape.",
                )

    def _reason_to_keep(self, guard: Expression, failed: list[Case]) -> str | None:
        if guard not in self._probes.by_guard:
            return "it could not be probed in full"
        if guard in self.suite.branches and not self._probes.is_harmless(guard):
            return "the model's other path was not seen to run the same ops"
        probe = next((case for case in self._probes.by_guard[guard] if case in failed), None)
        return None if probe is None else f"its probe {probe.sample.label} fails"

    def _meets_guards(self, case: Case) -> bool:
        return all(guard.at(case.sizes) for guard in (*self._kept, *self._added))

    def cases_in_domain(self) -> list[Case]:
        """Return the cases that must pass."""
        return [x for x in self.suite.cases if self._meets_guards(x) and self._values.includes(x)]

    def reported_cases(self) -> list[Case]:
        """Return those that are not value probes, which have looser thresholds."""
        return [case for case in self.cases_in_domain() if case.probe is None]

    def validation(self, outcome: Outcome) -> Validation:
        """Give the verdict. The figures of a value probe are included only if it fails."""
        cases = self.cases_in_domain()
        return outcome.validation([x for x in cases if x.probe is None or not outcome.passes(x)])

    def worst_case(self, outcome: Outcome) -> Case:
        """Return the case to repair. A sample that fails says more than a value probe does."""
        worst = outcome.worst(self.reported_cases())
        return outcome.worst(self.cases_in_domain()) if outcome.passes(worst) else worst

    def add_cases_near(self, failed: Case, outcome: Outcome) -> bool:
        """Add the cases that show how far `exclude` has to go. If there are any, run them first."""
        is_optional_shape = failed.probe is None and not failed.required
        if not is_optional_shape or not any(map(outcome.passes, self.reported_cases())):
            return False
        return self._narrowing.add_larger_cases(self._simplest_failure(failed, outcome))

    def _simplest_failure(self, failed: Case, outcome: Outcome) -> Case:
        """Prefer a failure at which fewer axes are small, as the others are then not at fault."""
        small_axes = self._narrowing.small_axes
        axes = set(small_axes(failed))
        others = (x for x in self.reported_cases() if set() < set(small_axes(x)) < axes)
        failures = itertools.filterfalse(outcome.passes, others)
        return min(failures, key=lambda case: len(small_axes(case)), default=failed)

    def exclude(self, failed: Case, outcome: Outcome) -> bool:
        """Try to narrow the domain so that it leaves out a failure. Returns whether it did."""
        if failed.probe is not None:
            return self._values.exclude(failed, failed.probe)
        passed = [case.sizes for case in self.reported_cases() if outcome.passes(case)]
        if failed.required or not passed:
            return False
        failed = self._simplest_failure(failed, outcome)
        guards = self._narrowing.guards(failed, [*passed, *self._required_sizes, self.suite.traced])
        logger.debug("Guards that would exclude %s: %s", failed.sample.label, guards)
        self._added += map(Expression, guards)
        if guards:
            add_note(
                f"The export differs from the original at {format_sizes(failed.sizes)}, so its "
                f"domain requires {' and '.join(Expression(guard).text for guard in guards)}."
            )
        return bool(guards)

    def domain(self, validated: bool) -> tuple[AxisRules, Domain]:
        """Describe the supported inputs, and what was tried, for the report."""
        suite, candidates = self.suite, self._candidates()
        for guard in suite.guards:
            reason = "its probes pass" if guard in candidates else "a required sample violates it"
            action = "Keeping" if guard in self._kept else "Dropping"
            logger.debug("%s the guard %s: %s", action, guard.text, self._kept.get(guard, reason))
        guards = [*self._kept, *self._added, *suite.inherited_guards]
        rules, domain = _simplify_guards(guards, suite)
        tried = self.reported_cases() if validated else []
        domain.tried = {axis: sorted({case.sizes[axis] for case in tried}) for axis in suite.traced}
        domain.untried = self._untried + self._values.untried()
        domain.values = self._values.ranges
        domain.probes = [case.probe.label for case in self.cases_in_domain() if case.probe]
        return rules, domain


def _simplify_guards(guards: list[Expression], suite: ValidationSuite) -> tuple[AxisRules, Domain]:
    """Turn the guards that bound one axis into its minimum or limit, and list the others.

    A guard is remote if no shape that is of practical use, and that the source model itself
    supports, violates it.
    """
    rules = copy.deepcopy(suite.source.axis_rules)
    for axis, size in suite.traced.items():
        on_axis = [guard for guard in guards if guard.axes == {axis}]
        if on_axis and (bounds := _bounds(on_axis, axis, size, rules.get(axis, {}))):
            rules.setdefault(axis, {}).update(bounds)
    shapes, domain = EdgeShapes(rules, suite.workload, suite.traced, suite.traced), Domain()
    for guard in guards:
        if _follows_from(rules, guard):
            continue
        others = [] if guard in suite.inherited_guards else suite.inherited_guards
        is_practical = any(
            all(other.at(boundary.outside) for other in others)
            and suite.workload.largest_tensor(boundary.outside) < IMPRACTICAL_TENSOR_SIZE
            for boundary in shapes.boundaries(guard)
        )
        (domain.conditions if is_practical else domain.remote_conditions).append(guard.text)
    return rules, domain


def _bounds(
    guards: list[Expression], axis: str, traced: int, rule: dict[str, int]
) -> dict[str, int]:
    """Scan for an axis's minimum and limit. A guard that they do not imply is still enforced."""

    def holds(size: int) -> bool:
        return all(guard.at({axis: size}) for guard in guards)

    step, bounds = rule.get("multiple", 1), {}
    start = max(step, rule.get("minimum", 1))
    minimum = next((n for n in range(start, traced) if n % step == 0 and holds(n)), traced)
    if minimum > start:
        bounds["minimum"] = minimum
    constants = (n for guard in guards for n in guard.constants if n < 1 << 16)
    end = max(_SIZES_SCANNED, 4 * max([traced, *constants]))
    limit = next(n for n in range(end, traced - 1, -1) if n == traced or holds(n))
    is_new_limit = 2 * limit < end and limit < rule.get("limit", end)
    if is_new_limit and not any(holds(end << power) for power in range(12)):
        bounds["limit"] = limit
    return bounds


def _follows_from(rules: AxisRules, guard: Expression) -> bool:
    if len(guard.axes) != 1:
        return False
    (axis,) = guard.axes
    rule = rules.get(axis, {})
    if not 0 < rule.get("limit", 0) <= 1 << 16:
        return False
    sizes = range(rule.get("minimum", 0), rule["limit"] + 1)
    return all(guard.at({axis: n}) for n in sizes if n % rule.get("multiple", 1) == 0)
