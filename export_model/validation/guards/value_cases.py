"""Trials on other values than the samples', and over many steps of state that is fed back."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from export_model.data import augmentation
from export_model.data.cases import Case
from export_model.data.rollout import Rollout
from export_model.errors import OriginalError
from export_model.graph import query as q
from export_model.graph.analysis.input_uses import rests_on_order_of_ties, state_pairs
from export_model.report import Comparison, ValueRange
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.decoder import DecoderSpec
from export_model.shapes.value_ranges import are_within
from export_model.validation.checks import Outcome
from export_model.validation.criteria import TINY, Criteria
from export_model.validation.guards.shape_cases import Trial, ValidationCases
from export_model.validation.guards.value_probes import (
    ALLOWANCE_DB,
    Probe,
    Ranges,
    ValueProbes,
    intersection,
)
from export_model.validation.metrics.output_kinds import OutputKind
from export_model.validation.source import SourceModel

_COSTLY = 1 << 27
"""Values that one run computes, or reads as weights."""
_COST_OF_COMPARING = 64
"""What each value of its inputs and outputs counts as."""
_ROUNDING_NOISE = 100
"""Two correct fp32 programs may differ by this many times the power of one rounding's effect."""
_MOST_STEPS = 1024
_FEWEST_STEPS = 16
_FRAMES = 4
_FEWEST_SAMPLES = 4


