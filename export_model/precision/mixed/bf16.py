"""The bf16 scheme. Layers with weights compute in bf16, and so do their biases and activations.

    Gelu(MatMul(x, W))   =>   round(Gelu(round(MatMul(round(x), round(W)))))

Each rounding is a Cast to bf16 and one back, so any runtime computes what a bf16 kernel would.
bf16 has the range of fp32, so nothing is calibrated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.bf16 import AFTER_LAYERS, BFLOAT16, has_bf16_kernel
from export_model.graph.analysis.flops import Count
from export_model.graph.builder import Builder, redirect, typed_like
from export_model.passes.base import Pass
from export_model.precision.calibration import Ranges
from export_model.precision.mixed.conversion import swap_output
from export_model.precision.mixed.float_type import BF16
from export_model.precision.mixed.planner import Planner
from export_model.precision.mixed.search import MixedPrecisionScheme, MixedPrecisionSearch
from export_model.precision.plan import PrecisionPlan
from export_model.precision.quantization.layers import as_layer_node, ignored_nodes
from export_model.precision.search import Search, SearchContext
from export_model.report import Precision, Report
from export_model.report.validation import BF16_KERNELS
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import DEFAULT_LIMITS


class Bf16(MixedPrecisionScheme):
    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=DEFAULT_LIMITS)
    smallest_size = 0.5

    def needs_calibration(self, target: Target) -> bool:
        return False

    def search(self, context: SearchContext) -> Search:
        return Bf16Search(self, context)

    def plan(
        self,
        model: ir.Model,
        target: Target,
        ranges: Ranges,
        pins: Sequence[str],
        promoted: Collection[str],
    ) -> PrecisionPlan:
        plan = Planner(model, BF16).keep_exact(pins)
        plan.fp32_nodes = ignored_nodes(model, pins, BF16.name) | plan.fp32_nodes
        plan.promote(model, promoted)
        return plan

    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        return RoundToBf16(plan)

    def rounded_tensors(self, model: ir.Model, plan: PrecisionPlan) -> list[str]:
        values = (x for node in bf16_nodes(model, plan) for x in (*q.operands(node), *node.outputs))
        return list(dict.fromkeys(map(q.name_of, values)))

    def round(self, b: Builder, value: ir.Value) -> ir.Value:
        return _rounded(b, value)

    def notes(self, report: Report) -> list[str]:
        share = report.precision.bf16_share if report.precision else None
        if not share:
            return ["Nothing is bf16: outside branches and loops, no layer has weights to round."]
        notes = emulation_notes(report)
        if report.precision and report.precision.repairs and share < 0.5:
            notes.append(f"After repair, only {share:.0%} of the arithmetic is bf16.")
        return notes


class Bf16Search(MixedPrecisionSearch):
    repairs_near_misses = True

    def summary(self, count: Count) -> Precision:
        return dataclasses.replace(super().summary(count), bf16_share=count.share(BFLOAT16) or 0)


def emulation_notes(report: Report) -> list[str]:
    """Say so if the graph has bf16 layers, and no check ran them on bf16 kernels."""
    ways = {check.bf16 for check in report.validation.checks} if report.validation else set()
    if not any(ways) or BF16_KERNELS in ways:
        return []
    return [
        "bf16 was only emulated: no bf16 kernel ran. Run 'export-model validate' on a processor "
        "with bf16 instructions."
    ]


def bf16_nodes(model: ir.Model, plan: PrecisionPlan) -> list[ir.Node]:
    """Return the layers that the plan does not keep, and the cheap nodes that read only them.

    So a transformer's norms, attention and residual stream stay in fp32.
    """
    chosen: dict[ir.Node | None, None] = {}
    for node in model.graph:
        is_fp32 = all(q.is_tensor(x, q.FLOAT) for x in (*q.operands(node), *node.outputs))
        if node.name in plan.fp32_nodes or not is_fp32 or not has_bf16_kernel(node):
            continue
        if _follows(node, chosen) if q.kind(node) in AFTER_LAYERS else as_layer_node(node):
            chosen[node] = None
    return [node for node in chosen if node is not None]


def _follows(node: ir.Node, chosen: Collection[ir.Node | None]) -> bool:
    computed = [value for value in q.operands(node) if q.stored(value) is None]
    if q.kind(node) == "Mul" and len(computed) < 2:  # a rounded factor would bias every element
        return False
    if q.kind(node) == "Sigmoid" and q.only_reader(node.outputs[0], "Mul") is None:
        return False  # a probability near 1 would lose most
    return bool(computed) and all(value.producer() in chosen for value in computed)


def _rounded(b: Builder, value: ir.Value) -> ir.Value:
    return typed_like(b.cast(b.cast(value, BFLOAT16), q.FLOAT), value)


class RoundToBf16(Pass):
    """Round each bf16 node's inputs and result. `FoldWeights` then stores the weights in bf16."""

    name = "round-to-bf16"
    required = True

    def __init__(self, plan: PrecisionPlan) -> None:
        super().__init__()
        self._plan = plan

    def run(self, model: ir.Model) -> bool:
        return round_nodes(bf16_nodes(model, self._plan))


def round_nodes(nodes: Sequence[ir.Node]) -> bool:
    """Round around these nodes, which are in graph order. Tell whether there are any."""
    rounded: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None:
                if value not in rounded:
                    rounded[value] = _rounded(Builder(node), value)
                node.replace_input_with(index, rounded[value])
        exact, b = node.outputs[0], Builder(node, after=True)
        uses, result = list(exact.uses()), _rounded(b, exact)
        redirect(exact, result, uses)
        swap_output(exact, result)
        exact.name, result.name = b.name(), exact.name
        rounded[result] = result
    return bool(nodes)
