"""Calibrate, plan and repair: the way to a precision plan, for any scheme."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.precision import regions
from export_model.precision.calibration import Ranges, calibrate
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.precision.sensitivity import costliest
from export_model.report import Precision
from export_model.samples.arrays import Arrays
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria

_MEASURED_ROUNDS = 5
"""After these, every tensor is promoted."""


class PrecisionSearch:
    """`plan` is the current plan. `model` is the fp32 graph, which is never edited."""

    def __init__(
        self,
        model: ir.Model,
        scheme: Scheme,
        target: Target,
        pins: Sequence[str],
        calibration: Sequence[Arrays],
        growth: Mapping[str, float],
    ) -> None:
        """`growth` says how many times larger some tensors get at the largest accepted sizes."""
        self._model, self._scheme, self._target, self._pins = model, scheme, target, pins
        self._calibrated, self._growth = list(calibration), growth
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

    def record(self, noise: float) -> None:
        """How the current plan did, so that `return_to_best` can."""
        if self._best is None or noise < self._best[0]:
            self._best = noise, self.plan, len(self._repairs)

    def return_to_best(self) -> bool:
        """Says whether an earlier plan was better than the current one."""
        if self._best is None or self._best[1] is self.plan:
            return False
        _, self.plan, count = self._best
        del self._repairs[count:]
        return True

    def repair(
        self, inputs: Arrays, criteria: Criteria, reached: float | None, noise: float
    ) -> bool:
        """Move more to fp32, for the sake of these inputs. Says whether anything was left to move.

        `reached` and `noise` are the PSNR and the noise of the plan that failed.
        """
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
            "floor."
        )

    def summary(self, fp16_share: float | None) -> Precision:
        return Precision(
            fp16_share,
            regions.regions(self._model, self.plan),
            regions.tensor_ranges(self._model, self.plan, self._ranges),
            list(self._repairs),
        )