class ValueCases:
    """Adds its trials to the others, and finds the ranges of values at which the export holds."""

    def __init__(self, source: SourceModel, trials: ValidationCases, is_rounded: bool) -> None:
        """`is_rounded` if the export has a lower precision."""
        self._source, self._trials, self._is_rounded = source, trials, is_rounded
        self._probes: ValueProbes | None = None
        self._known: list[Ranges] = [source.inherited_ranges]
        self._perturbed: dict[tuple[Trial, float], Arrays] = {}
        self._sorted_outputs: list[str | None] = []
        self.ranges: dict[str, ValueRange] = intersection(self._known)
        self.inconclusive: set[Trial] = set()
        """Failed trials on which the original itself is at the mercy of rounding."""

    def add(self, captured: ir.Model) -> None:
        """Call it after the trials at other sizes, and before the original is released."""
        source, trials = self._source, self._trials
        base = trials.smallest()
        samples = [*(x.sample for x in trials.cases), *source.dataset.calibration]
        self._probes = probes = ValueProbes(
            captured.graph,
            base.case.sample.inputs,
            [sample.inputs for sample in samples],
            source.dataset.knows_inputs,
        )
        ends = (*base.case.sample.inputs.values(), *base.case.expected.values())
        cost = trials.workload.values(base.sizes) + source.weight_bytes() // 8
        cost += _COST_OF_COMPARING * sum(array.size for array in ends)
        if self._is_rounded and not source.dataset.knows_inputs:
            # One tiny output does not show how far it varies, and so what counts as signal.
            is_tiny = any(0 < x.size < TINY for x in base.case.expected.values())
            missing = max(0, _FEWEST_SAMPLES - len(source.dataset.test))
            for label, inputs in probes.further_samples(missing * is_tiny):
                sample = Sample(f"{base.case.sample.label}, {label}", inputs, held_out=False)
                trials.run(sample, base.sizes)
        for probe in probes.all(self._is_rounded, cost > _COSTLY):
            case = self._case(base, probe)
            # A probe that must pass asks too much where the original has no number, as for log(0).
            if case is not None and (probe.exclusion or not _meets_a_pole(case, base.case)):
                trials.all.append(Trial(case, base.sizes, probe=probe))
        self._sorted_outputs = [x.name for x in captured.graph.outputs if rests_on_order_of_ties(x)]
        self._known += [x.exclusion for x in probes.negative_ids() if not self._case(base, x)]
        for floats, integers in probes.whole_numbers() if source.is_users_code else ():
            other = self._case(base, integers)
            if other is not None and not _agree(self._case(base, floats), other):
                self._known.append(integers.exclusion)
        self.ranges = intersection(self._known)
        if self._is_rounded and not (
            source.dataset.knows_inputs or DecoderSpec.of(captured.graph) is not None
        ):
            self._add_rollout(captured, base, max(_FEWEST_STEPS, min(_MOST_STEPS, _COSTLY // cost)))

    def _case(self, base: Trial, probe: Probe) -> Case | None:
        """None if the original refuses these values."""
        assert self._probes is not None
        label = f"{base.case.sample.label}, {probe.label}"
        sample = Sample(label, self._probes.base | probe.changes, held_out=False)
        try:
            return Case(sample, self._source.reference(sample), ALLOWANCE_DB)
        except OriginalError:
            return None

    def _add_rollout(self, captured: ir.Model, base: Trial, steps: int) -> None:
        assert self._probes is not None
        given, start = base.case.sample.inputs, self._probes.base
        pairs = ((q.name_of(x), q.name_of(y)) for x, y in state_pairs(captured.graph).items())
        feedback = {x: y for x, y in pairs if given[x].shape == base.case.expected[y].shape}
        if not feedback:
            return
        floats = {name: x for name, x in start.items() if x.dtype.kind == "f" and x.ndim}
        frames = [start | {name: given[name] for name in feedback}]
        frames += [start | augmentation.rolled(floats, seed) for seed in range(1, _FRAMES)]
        if (case := self._rolled_out(Rollout(frames, feedback, steps), base)) is not None:
            assert case.rollout is not None
            label = f"{case.rollout.steps:,} steps with {', '.join(feedback)} fed back"
            probe = Probe(label, {}, is_ordinary=True)
            self._trials.all.append(Trial(case, base.sizes, probe=probe))

    def _rolled_out(self, rollout: Rollout, base: Trial, until_settled: bool = True) -> Case | None:
        """None if the original's own state explodes, so that no caller can be feeding it back."""
        found, earlier = None, None
        try:
            with self._source.references() as reference:
                steps = rollout.run(lambda inputs: reference(Sample("a step", inputs)))
                for count, (inputs, outputs) in enumerate(steps, 1):
                    found = count, inputs, outputs
                    state = np.concatenate([outputs[x].ravel() for x in rollout.feedback.values()])
                    if not np.isfinite(state).all():
                        return None
                    if until_settled and count % _FEWEST_STEPS == 0:
                        if earlier is not None and _is_settled(state, earlier):
                            break
                        earlier = state
        except OriginalError:  # it refuses its own output as an input
            return None
        assert found is not None
        count, inputs, outputs = found
        label = f"{base.case.sample.label}, after {count:,} steps with its state fed back"
        done = dataclasses.replace(rollout, steps=count)
        return Case(Sample(label, inputs, held_out=False), outputs, ALLOWANCE_DB, done)

    def weigh(self, outcome: Outcome) -> None:
        """Leave out the values of each probe that failed, but for those that are to be repaired."""
        found, self.inconclusive = list(self._known), set()
        for index, trial in enumerate(self._trials.all):
            if (probe := trial.probe) is None or outcome.passes(index):
                continue
            failures, criteria = outcome.finite_failures(index), outcome.criteria_of(index)
            # fp32's rounding explains no failure of a lower precision at an extreme value.
            may_be_rounding = failures is not None and (probe.is_ordinary or not self._is_rounded)
            if may_be_rounding and all(
                self._is_rounding(trial, x, criteria) for x in failures or ()
            ):
                self.inconclusive.add(trial)
            elif not probe.is_ordinary:
                found += [probe.exclusion, probe.on_overflow if failures is None else {}]
        self.ranges = intersection(found)

    def _is_rounding(self, trial: Trial, failure: Comparison, criteria: Criteria) -> bool:
        """Whether the original's own output moves as far when its inputs are rounded otherwise."""
        assert trial.probe is not None
        name, noise = failure.output, criteria.noise([failure])
        if (
            self._is_rounded
            and criteria.kinds[name] == OutputKind.LEVELS
            and failure.max_error == 1
        ):
            return True  # a flat image may lie just between two levels
        if trial.probe.is_flat and failure.max_error is not None:
            usual = np.abs(self._trials.all[0].case.expected[name].astype(float)).max(initial=0)
            if failure.max_error <= usual * 10 ** (-criteria.min_psnr / 20):
                return True
        own = self._own_noise(trial, name, criteria, times=1)
        if not own or noise > _ROUNDING_NOISE * own:
            return False
        if not trial.probe.is_flat or name in self._sorted_outputs:
            return True
        # A step at this very value, as in sign(0), is no rounding: a larger error adds nothing.
        return self._own_noise(trial, name, criteria, times=16) > 16 * own

    def _own_noise(self, trial: Trial, name: str, criteria: Criteria, times: float) -> float:
        if (trial, times) not in self._perturbed:
            self._perturbed[trial, times] = self._perturbed_outputs(trial, times)
            self._source.release()
        expected, outputs = trial.case.expected[name], self._perturbed[trial, times]
        return criteria.noise([criteria.compare(outputs.get(name, expected), expected, "", name)])

    def _perturbed_outputs(self, trial: Trial, times: float) -> Arrays:
        assert self._probes is not None
        if (rollout := trial.case.rollout) is None:
            inputs = self._probes.perturbed(trial.case.sample.inputs, times)
            case = self._case(trial, Probe("", inputs))
        else:
            frames = [self._probes.perturbed(frame, times) for frame in rollout.frames]
            case = self._rolled_out(dataclasses.replace(rollout, frames=frames), trial, False)
        return {} if case is None else case.expected

    def untried(self) -> list[str]:
        """For the report: the values about which nothing was learnt, each with the reason."""
        labels = (x.probe.label for x in self._trials.all if x.probe and x in self.inconclusive)
        left_alone = self._probes.left_alone if self._probes else []
        return [
            *(f"a sample {x}: the original's own result there depends on rounding" for x in labels),
            *(f"other values of {x}: they set a size, or are not finite" for x in left_alone),
        ]

    def exclude(self, probe: Probe, inputs: Arrays) -> bool:
        """Leave out the values of a probe that could not be repaired. Says whether that can be."""
        self._known.append(probe.exclusion)
        self.ranges = intersection([self.ranges, probe.exclusion])
        return not are_within(inputs, self.ranges)


def _agree(first: Case | None, second: Case) -> bool:
    return first is not None and all(
        x.passed for x in Criteria().compare_all(second.expected, first.expected)
    )


def _meets_a_pole(case: Case, base: Case) -> bool:
    """Whether an output is not finite, or is a million times as large as it usually is."""

    def peak(array: np.ndarray) -> float:
        return float(np.abs(array).max(initial=0)) if array.dtype.kind == "f" else 0

    usual = {name: peak(x) for name, x in base.expected.items()}
    return any(
        np.isfinite(size) and not peak(case.expected.get(name, np.zeros(0))) <= 1e6 * (size or 1)
        for name, size in usual.items()
    )


def _is_settled(state: np.ndarray, earlier: np.ndarray) -> bool:
    """Whether the state has forgotten where it began, and so would forget its rounding too."""
    return bool(np.abs(state - earlier).max(initial=0) <= 1e-4 * np.abs(state).max(initial=0))
