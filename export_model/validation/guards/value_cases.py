"""Running the source model on value probes, and finding the value ranges that an export supports.

A probe that fails narrows the range of its inputs, unless the source model's own output moves as
far when they are rounded differently, as the order of ties in `topk` does. That is inconclusive.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping

import numpy as np

from export_model import progress
from export_model.data import augmentation
from export_model.data.cases import Case, Rollout, ValueProbe
from export_model.errors import OriginalError
from export_model.graph import query as q
from export_model.graph.analysis.detectors import selections
from export_model.graph.analysis.input_uses import rests_on_order_of_ties
from export_model.graph.analysis.state import state_pairs
from export_model.report import Comparison, ValueRange
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.decoder import DecoderSpec
from export_model.shapes.value_ranges import within_ranges
from export_model.validation.checks import Outcome, has_tiny_output
from export_model.validation.criteria import Criteria
from export_model.validation.guards import value_probes
from export_model.validation.guards.input_values import InputValues
from export_model.validation.guards.suite import ValidationSuite
from export_model.validation.metrics.output_kinds import OutputKind

logger = logging.getLogger(__name__)

_COSTLY_RUN = 1 << 27
"""In values that one run computes, or reads as weights."""
_COST_OF_COMPARING = 64
"""What each value of a run's inputs and outputs counts as."""
_ROUNDING_ERROR_RATIO = 100
"""Two correct fp32 programs may differ by this many times the power of one rounding's effect."""
_FEWEST_STEPS, _MOST_STEPS = 16, 1024
_FRAMES = 4
_FEWEST_SAMPLES = 4


