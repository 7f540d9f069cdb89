"""The fp16 scheme."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence

import onnx_ir as ir

from export_model.catalog import ARM
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import observers
from export_model.graph.analysis.flops import Count
from export_model.graph.builder import Builder
from export_model.passes.base import Pass
from export_model.precision.calibration import Ranges, measure
from export_model.precision.mixed.conversion import ConvertFloats
from export_model.precision.mixed.emulation import ComputeInFp32, EmulateFp16, computes_in_fp16
from export_model.precision.mixed.float_type import FP16
from export_model.precision.mixed.planner import Planner
from export_model.precision.mixed.search import TF32_OFF, MixedPrecisionScheme
from export_model.precision.plan import PrecisionPlan, Reason, uses_floats
from export_model.providers.kernels import rounded
from export_model.report import Diagnosis, Report
from export_model.shapes.arrays import Arrays
from export_model.targets.lookup import planned_for
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria
from export_model.validation.verdict import tensor_diagnosis

logger = logging.getLogger(__name__)

_ROUNDS_TO_INFINITY = 65520.0
"""Halfway from the largest fp16 number to the next step. Anything smaller rounds down."""


class Fp16(MixedPrecisionScheme):
    criteria = Criteria(min_psnr=35.0, min_snr=30.0)
    smallest_size = 0.5
    converts_inputs_and_outputs = True

    def plans_for(self, processor: str) -> bool:
        return processor == ARM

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
        limit = target.why_not_computed_in(q.FLOAT16)
        text = f"{limit}, so only the weights are stored in fp16"
        weight_only = None if limit is None else Reason(target.name, text, from_target=True)
        planner = Planner(model, FP16, target.needs_no_casts(model))
        return planner.plan(ranges, self.kernels, pins, promoted, weight_only)

    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        return ConvertFloats(FP16, plan, convert_io)

    def converted_share(self, count: Count) -> float | None:
        return count.share(q.FLOAT16)

    def notes(self, report: Report) -> list[str]:
        precision = report.precision
        share = precision.fp16_share if precision and precision.repairs else None
        notes = []
        if share is not None and share < 0.5:
            notes.append(f"After repair, only {share:.0%} of the arithmetic is fp16.")
        if precision and any(TF32_OFF in repair for repair in precision.repairs):
            notes.append(
                "TF32 is too coarse for this model. On CUDA, load() turns it off, and your own "
                "session needs use_tf32=0. Convolutions then do not use the tensor cores."
            )
        return notes

    def rounded_tensors(self, model: ir.Model, plan: PrecisionPlan) -> list[str]:
        names: list[str] = []
        for node in filter(uses_floats, model.graph.all_nodes()):
            values = [*q.operands(node), *node.outputs]
            if node.name in plan.fp32_nodes:  # it may still read weights that are stored in fp16
                weights = () if node.name in plan.exact_weight_readers else filter(q.stored, values)
                values = [value for value in weights if q.constant(value, q.SMALL_CONSTANT) is None]
            names += [q.name_of(value) for value in values if q.is_tensor(value, q.FLOAT)]
        return [name for name in dict.fromkeys(names) if name not in plan.fp32_tensors]

    def round(self, b: Builder, value: ir.Value) -> ir.Value:
        return rounded(b, value)

    def emulate_kernel(self, b: Builder, node: ir.Node) -> ir.Value:
        inexact = self.kernels.emulate(b, node) if self.kernels.rounds_intermediates(node) else None
        return inexact or node.outputs[0]

    def emulation(self, model: ir.Model, rounding: bool = True) -> Pass | None:
        return EmulateFp16(self.kernels, rounding) if computes_in_fp16(model) else None

    def fp32_fallback(self, model: ir.Model, report: Report | None) -> Pass | None:
        """Fall back unless it was validated for ARM, or is predicted to hold and has no hazard."""
        nodes = [node for node in model.graph.all_nodes() if node.outputs[0].dtype == q.FLOAT16]
        has_hazard = any(map(self.kernels.hazard, nodes))
        if not has_hazard and not any(map(self.kernels.rounds_intermediates, nodes)):
            return None
        holds = report is not None and any(x.provider == ARM and x.holds for x in report.forecasts)
        if holds and (not has_hazard or planned_for(report).name == ARM):
            return None
        logger.debug("Computing in fp32, since this CPU sums in fp16")
        return ComputeInFp32()

    def first_overflow(self, model: ir.Model, inputs: Arrays) -> Diagnosis | None:
        emulation = EmulateFp16(self.kernels)
        emulated = in_standard_ops(model, emulation)
        wanted = {name: [observers.LARGEST_FINITE] for name in emulation.unrounded}
        for name in emulation.from_kernel:
            wanted[name].append(observers.NOT_FINITE)
        measured = measure(emulated, lambda value: wanted.get(q.name_of(value), ()), [inputs])
        for (name, statistic), largest in measured.items():
            if statistic == observers.NOT_FINITE and largest > 0:
                fault = "is not finite, since a sum or a quotient inside its kernel overflows fp16"
                return tensor_diagnosis(model, "precision", emulation.unrounded[name], fault)
            if largest >= _ROUNDS_TO_INFINITY:
                fault = f"overflows fp16: it reaches {largest:,.6g}, and the limit is 65,504"
                return tensor_diagnosis(model, "precision", emulation.unrounded[name], fault)
        return None
