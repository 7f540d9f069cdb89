"""The bf16 scheme. Layers with weights compute in bf16, and so do their biases and activations.

bf16 has the range of fp32, so nothing is calibrated.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.half_weights import as_stored
from export_model.passes.base import Pass
from export_model.precision.calibration import Ranges
from export_model.precision.exact import WHOLE_NUMBER_WEIGHTS
from export_model.precision.mixed.bf16_conversion import (
    RoundToBf16,
    bf16_nodes,
    layer_weights,
    rounded,
)
from export_model.precision.mixed.bf16_search import Bf16AfterQuantization, Bf16Search
from export_model.precision.mixed.float_type import BF16
from export_model.precision.mixed.planner import Planner
from export_model.precision.mixed.search import MixedPrecisionScheme
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search, SearchContext
from export_model.report import Report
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

    def search_after(self, first: Scheme, context: SearchContext) -> Search:
        return Bf16AfterQuantization(self, first, context)

    def plan(
        self,
        model: ir.Model,
        target: Target,
        ranges: Ranges,
        pins: Sequence[str],
        promoted: Collection[str],
    ) -> PrecisionPlan:
        plan = Planner(model, BF16).keep_exact(pins)
        plan.keep_nodes([x for x in model.graph if _has_whole_weights(x)], WHOLE_NUMBER_WEIGHTS)
        plan.promote(model, promoted)
        return plan

    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        return RoundToBf16(plan)

    def rounded_tensors(self, model: ir.Model, plan: PrecisionPlan) -> list[str]:
        values = (x for node in bf16_nodes(model, plan) for x in (*q.operands(node), *node.outputs))
        return list(dict.fromkeys(map(q.name_of, values)))

    def round(self, b: Builder, value: ir.Value) -> ir.Value:
        return rounded(b, value)

    def notes(self, report: Report) -> list[str]:
        precision = report.precision
        if report.scheme == self.name and precision and (share := precision.bf16_share or 0) < 0.5:
            return [
                f"Only {share:.0%} of the arithmetic is bf16. The rest has no weights, is inside a "
                "branch or a loop, or was kept in fp32."
            ]
        return []


def _has_whole_weights(node: ir.Node) -> bool:
    weights = layer_weights(node)
    if weights is None:
        return False
    data = as_stored(weights)
    return all((row == np.rint(row)).all() for row in np.atleast_2d(data)) and bool(data.any())
