"""The search of a scheme that rounds every tensor unless there is a reason not to, as fp16 does."""

from __future__ import annotations

import abc
import dataclasses
import logging
from collections.abc import Collection, Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.flops import Count
from export_model.passes.base import Pass
from export_model.precision import regions
from export_model.precision.calibration import Ranges, calibrate
from export_model.precision.mixed.sensitivity import Rounding, error_of_tf32, most_sensitive_tensors
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search, SearchContext
from export_model.report import Precision
from export_model.shapes.arrays import Arrays
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria

logger = logging.getLogger(__name__)

_MEASURED_ROUNDS = 5
"""After this many rounds of repair, every tensor is promoted to fp32."""
_MARGIN_DB = 3
"""Each round aims this much further above the thresholds."""
TF32_OFF = "turned off CUDA's TF32, which alone misses the threshold"


class MixedPrecisionScheme(Scheme, Rounding):
    def search(self, context: SearchContext) -> Search:
        return MixedPrecisionSearch(self, context)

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

    @abc.abstractmethod
    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        """Return the pass that applies a plan. With `convert_io`, to inputs and outputs too."""

    def converted_share(self, count: Count) -> float | None:
        """Return the report's `fp16_share`, or None if the scheme has none."""
        return None


class MixedPrecisionSearch(Search):
    """Plans by the tensors' ranges, and repairs by promoting the most sensitive ones to fp32."""

    def __init__(self, scheme: MixedPrecisionScheme, context: SearchContext) -> None:
        super().__init__(context)
        self._model, self._scheme = context.model, scheme
        self._calibrated, self._ranges = list(context.calibration), Ranges()
        self._promoted: list[str] = []
        self._rounds, self._allows_tf32 = 0, True
        self._best: tuple[float, PrecisionPlan, int] | None = None
        """The lowest error ratio so far, its plan, and how many repairs led to that."""

    def run(self) -> None:
        if self._calibrated:
            self._ranges = calibrate(self._model, self._calibrated, self._scheme.kernels)
        self.plan = self._make_plan()

    def _make_plan(self) -> PrecisionPlan:
        """Plan for the ranges that the tensors reach at the largest supported shapes."""
        context, growth, ranges = self.context, self.context.growth, self._ranges
        outputs = {node.name: q.name_of(node.outputs[0]) for node in self._model.graph.all_nodes()}
        largest = {name: x * growth.get(name, 1) for name, x in ranges.largest.items()}
        sums = {name: x * growth.get(outputs.get(name, ""), 1) for name, x in ranges.sums.items()}
        ranges = dataclasses.replace(ranges, largest=largest, sums=sums, growing=growth)
        promoted = set(self._promoted)
        plan = self._scheme.plan(self._model, context.target, ranges, context.pins, promoted)
        plan.allows_tf32 = self._allows_tf32
        logger.debug("%d nodes stay in fp32", len(plan.fp32_nodes))
        return plan

    @property
    def has_seen_samples(self) -> bool:
        return bool(self._calibrated or self._rounds)

    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        return self._scheme.conversion(plan, convert_io)

    def record(self, error_ratio: float) -> None:
        if self._best is None or error_ratio < self._best[0]:
            self._best = error_ratio, self.plan, len(self.repairs)

    def return_to_best(self) -> bool:
        if self._best is None or self._best[1] is self.plan:
            return False
        _, self.plan, count = self._best
        del self.repairs[count:]
        return True

    def repair(
        self, inputs: Arrays, criteria: Criteria, psnr: float | None, error_ratio: float
    ) -> bool:
        model, scheme, old = self._model, self._scheme, self.plan
        miss = criteria.metric.describe_miss(psnr, error_ratio)
        if self._calibrated and not any(inputs is sample for sample in self._calibrated):
            self._calibrated.append(inputs)
            self._ranges.include(calibrate(model, [inputs], scheme.kernels))
            new = self._make_plan()
            if new.fp32_tensors != old.fp32_tensors or new.fp32_nodes.keys() - old.fp32_nodes:
                self.add_repair(f"At {miss}, calibrated on the sample that failed")
                self.plan = new
                return True
        if self._runs_in_tf32() and error_of_tf32(model, inputs, criteria) > 1:
            self._allows_tf32 = False
            self.add_repair(f"At {miss}, {TF32_OFF}")
        names = scheme.rounded_tensors(model, old)
        if self._rounds < _MEASURED_ROUNDS:
            # The first round takes few: an estimate that asks for many is often too cautious.
            most = len(names) if self._rounds else max(16, len(names) // 8)
            allowed = 10 ** (-(self._rounds + 1) * _MARGIN_DB / 10)
            names = most_sensitive_tensors(
                model, scheme, old, inputs, criteria, allowed, error_ratio
            )[:most]
        names = [name for name in names if name not in self._promoted]
        if not names:
            return False
        self._rounds += 1
        self.add_repair(f"At {miss}, promoted to fp32: {', '.join(names)}")
        self._promote(names)
        return True

    def _runs_in_tf32(self) -> bool:
        converted = self._model.clone()
        self.conversion(self.plan, convert_io=False)(converted)
        return self._scheme.kernels.keeps_tf32_on(converted)

    def repair_modules(self, modules: Collection[str]) -> bool:
        """Promote what they compute, and if that has been done, their weights too."""
        nodes = [x for x in self._model.graph.all_nodes() if q.module_of(x) in modules]
        rounded = set(self._scheme.rounded_tensors(self._model, self.plan)) - set(self._promoted)
        computed = [x for node in nodes for x in node.outputs if x.name in rounded]
        weights = [x for node in nodes for x in q.operands(node) if q.stored(x) is not None]
        names = [q.name_of(x) for x in computed or weights if x.name in rounded]
        if names:
            self._promote(names)
        return bool(names)

    def _promote(self, tensors: Sequence[str]) -> None:
        self._promoted += tensors
        self.plan = self._make_plan()

    def what_was_tried(self) -> str:
        tried = f"Promoting {len(self._promoted)} tensors, in {self._rounds} rounds"
        return f"{tried}, did not reach the threshold."

    def summary(self, count: Count) -> Precision:
        return Precision(
            self._scheme.converted_share(count),
            regions.regions(self._model, self.plan),
            regions.tensor_ranges(self._model, self.plan, self._ranges),
            list(self.repairs),
        )
