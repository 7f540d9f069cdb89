"""The runs that an export is judged by: the original's samples, and others at telling sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from export_model.data import augmentation
from export_model.data.cases import Case
from export_model.errors import InputError, OriginalError
from export_model.graph.analysis.shapes import axis_role, ports
from export_model.graph.analysis.workload import Workload
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import described, shapes_at, sizes_of
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.limits import check_values
from export_model.validation.checks import RESIZED
from export_model.validation.criteria import TINY
from export_model.validation.guards import reference_checks
from export_model.validation.guards.domain import BEYOND_PRACTICE
from export_model.validation.guards.edge_shapes import Crossing, SizeChooser
from export_model.validation.guards.value_probes import Probe
from export_model.validation.source import CapturedGraph, SourceModel

_MOST_TRIALS = 64
_MOST_RETRACES = 12
_FEWEST_RETRACES = 2
_MOST_CLEARED_BRANCHES = 4
"""Each combination of their sides is tried."""
_RETRACED_NODES = 3000
"""In all further traces together, since tracing is slow."""
_ROWS_FOR_TINY_OUTPUTS = 18


@dataclass(eq=False)
class Trial:
    case: Case
    sizes: Sizes
    required: bool = False
    """Whether it is one of the original's own samples. Any other may be left out of the domain."""
    same_ops: bool | None = None
    """Where the original takes another branch, whether it still runs the traced operations."""
    probe: Probe | None = None
    """What was done to a sample's values, if this is such a trial."""


