"""Schemes that round every tensor unless there is a reason not to, as fp16 does."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Collection, Sequence

import onnx_ir as ir

from export_model import progress
from export_model.graph import query as q
from export_model.graph.analysis.flops import Count
from export_model.passes.base import Pass
from export_model.precision import regions
from export_model.precision.calibration import Ranges, calibrate
from export_model.precision.mixed.sensitivity import Rounding, costliest
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search, SearchContext
from export_model.report import Precision
from export_model.shapes.arrays import Arrays
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria

_MEASURED_ROUNDS = 5
"""After these, every tensor is promoted."""


class RoundingScheme(Scheme, Rounding):
    def search(self, context: SearchContext) -> Search:
        return _RoundingSearch(self, context)

    @abc.abstractmethod
    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        """Return the pass that applies a plan. With `narrow_ports`, to inputs and outputs too."""

    @abc.abstractmethod
    def plan(
        self,
        model: ir.Model,
        target: Target,
        ranges: Ranges,
        pins: Sequence[str],
        promoted: Collection[str],
    ) -> PrecisionPlan:
        """Decide what stays in fp32, and edit nothing.

        The plan must `pin` the user's patterns, and `promote` the tensors that repair chose.
        """


class _RoundingSearch(Search):
    """Plans by the tensors' ranges, and repairs by promoting those that cost the outputs most."""

    def __init__(self, scheme: RoundingScheme, context: SearchContext) -> None:
        model, calibration = context.model, context.calibration
        self._model, self._scheme = model, scheme
        self._target, self._pins = context.target, context.pins
        self._calibrated, self._growth = list(calibration), context.growth
        if calibration:
            progress.stage("Calibrating")
        self._ranges = calibrate(model, calibration, scheme.kernels) if calibration else Ranges()
        self._promoted: list[str] = []
        self._repairs: list[str] = []
        self._rounds = 0
        self._best: tuple[float, PrecisionPlan, int] | None = None
        self.plan = self._planned()

    def _planned(self) -> PrecisionPlan:
        largest = {
            name: size * self._growth.get(name, 1) for name, size in self._ranges.largest.items()
        }
        results = {node.name: q.name_of(node.outputs[0]) for node in self._model.graph.all_nodes()}
        sums = {
            name: size * self._growth.get(results.get(name, ""), 1)
            for name, size in self._ranges.running_sums.items()
        }
        ranges = dataclasses.replace(
            self._ranges, largest=largest, running_sums=sums, growing=self._growth
        )
        return self._scheme.plan(self._model, self._target, ranges, self._pins, set(self._promoted))

    @property
    def has_seen_samples(self) -> bool:
        return bool(self._calibrated or self._rounds)

    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        return self._scheme.conversion(plan, narrow_ports)

    def record(self, noise: float) -> None:
        if self._best is None or noise < self._best[0]:
            self._best = noise, self.plan, len(self._repairs)

    def return_to_best(self) -> bool:
        if self._best is None or self._best[1] is self.plan:
            return False
        _, self.plan, count = self._best
        del self._repairs[count:]
        return True

    def repair(
        self, inputs: Arrays, criteria: Criteria, reached: float | None, noise: float
    ) -> bool:
        before = "a non-finite result" if reached is None else f"{reached:.1f} dB"
        if self._calibrated and not any(inputs is each for each in self._calibrated):
            self._calibrated.append(inputs)
            self._ranges.include(calibrate(self._model, [inputs], self._scheme.kernels))
            plan = self._planned()
            if (
                plan.fp32_tensors != self.plan.fp32_tensors
                or plan.fp32_nodes.keys() - self.plan.fp32_nodes
            ):
                self._repairs.append(f"At {before}, calibrated on the sample that failed")
                self.plan = plan
                return True
        if self._rounds < _MEASURED_ROUNDS:
            attempt = self._rounds + 1
            promoted = costliest(
                self._model, self._scheme, self.plan, inputs, criteria, attempt, noise
            )
        else:
            promoted = self._scheme.rounded_tensors(self._model, self.plan)
        promoted = [name for name in promoted if name not in self._promoted]
        if not promoted:
            return False
        self._rounds += 1
        self._repairs.append(f"At {before}, promoted to fp32: {', '.join(promoted)}")
        self._promoted += promoted
        self.plan = self._planned()
        return True

    def what_was_tried(self) -> str:
        return (
            f"Promoting {len(self._promoted)} tensors, in {self._rounds} rounds, did not reach the "
            "threshold."
        )

    def summary(self, count: Count) -> Precision:
        return Precision(
            count.share(q.FLOAT16),
            regions.regions(self._model, self.plan),
            regions.tensor_ranges(self._model, self.plan, self._ranges),
            list(self._repairs),
        )
