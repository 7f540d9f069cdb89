"""Calibrate, plan and repair: the way to a precision plan, for any scheme."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.precision import regions
from export_model.precision.calibration import Ranges, calibrate
from export_model.precision.scheme import Scheme
from export_model.precision.sensitivity import costliest
from export_model.report import Precision
from export_model.samples.arrays import Arrays
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria

REPAIR_ROUNDS = 3


class PrecisionSearch:
    """`plan` is the current plan. `model` is the fp32 graph, which is never edited."""

    def __init__(
        self,
        model: ir.Model,
        scheme: Scheme,
        target: Target,
        pins: Sequence[str],
        calibration: Sequence[Arrays],
    ) -> None:
        self._model, self._scheme, self._target, self._pins = model, scheme, target, pins
        self._ranges = calibrate(model, calibration) if calibration else Ranges()
        self._promoted: list[str] = []
        self._repairs: list[str] = []
        self.plan = scheme.plan(model, target, self._ranges, pins, ())

    @property
    def rounds_left(self) -> int:
        return REPAIR_ROUNDS - len(self._repairs)

    def repair(self, inputs: Arrays, criteria: Criteria, reached: float | None) -> bool:
        """Promote the tensors that cost most on these inputs. Says whether there were any.

        `reached` is the PSNR of the plan that failed.
        """
        promoted = costliest(self._model, self._scheme, self.plan, inputs, criteria)
        if not promoted:
            return False
        before = "a non-finite result" if reached is None else f"{reached:.1f} dB"
        self._repairs.append(f"At {before}, promoted to fp32: {', '.join(promoted)}")
        self._promoted += promoted
        self.plan = self._scheme.plan(
            self._model, self._target, self._ranges, self._pins, set(self._promoted)
        )
        return True

    def what_was_tried(self) -> str:
        return (
            f"Promoting the {len(self._promoted)} costliest tensors, in {len(self._repairs)} "
            "rounds, did not reach the floor."
        )

    def summary(self, fp16_share: float | None) -> Precision:
        return Precision(
            fp16_share,
            regions.regions(self._model, self.plan),
            regions.tensor_ranges(self._model, self.plan, self._ranges),
            list(self._repairs),
        )