class ValueCases:
    """Adds the value probes to a suite, and turns their results into `ranges`."""

    def __init__(self, suite: ValidationSuite, is_lower_precision: bool) -> None:
        self._suite, self._source, self._graph = suite, suite.source, suite.model.graph
        self._is_lower_precision = is_lower_precision
        self._values = InputValues(self._graph, {}, [], knows_inputs=False)  # until `add`
        self._fixed_limits = [suite.source.inherited_ranges]
        """The limits that no later result can lift."""
        self._inconclusive: list[Case] = []
        self._perturbed_outputs: dict[tuple[Case, float], Arrays] = {}
        self.ranges = _intersection(self._fixed_limits)

    def add(self) -> None:
        """Probe the smallest case. Call it after the cases at other shapes have been added."""
        suite, dataset, base = self._suite, self._source.dataset, self._smallest_case()
        samples = [x.inputs for x in (*(case.sample for case in suite.cases), *dataset.calibration)]
        self._values = InputValues(
            self._graph, base.sample.inputs, samples, dataset.knows_inputs, dataset.peaks
        )
        compared = (*base.sample.inputs.values(), *base.expected.values())
        cost = suite.workload.values(base.sizes) + self._source.weight_bytes() // 8
        cost += _COST_OF_COMPARING * sum(array.size for array in compared)
        needs_more_samples = self._is_lower_precision and not dataset.knows_inputs
        if needs_more_samples:
            # One tiny output does not show how far it varies, and so what counts as signal.
            missing = _FEWEST_SAMPLES - len(dataset.test) if has_tiny_output(base) else 0
            for label, inputs in self._values.further_samples(missing):
                sample = Sample(f"{base.sample.label}, {label}", inputs, held_out=False)
                suite.add_optional(sample, base.sizes, base.is_resized)
        probes = value_probes.all_probes(self._values, self._is_lower_precision, cost > _COSTLY_RUN)
        for probe in progress.track(list(probes), "Running the reference, on value probes"):
            case = self._run_probe(base, probe)
            # A probe that no range excludes must pass, which is too much to ask at a singularity.
            if case is not None and (probe.limits or not _hits_a_singularity(case, base)):
                suite.keep(case)
        self._limit_ids_and_types(base)
        if needs_more_samples and DecoderSpec.of(self._graph) is None:
            self._add_rollout(base, max(_FEWEST_STEPS, min(_MOST_STEPS, _COSTLY_RUN // cost)))

    def _smallest_case(self) -> Case:
        """Return a case that is quick to run, and as sure to be in the domain as the samples."""
        suite = self._suite
        required = [case for case in suite.cases if case.required]
        cases = [case for case in required if all(case.sizes.values())] or required
        least = {axis: min(case.sizes[axis] for case in cases) for axis in suite.traced}
        guards = (x for x in suite.guards if all(x.at(case.sizes) for case in required))
        if self._source.dataset.knows_inputs and all(guard.at(least) for guard in guards):
            cases += filter(None, [suite.case_at(least)])
        return min(cases, key=lambda case: suite.workload.values(case.sizes))

    def _run_probe(self, base: Case, probe: ValueProbe) -> Case | None:
        label = f"{base.sample.label}, {probe.label}"
        sample = Sample(label, self._values.base | probe.changes, held_out=False)
        expected = self._suite.try_reference(sample)
        return None if expected is None else Case(sample, expected, base.sizes, probe=probe)

    def _limit_ids_and_types(self, base: Case) -> None:
        """Exclude ids that the source model refuses, and integers that it treats unlike floats."""
        for probe in value_probes.ids_outside_tables(self._values):
            if self._run_probe(base, probe) is None:
                self._fixed_limits.append(probe.limits)
        if self._source.is_users_code:
            for floats, integers in value_probes.whole_numbers(self._values):
                case = self._run_probe(base, integers)
                if case is not None and not _agree(self._run_probe(base, floats), case):
                    self._fixed_limits.append(integers.limits)
        self.ranges = _intersection(self._fixed_limits)

    def _add_rollout(self, base: Case, steps: int) -> None:
        """If the model has recurrent state, add a case that feeds it back for many steps."""
        inputs, varied = base.sample.inputs, self._values.base
        pairs = ((q.name_of(x), q.name_of(y)) for x, y in state_pairs(self._graph).items())
        feedback = {x: y for x, y in pairs if inputs[x].shape == base.expected[y].shape}
        if not feedback:
            return
        floats = {name: x for name, x in varied.items() if x.dtype.kind == "f" and x.ndim}
        frames = [varied | {name: inputs[name] for name in feedback}]
        frames += [varied | augmentation.rolled(floats, seed) for seed in range(1, _FRAMES)]
        case = self._run_rollout(base, Rollout(frames, feedback, steps), stop_early=True)
        if case is not None:
            self._suite.keep(case)

    def _run_rollout(self, base: Case, rollout: Rollout, stop_early: bool) -> Case | None:
        """Return the last step as a case, or None if no caller could be feeding this state back."""
        earlier = None
        try:
            with self._source.references() as reference:
                steps = rollout.run(lambda inputs: reference(Sample("a step", inputs)))
                for count, step in enumerate(steps, 1):
                    inputs, outputs = step
                    state = np.concatenate([outputs[x].ravel() for x in rollout.feedback.values()])
                    if not np.isfinite(state).all():
                        logger.debug("The source model's own state diverges at step %d", count)
                        return None
                    if stop_early and count % _FEWEST_STEPS == 0:
                        if earlier is not None and _has_converged(state, earlier):
                            break
                        earlier = state
        except OriginalError as error:
            logger.debug("The source model refuses its own output as state: %s", error.cause)
            return None
        label = f"{count:,} steps with {', '.join(rollout.feedback)} fed back"
        probe = ValueProbe(label, {}, is_ordinary=True)
        label = f"{base.sample.label}, after {count:,} steps with its state fed back"
        sample, rollout = Sample(label, inputs, False), dataclasses.replace(rollout, steps=count)
        return Case(sample, outputs, base.sizes, probe=probe, rollout=rollout)

    def update(self, outcome: Outcome) -> None:
        """Exclude the values of each probe that failed, unless it is ordinary and so repaired."""
        limits, self._inconclusive = list(self._fixed_limits), []
        for case in self._suite.cases:
            if case.probe is None or outcome.passes(case):
                continue
            failures, criteria = outcome.finite_failures(case), outcome.criteria_of(case)
            # fp32's rounding explains no failure of a lower precision at an extreme value.
            if case.is_tied or (
                failures is not None
                and (case.probe.is_ordinary or not self._is_lower_precision)
                and all(self._is_rounding(case, failure, criteria) for failure in failures)
            ):
                logger.debug("Ignoring %s: the reference depends on rounding", case.sample.label)
                self._inconclusive.append(case)
            elif not case.probe.is_ordinary:
                logger.debug("Excluding the values of %s, which fails", case.sample.label)
                limits.append(case.probe.limits)
                if failures is None:
                    limits.append(case.probe.overflow_limits)
        self.ranges = _intersection(limits)

    def _is_rounding(self, case: Case, failure: Comparison, criteria: Criteria) -> bool:
        """Tell whether the source model's output moves as far if its inputs are perturbed."""
        assert case.probe is not None
        name, max_error = failure.output, failure.max_error
        if name not in case.expected or selections(self._graph):  # a detector's ties are marked
            return False
        is_image = criteria.kinds.get(name) == OutputKind.ROUNDED
        if self._is_lower_precision and is_image and max_error == 1:
            return True  # a constant image may lie just between two integers
        if case.probe.is_constant and max_error is not None:
            usual = np.abs(self._suite.cases[0].expected[name].astype(float)).max(initial=0)
            if max_error <= usual * 10 ** (-criteria.min_psnr / 20):
                return True
        sensitivity = self._sensitivity(case, name, criteria, times=1)
        if not sensitivity or criteria.error_ratio([failure]) > _ROUNDING_ERROR_RATIO * sensitivity:
            return False
        outputs = (output for output in self._graph.outputs if output.name == name)
        if not case.probe.is_constant or any(map(rests_on_order_of_ties, outputs)):
            return True
        # A discontinuity, as in sign(0), is not rounding: a larger perturbation adds no error.
        return self._sensitivity(case, name, criteria, times=16) > 16 * sensitivity

    def _sensitivity(self, case: Case, name: str, criteria: Criteria, times: float) -> float:
        """Return the error ratio of a reference output, after so many times fp32's rounding."""
        if (case, times) not in self._perturbed_outputs:
            if case.rollout is None:
                changes = self._values.perturbed(case.sample.inputs, times)
                perturbed = self._run_probe(case, ValueProbe("perturbed", changes))
            else:
                frames = [self._values.perturbed(frame, times) for frame in case.rollout.frames]
                rollout = dataclasses.replace(case.rollout, frames=frames)
                perturbed = self._run_rollout(case, rollout, stop_early=False)
            self._perturbed_outputs[case, times] = {} if perturbed is None else perturbed.expected
            self._source.release()
        expected, outputs = case.expected[name], self._perturbed_outputs[case, times]
        result = criteria.compare(outputs.get(name, expected), expected, output=name)
        return criteria.error_ratio([result])

    def includes(self, case: Case) -> bool:
        """Tell whether the export must pass a case, as far as its values go."""
        is_in_range = case.required or within_ranges(case.sample.inputs, self.ranges)
        return is_in_range and case not in self._inconclusive

    def exclude(self, case: Case, probe: ValueProbe) -> bool:
        """Exclude an ordinary probe that repair could not fix. Returns whether a range does so."""
        logger.debug("Excluding the values of %s, which repair did not fix", case.sample.label)
        self._fixed_limits.append(probe.limits)
        self.ranges = _intersection([self.ranges, probe.limits])
        return not within_ranges(case.sample.inputs, self.ranges)

    def untried(self) -> list[str]:
        """Describe the values about which nothing was learned, each with the reason."""
        labels = (case.probe.label for case in self._inconclusive if case.probe)
        names = self._values.not_varied()
        return [
            *(f"a sample {x}: the original's own result there depends on rounding" for x in labels),
            *(f"other values of {name}: they set a size, or are not finite" for name in names),
        ]


def _intersection(all_ranges: Iterable[Mapping[str, ValueRange]]) -> dict[str, ValueRange]:
    """Take the highest of each lower bound, and the lowest of each upper bound and each flag."""
    result: dict[str, ValueRange] = {}
    for name, limits in (item for ranges in all_ranges for item in ranges.items()):
        fields = dataclasses.asdict(result.get(name, ValueRange()))
        for field, new in dataclasses.asdict(limits).items():
            tighter = max if field in ("minimum", "min_rms") else min
            known = [x for x in (fields[field], new) if x is not None]
            fields[field] = tighter(known, default=None)
        result[name] = ValueRange(**fields)
    return result


def _agree(first: Case | None, second: Case) -> bool:
    compare = Criteria().compare_all
    return first is not None and all(x.passed for x in compare(second.expected, first.expected))


def _hits_a_singularity(case: Case, base: Case) -> bool:
    """Tell whether an output is not finite, as log(0) is, or a million times its usual size."""

    def peak(array: np.ndarray) -> float:
        return float(np.abs(array).max(initial=0)) if array.dtype.kind == "f" else 0

    usual = {name: peak(array) for name, array in base.expected.items()}
    return any(
        np.isfinite(size) and not peak(case.expected.get(name, np.zeros(0))) <= 1e6 * (size or 1)
        for name, size in usual.items()
    )


def _has_converged(state: np.ndarray, earlier: np.ndarray) -> bool:
    """Tell whether the state has forgotten its start, and so would forget rounding errors too."""
    return bool(np.abs(state - earlier).max(initial=0) <= 1e-4 * np.abs(state).max(initial=0))
