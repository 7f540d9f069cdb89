"""From the results of the trials to the sizes at which the export holds."""

from __future__ import annotations

import itertools

from export_model.report import Domain
from export_model.samples.conforming import AxisRules
from export_model.samples.expressions import Expression, Sizes
from export_model.validation import domain
from export_model.validation.checks import Outcome
from export_model.workflow.original import Original
from export_model.workflow.trials import Trial, Trials


class Judge:
    """A condition is dropped only if its other side was tried, and nothing failed there."""

    def __init__(self, original: Original, trials: Trials, vouched_for: list[Sizes]) -> None:
        """A condition that one of `vouched_for` breaks is dropped in any case."""
        self._original, self._trials = original, trials
        self._open = [x for x in trials.conditions if all(x.at(sizes) for sizes in vouched_for)]
        self._vouched_for = vouched_for
        self._added: list[Expression] = []
        self._kept = list(self._open)

    def weigh(self, outcome: Outcome) -> None:
        trials = self._trials
        failed = [trial for index, trial in enumerate(trials.all) if not outcome.passes(index)]
        self._kept = [
            condition
            for condition in self._open
            if condition not in trials.witnesses
            or any(trial in failed for trial in trials.witnesses[condition])
        ]
        for trial in failed:
            if self._accepts(trial):
                self._kept += [x for x in self._open if not x.at(trial.sizes)]

    def _accepts(self, trial: Trial) -> bool:
        return all(each.at(trial.sizes) for each in (*self._kept, *self._added))

    def counted(self) -> list[int]:
        """The trials inside the domain, which all must pass."""
        return [index for index, trial in enumerate(self._trials.all) if self._accepts(trial)]

    def worst(self, outcome: Outcome) -> int:
        return outcome.worst(self.counted())

    def narrow(self, failed: Trial, outcome: Outcome) -> bool:
        """Leave a size of our own choosing out of the domain, if it differs in kind from all that
        passed: it is smaller, or parts axes that were always equal. Says whether it did.
        """
        trials = self._trials.all
        passed = [trials[index].sizes for index in self.counted() if outcome.passes(index)]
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
        ran = [trials.all[index].sizes for index in self.counted()] if validated else []
        stated.tried = {axis: sorted({sizes[axis] for sizes in ran}) for axis in trials.traced}
        stated.untried = trials.untried
        return rules, stated
