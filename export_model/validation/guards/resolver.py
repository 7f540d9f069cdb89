"""From the results of the trials to the sizes and values at which the export holds."""

from __future__ import annotations

import itertools

from export_model.errors import InputError
from export_model.report import Domain, Validation
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.input_checks import AxisRules
from export_model.shapes.value_ranges import are_within
from export_model.validation.checks import Outcome
from export_model.validation.guards import domain, reference_checks
from export_model.validation.guards.shape_cases import Trial, ValidationCases
from export_model.validation.guards.value_cases import ValueCases
from export_model.validation.source import CapturedGraph, SourceModel


def prepare_cases(
    source: SourceModel,
    captured: CapturedGraph,
    *,
    validate: bool,
    is_rounded: bool,
    long_text: Sizes | None,
) -> GuardResolver:
    """Choose the cases that an export is tested on, and run the source model on each."""
    cases, samples = ValidationCases(source, captured), source.dataset.test
    values = ValueCases(source, cases, is_rounded)
    vouched_for = [cases.sizes_of(sample) for sample in samples]
    if validate:
        reference_checks.refuse_random(captured.model)
        cases.add_samples(samples)
        reference_checks.refuse_empty_outputs(cases.cases)
        cases.add_both_sides()
        cases.add_telling_sizes()
        if long_text is not None:
            cases.add_text(long_text)
            vouched_for.append(cases.all[-1].sizes)
        values.add(captured.model)
    else:  # one small case is enough for `validate` to work later
        by_size = sorted(samples, key=lambda x: sum(array.size for array in x.inputs.values()))
        cases.add_samples(by_size[:1])
        if source.is_users_code:
            vouched_for = []
            cases.add_both_sides()
    return GuardResolver(source, cases, values, vouched_for)


class GuardResolver:
    """A condition is dropped only if its other side was tried, and nothing failed there.

    Where the model's own code branches on it, both sides must also run the same operations.
    """

    def __init__(
        self,
        source: SourceModel,
        trials: ValidationCases,
        values: ValueCases,
        vouched_for: list[Sizes],
    ) -> None:
        """An assumption of PyTorch's that one of `vouched_for` breaks is dropped in any case."""
        self._source, self.cases, self._values = source, trials, values
        self._open = [
            x for x in trials.conditions if x in trials.branches or all(map(x.at, vouched_for))
        ]
        self._vouched_for = vouched_for
        self._added: list[Expression] = []
        self._kept = list(self._open)

    @property
    def needs_results(self) -> bool:
        """Whether running the cases could show that a guard is not needed."""
        return bool(self.cases.witnesses)

    def validation(self, outcome: Outcome) -> Validation:
        """Give the verdict on the cases inside the domain.

        A probe has thresholds of its own, so its figures are shown only if it fails.
        """
        failed = [index for index in self.counted() if not outcome.passes(index)]
        return outcome.validation(sorted({*self.samples(), *failed}))

    def update(self, outcome: Outcome) -> None:
        trials = self.cases
        failed = [
            trial
            for index, trial in enumerate(trials.all)
            if trial.probe is None and (trial.same_ops is False or not outcome.passes(index))
        ]
        self._kept = [
            condition
            for condition in self._open
            if condition not in trials.witnesses
            or (condition in trials.branches and not trials.is_harmless(condition))
            or any(trial in failed for trial in trials.witnesses[condition])
        ]
        for trial in failed:
            if self._accepts(trial):
                self._kept += [x for x in self._open if not x.at(trial.sizes)]
        self._values.weigh(outcome)
        for trial in trials.all:
            broken = [x for x in trials.broken_branches(trial.sizes) if x in self._kept]
            if trial.required and broken:
                raise InputError(
                    f"At the sizes of {trial.case.sample.label}, the model takes another branch "
                    f"than on the example. The graph holds only if {broken[0].text}.",
                    "Leave that sample out, export once for each branch, or write both as one "
                    "computation, as `x[:, :128]` needs no `if`."
                    if self._source.is_users_code
                    else "Fix that axis with --shape.",
                )

    def _accepts(self, trial: Trial) -> bool:
        return all(each.at(trial.sizes) for each in (*self._kept, *self._added))

    def counted(self) -> list[int]:
        """The trials inside the domain, which all must pass."""
        values = self._values
        return [
            index
            for index, trial in enumerate(self.cases.all)
            if self._accepts(trial)
            and trial not in values.inconclusive
            and (trial.required or are_within(trial.case.sample.inputs, values.ranges))
        ]

    def samples(self) -> list[int]:
        """Those of them that are no probes of values. They give the figures in the report."""
        return [index for index in self.counted() if self.cases.all[index].probe is None]

    def worst(self, outcome: Outcome) -> int:
        """A sample's failure says more than a probe's."""
        index = outcome.worst(self.samples())
        return outcome.worst(self.counted()) if outcome.passes(index) else index

    def narrow(self, failed: Trial, outcome: Outcome) -> bool:
        """Leave a size of our own choosing out of the domain, if it differs in kind from all that
        passed: it is smaller, or parts axes that were always equal. Or leave out the values of a
        probe. Says whether it did.
        """
        if failed.probe is not None:
            return self._values.exclude(failed.probe, failed.case.sample.inputs)
        trials = self.cases.all
        passed = [trials[index].sizes for index in self.samples() if outcome.passes(index)]
        if failed.required or not passed:
            return False
        passed += [*self._vouched_for, self.cases.traced]
        sizes = {axis: size for axis, size in failed.sizes.items() if axis.isidentifier()}
        least = {axis: min(each[axis] for each in passed) for axis in sizes}
        found = [f"{axis} >= {least[axis]}" for axis in sizes if sizes[axis] < least[axis]]
        found = found or [
            f"{a} == {b}"
            for a, b in itertools.combinations(sizes, 2)
            if sizes[a] != sizes[b] and all(each[a] == each[b] for each in passed)
        ]
        self._added += map(Expression, found)
        return bool(found)

    def statement(self, validated: bool) -> tuple[AxisRules, Domain]:
        trials, inherited = self.cases, [*map(Expression, self._source.inherited_guards)]
        conditions = [*self._kept, *self._added, *inherited]
        rules, stated = domain.state(
            conditions, self._source.axis_rules, trials.workload, trials.traced, inherited
        )
        ran = [trials.all[index].sizes for index in self.samples()] if validated else []
        stated.tried = {axis: sorted({sizes[axis] for sizes in ran}) for axis in trials.traced}
        stated.untried = trials.untried + self._values.untried()
        stated.values = self._values.ranges
        probes = (trials.all[index].probe for index in self.counted())
        stated.probes = [probe.label for probe in probes if probe is not None]
        return rules, stated
