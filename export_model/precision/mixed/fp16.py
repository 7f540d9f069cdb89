"""The fp16 scheme."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from export_model.catalog import ARM
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.base import Pass
from export_model.precision.calibration import Ranges
from export_model.precision.mixed import overflow
from export_model.precision.mixed.conversion import ConvertToFp16
from export_model.precision.mixed.emulation import EmulateFp16, computes_in_fp16
from export_model.precision.mixed.planner import plan_precision
from export_model.precision.mixed.search import RoundingScheme
from export_model.precision.plan import PrecisionPlan, Reason, uses_floats
from export_model.providers.kernels import rounded
from export_model.report import Diagnosis, Report
from export_model.shapes.arrays import Arrays
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria


class Fp16(RoundingScheme):
    criteria = Criteria(min_psnr=35.0, min_snr=30.0)
    size = least_size = 0.5

    converts_inputs_and_outputs = True

    def plans_for(self, processor: str) -> bool:
        return processor == ARM

    def notes(self, report: Report) -> list[str]:
        share = (
            report.precision.fp16_share if report.precision and report.precision.repairs else None
        )
        if share is not None and share < 0.5:
            return [f"After repair, only {share:.0%} of the arithmetic is fp16."]
        return []

    def needs_calibration(self, target: Target) -> bool:
        return target.why_not_computed_in(q.FLOAT16) is None

    def plan(
        self,
        model: ir.Model,
        target: Target,
        ranges: Ranges,
        pins: Sequence[str],
        promoted: Collection[str],
    ) -> PrecisionPlan:
        storage_only = None
        if (limit := target.why_not_computed_in(q.FLOAT16)) is not None:
            text = f"{limit}, so only the weights are stored in fp16"
            storage_only = Reason(target.name, text, from_target=True)
        return plan_precision(model, ranges, self.kernels, pins, promoted, storage_only)

    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        return ConvertToFp16(plan, narrow_ports)

    def rounded_tensors(self, model: ir.Model, plan: PrecisionPlan) -> list[str]:
        found: dict[str, None] = {}
        for node in filter(uses_floats, model.graph.all_nodes()):
            values = [*q.operands(node), *node.outputs]
            if node.name in plan.fp32_nodes:
                weights = (
                    value
                    for value in values
                    if q.stored(value) and node.name not in plan.exact_weight_readers
                )
                values = [value for value in weights if q.constant(value, q.SMALL_CONSTANT) is None]
            found |= {
                q.name_of(v): None
                for v in values
                if q.is_tensor(v, q.FLOAT) and v.name not in plan.fp32_tensors
            }
        return list(found)

    def round(self, b: Builder, value: ir.Value) -> ir.Value:
        return rounded(b, value)

    def computed(self, b: Builder, node: ir.Node) -> ir.Value:
        inexact = self.kernels.emulate(b, node) if self.kernels.rounds_inside(node) else None
        return inexact or node.outputs[0]

    def emulation(self, model: ir.Model, rounding: bool = True) -> Pass | None:
        return EmulateFp16(self.kernels, rounding) if computes_in_fp16(model) else None

    def first_overflow(self, model: ir.Model, inputs: Arrays) -> Diagnosis | None:
        return overflow.first_overflow(model, inputs, self.kernels)
