"""From the results of the trials to the sizes and values at which the export holds."""

from __future__ import annotations

import itertools

from export_model.errors import InputError
from export_model.report import Domain
from export_model.samples.conforming import AxisRules
from export_model.samples.expressions import Expression, Sizes
from export_model.samples.ranges import are_within
from export_model.validation import domain
from export_model.validation.checks import Outcome
from export_model.workflow.original import Original
from export_model.workflow.trials import Trial, Trials
from export_model.workflow.value_trials import ValueTrials


class Judge:
    """A condition is dropped only if its other side was tried, and nothing failed there.

    Where the model's own code branches on it, both sides must also run the same operations.
    """

    def __init__(
        self, original: Original, trials: Trials, values: ValueTrials, vouched_for: list[Sizes]
    ) -> None:
        """An assumption of PyTorch's that one of `vouched_for` breaks is dropped in any case."""
        self._original, self._trials, self._values = original, trials, values
        self._open = [
            x for x in trials.conditions if x in trials.branches or all(map(x.at, vouched_for))
        ]
        self._vouched_for = vouched_for
        self._added: list[Expression] = []
        self._kept = list(self._open)

    def weigh(self, outcome: Outcome) -> None:
        trials = self._trials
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
                    if self._original.is_users_code
                    else "Fix that axis with --shape.",
                )

    def _accepts(self, trial: Trial) -> bool:
        return all(each.at(trial.sizes) for each in (*self._kept, *self._added))

    def counted(self) -> list[int]:
        """The trials inside the domain, which all must pass."""
        values = self._values
        return [
            index
            for index, trial in enumerate(self._trials.all)
            if self._accepts(trial)
            and trial not in values.inconclusive
            and (trial.required or are_within(trial.case.sample.inputs, values.ranges))
        ]

    def samples(self) -> list[int]:
        """Those of them that are no probes of values. They give the figures in the report."""
        return [index for index in self.counted() if self._trials.all[index].probe is None]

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
        trials = self._trials.all
        passed = [trials[index].sizes for index in self.samples() if outcome.passes(index)]
        if failed.required or not passed:
            return False
        passed += [*self._vouched_for, self._trials.traced]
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
        trials, inherited = self._trials, [*map(Expression, self._original.inherited_conditions)]
        conditions = [*self._kept, *self._added, *inherited]
        rules, stated = domain.state(
            conditions, self._original.axis_rules, trials.workload, trials.traced, inherited
        )
        ran = [trials.all[index].sizes for index in self.samples()] if validated else []
        stated.tried = {axis: sorted({sizes[axis] for sizes in ran}) for axis in trials.traced}
        stated.untried = trials.untried + self._values.untried()
        stated.values = self._values.ranges
        probes = (trials.all[index].probe for index in self.counted())
        stated.probes = [probe.label for probe in probes if probe is not None]
        return rules, stated