class ValidationCases:
    """It runs the original on each, so it is filled before the original is released."""

    def __init__(self, source: SourceModel, graph: CapturedGraph) -> None:
        self._source, self._captured = source, (captured := graph.model)
        self.ports = ports(captured.graph.inputs)
        self.workload = Workload(captured)
        self.traced = sizes_of(graph.traced_shapes, self.ports)
        natural = sizes_of(source.dataset.natural_shapes, self.ports)
        self._chooser = SizeChooser(source.axis_rules, self.workload, natural, self.traced)
        self._inherited = [Expression(text) for text in source.inherited_guards]
        self._seeds = itertools.count(1000)
        self._refused: list[Sizes] = []
        self.conditions = [Expression(text) for text in dict.fromkeys(graph.guards)]
        for condition in self.conditions:
            if unnamed := condition.axes - self.traced.keys():
                raise InputError(
                    f"The graph holds only if {condition.text}, but no axis is named "
                    f"'{min(unnamed)}'.",
                    "Name each dynamic axis with one plain word, such as 'sequence'.",
                )
        branches = [x for x in self.conditions if x.text in graph.branches]
        # A library's model is traced on its general path, such as upsampling to any given size.
        usual = [] if source.is_users_code else list(map(self.sizes_of, source.dataset.test))
        self._general = [x for x in branches if not all(map(x.at, usual))]
        self.branches = [x for x in branches if x not in self._general]
        """The conditions that the model's own code tests. The others are inside PyTorch's ops."""
        self.all: list[Trial] = []
        self.witnesses: dict[Expression, list[Trial]] = {}
        """For a condition whose other side was tried, the runs there."""
        self.untried: list[str] = []

    @property
    def cases(self) -> list[Case]:
        return [trial.case for trial in self.all]

    def sizes_of(self, sample: Sample) -> Sizes:
        return sizes_of({name: x.shape for name, x in sample.inputs.items()}, self.ports)

    def add_samples(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            sizes = self.sizes_of(sample)
            reference_checks.refuse_oversized(self.workload.largest_tensor(sizes), sample)
            case = Case(sample, self._source.reference(sample))
            self.all.append(Trial(case, sizes, True, self._same_ops(sample, sizes)))

    def broken_branches(self, sizes: Sizes) -> list[Expression]:
        return [branch for branch in self.branches if not branch.at(sizes)]

    def _same_ops(self, sample: Sample, sizes: Sizes) -> bool | None:
        """None if no branch is in question, or if a general one would explain any difference."""
        if not self.broken_branches(sizes):
            return None
        if self._source.runs_traced_ops(sample, sizes):
            return True
        return False if all(branch.at(sizes) for branch in self._general) else None

    def smallest(self) -> Trial:
        """One that is quick to run, and as sure to be in the domain as the samples are."""
        own = [trial for trial in self.all if trial.required]
        filled = [x for x in own if all(size for size in x.sizes.values())] or own
        least = {axis: min(trial.sizes[axis] for trial in filled) for axis in self.traced}
        needed = (x for x in self.conditions if all(x.at(trial.sizes) for trial in own))
        if self._source.dataset.knows_inputs and all(x.at(least) for x in needed):
            filled += filter(None, [self._try(least)])
        return min(filled, key=lambda trial: self.workload.values(trial.sizes))

    def add_telling_sizes(self) -> None:
        chooser, axes = self._chooser, list(self.traced)
        if (inputs := augmentation.padded(self.all[0].case.sample.inputs)) is not None:
            first = self.all[0].case.sample
            self.run(Sample(f"{first.label}, padded", inputs, first.held_out), self.all[0].sizes)
        if not axes:
            return
        self._first_of(chooser.rising(axes))
        self._first_of(chooser.primes(tied=False))
        if self._source.is_users_code or not all(map(self._has_odd_size, axes)):
            self._first_of(chooser.primes(tied=True))
        for axis in axes:
            if not self._has_odd_size(axis):
                odd = (x for size in chooser.odd_sizes(axis) for x in chooser.with_size(axis, size))
                if self._first_of(itertools.islice(filter(chooser.cheap, odd), 8)) is None:
                    self.untried.append(f"an odd {axis}: none that is cheap suits the original")
        for axis in axes:
            if self._source.is_users_code:
                for skipped in (0, 1):  # 1 is often special, so 2 is a low end too
                    self._first_of(itertools.islice(chooser.rising([axis]), skipped, None))
            self._add_high_end(axis)
        batch = next((axis for axis in axes if axis_role(axis) == "batch"), None)
        if batch is not None and any(0 < x.size < TINY for x in self.all[0].case.expected.values()):
            self._first_of(itertools.islice(chooser.with_size(batch, _ROWS_FOR_TINY_OUTPUTS), 1))

    def add_text(self, sizes: Sizes) -> None:
        """A decoder's long text. Unlike a size of our own choosing, it must pass."""
        sizes = {**self.all[0].sizes, **sizes}
        sample = self._generated(sizes)
        assert sample is not None
        sample.always_saved = False
        self.add_samples([sample])

    def _has_odd_size(self, axis: str) -> bool:
        return any(self._chooser.is_odd(axis, trial.sizes[axis]) for trial in self.all)

    def _add_high_end(self, axis: str) -> None:
        chooser, limit = self._chooser, self._chooser.limit(axis)
        tried = max(trial.sizes[axis] for trial in self.all)
        if limit is not None and self._first_of(chooser.with_size(axis, limit)) is not None:
            return
        if limit is not None:
            affordable = any(chooser.with_size(axis, limit))
            why = "the original refuses it" if affordable else "it is over the budget"
            self.untried.append(f"{axis}={limit}: {why}")
            halved = (chooser.far(axis, limit >> power) for power in range(3, 24))
            larger = itertools.takewhile(lambda size: size > tried, halved)
            self._first_of(
                x for size in larger for x in itertools.islice(chooser.with_size(axis, size), 1)
            )
        elif self._source.is_users_code:
            farther = chooser.with_size(axis, chooser.far(axis, tried))
            self._first_of(filter(chooser.cheap, farther))

    def add_both_sides(self) -> None:
        """Try each condition's other side, so that it can be dropped if the graph holds there."""
        crossed = [x for condition in self.conditions for x in self._cross(condition)]
        crossed += self._cross_together()
        if not self._source.is_users_code:
            return
        # Behind a condition, the model's code may branch again. The deepest is followed first.
        known = {condition.text for condition in self.conditions}
        outermost = sorted(dict.fromkeys(crossed), key=lambda x: not self.broken_branches(x.sizes))
        pending = [trial for trial in reversed(outermost) if trial.same_ops is not False]
        affordable = _RETRACED_NODES // (len(self._captured.graph) + 1)
        for _ in range(max(_FEWEST_RETRACES, min(_MOST_RETRACES, affordable))):
            if pending:
                pending += self._branches_behind(pending.pop(), known)
        for trial in pending:
            if trial not in outermost or self.broken_branches(trial.sizes):
                self._keep_conditions_before(trial.sizes)

    def is_harmless(self, branch: Expression) -> bool:
        """Whether its other side was seen to run the traced operations, and never any others."""
        found = {trial.same_ops for trial in self.witnesses.get(branch, [])}
        return True in found and False not in found

    def _cross_together(self) -> list[Trial]:
        """Two branches that each change nothing may set a flag for each other."""
        harmless = [x for x in self.branches if self.is_harmless(x)]
        for branch in harmless[_MOST_CLEARED_BRANCHES:]:
            del self.witnesses[branch]
        harmless = harmless[:_MOST_CLEARED_BRANCHES]
        if len(harmless) < 2:
            return []
        seen = {tuple(self.broken_branches(trial.sizes)) for trial in self.all}
        found = []
        for sizes in self._chooser.mixtures([x.sizes for b in harmless for x in self.witnesses[b]]):
            broken = tuple(self.broken_branches(sizes))
            if len(broken) < 2 or broken in seen or not set(broken) <= set(harmless):
                continue
            trial = self._try(sizes) if self._chooser.affordable(sizes) else None
            if trial is not None:
                found.append(trial)
                for branch in set(broken) & self.witnesses.keys():
                    self.witnesses[branch].append(trial)
            elif sizes in self._refused:
                continue
            else:
                self.witnesses.pop(broken[-1], None)
            seen.add(broken)
        return found

    def _branches_behind(self, trial: Trial, known: set[str]) -> list[Trial]:
        texts = self._source.guards_at(trial.case.sample)
        if texts is None:
            self._keep_conditions_before(trial.sizes)
            return []
        there = SizeChooser(self._source.axis_rules, self.workload, trial.sizes, trial.sizes)
        inner = map(Expression, texts)
        fresh = [x for x in inner if x.text not in known and x.axes <= trial.sizes.keys()]
        known.update(condition.text for condition in fresh)
        found = []
        for sizes in (crossing.outside for each in fresh for crossing in there.crossings(each)):
            before = [x for x in self.witnesses if not x.at(sizes) and not x.at(trial.sizes)]
            if not before or self.workload.largest_tensor(sizes) >= BEYOND_PRACTICE:
                continue
            is_new = all(each.sizes != sizes for each in self.all)
            if self._chooser.affordable(sizes) and (witness := self._try(sizes)) is not None:
                for condition in before:
                    self.witnesses[condition].append(witness)
                found += [witness] if is_new and witness.same_ops is not False else []
            elif sizes not in self._refused:
                self._keep_conditions_before(sizes)
        return found

    def _keep_conditions_before(self, sizes: Sizes) -> None:
        """There is a branch at these sizes that could not be followed."""
        self.witnesses = {x: found for x, found in self.witnesses.items() if x.at(sizes)}

    def _cross(self, condition: Expression) -> list[Trial]:
        chooser, found, farther = self._chooser, [], list[Trial]()
        crossings = chooser.crossings(condition, self.conditions)
        for crossing in crossings:
            if not chooser.affordable(crossing.outside):
                continue
            trial = self._try(crossing.outside)
            if trial is None:
                if crossing.outside not in self._refused:
                    return []
                continue
            found.append(trial)
            if self._source.is_users_code and chooser.cheap(crossing.inside):
                self._try(crossing.inside)
            # At the very edge of an inequality, as in max(), both paths may give the same.
            if self._source.is_users_code or {"<", ">"} & set(condition.text):
                farther += filter(None, [self._past_the_edge(condition, crossing)])
        if not crossings:  # an empty tensor may be all that breaks it
            empty = ({**self.traced, axis: 0} for axis in sorted(condition.axes))
            breaking = [x for x in empty if not condition.at(x) and self._source.is_users_code]
            if (trial := self._first_of(breaking)) is not None:
                self.witnesses[condition] = [trial]
            return []
        if found:
            self.witnesses[condition] = found + farther
        return found

    def _past_the_edge(self, condition: Expression, crossing: Crossing) -> Trial | None:
        """It breaks no more conditions than the edge does, or its failure could be another's."""
        holding = [x for x in self.conditions if x.at(crossing.outside)]
        choices = (
            sizes
            for sizes in self._chooser.beyond(crossing)
            if not condition.at(sizes) and all(x.at(sizes) for x in holding)
        )
        return self._first_of(itertools.islice(filter(self._chooser.cheap, choices), 4))

    def replace(self, trial: Trial) -> None:
        """Repair has seen this trial, so draw another of its size for the verdict, if possible."""
        trial.case.sample.held_out = False
        sample = self._generated(trial.sizes)
        if sample is not None:
            sample.label += ", drawn again"
            self.run(sample, trial.sizes)

    def _generated(self, sizes: Sizes) -> Sample | None:
        generator, seed = self._source.dataset.generator, next(self._seeds)
        return None if generator is None else generator.test_sample(sizes, seed)

    def _first_of(self, choices: Iterable[Sizes]) -> Trial | None:
        return next(filter(None, map(self._try, choices)), None)

    def _try(self, sizes: Sizes) -> Trial | None:
        """None if the original does not take these sizes, or if there are enough trials."""
        earlier = next((x for x in self.all if x.sizes == sizes and not x.probe), None)
        are_enough = sum(not trial.required for trial in self.all) >= _MOST_TRIALS
        if earlier is not None or sizes in self._refused or are_enough:
            return earlier
        if self._chooser.allowed(sizes) and all(each.at(sizes) for each in self._inherited):
            for sample in self._samples_at(sizes):
                if (trial := self.run(sample, sizes)) is not None:
                    return trial
        self._refused.append(sizes)
        return None

    def _samples_at(self, sizes: Sizes) -> Iterable[Sample]:
        first = self.all[0].case.sample
        shapes = shapes_at(sizes, self.ports, {name: x.shape for name, x in first.inputs.items()})
        # A tokenizer, say, makes nothing shorter than its special tokens. Cropping still can.
        with contextlib.suppress(ValueError, IndexError):
            drawn = self._generated(sizes)
            if drawn is not None and self.sizes_of(drawn) == sizes:
                yield drawn
                return
        try:
            check_values(shapes.values(), "The sample")
            inputs = augmentation.resized(first.inputs, shapes)
        except (InputError, IndexError):  # too large, or there is nothing to repeat
            return
        for each in (
            augmentation.with_variation(augmentation.without_repeats(inputs, first.inputs)),
            inputs,
        ):
            yield Sample(f"{first.label}{RESIZED}{described(sizes)}", each, first.held_out)

    def run(self, sample: Sample, sizes: Sizes) -> Trial | None:
        """Add a trial of our own making. None if the original does not take it."""
        try:
            expected = self._source.reference(sample)
        except OriginalError:
            return None  # the sample is our guess, so the original's refusal is no fault
        if expected.keys() != self.all[0].case.expected.keys():
            # The model returns other things at this size, which the graph cannot.
            expected = {f"{name} (at this size)": x for name, x in expected.items()}
        elif _has_nan(expected) and not _has_nan(self.all[0].case.expected):
            return None
        self.all.append(Trial(Case(sample, expected), sizes, False, self._same_ops(sample, sizes)))
        return self.all[-1]


def _has_nan(outputs: Arrays) -> bool:
    return any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values())
