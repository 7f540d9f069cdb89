"""A scheme that rounds each computed tensor to bfloat16, unless it is very large."""

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, redirect
from export_model.passes.base import Pass
from export_model.precision.mixed.search import MixedPrecisionScheme
from export_model.precision.plan import PrecisionPlan, Reason
from export_model.validation.criteria import Criteria


class RoundTensors(Pass):
    name = "round-tensors"

    def __init__(self, scheme, plan):
        super().__init__()
        self._scheme, self._plan = scheme, plan

    def run(self, model):
        names = self._scheme.rounded_tensors(model, self._plan)
        for value in [value for value in q.all_values(model) if value.name in names]:
            uses = list(value.uses())
            redirect(value, self._scheme.round(Builder.following(value), value), uses)
        return bool(names)


class ToyScheme(MixedPrecisionScheme):
    criteria = Criteria(min_psnr=28, min_snr=None)

    def plan(self, model, target, ranges, pins, promoted):
        plan = PrecisionPlan()
        plan.pin(model, pins)
        plan.promote(model, promoted)
        for value in q.all_values(model):
            if ranges.largest.get(value.name, 0) > 1e5:
                plan.keep_tensor(value, Reason("large", "the toy stops at 100,000"))
        return plan

    def conversion(self, plan, convert_io):
        return RoundTensors(self, plan)

    def rounded_tensors(self, model, plan):
        nodes = (node for node in model.graph if node.name not in plan.fp32_nodes)
        return [v.name for node in nodes for v in node.outputs if v.dtype == q.FLOAT and v.uses()]

    def round(self, b, value):
        return b.cast(b.cast(value, ir.DataType.BFLOAT16), q.FLOAT)
