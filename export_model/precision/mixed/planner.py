"""Deciding which nodes stay in fp32.

A tensor that fp16 cannot hold keeps its producer and its readers in fp32. Some such tensors are
found by data flow (angles, masks, epsilons, indices) and some by measurement. A minimum cut then
settles the cheap nodes between them so that the fewest Casts are needed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis import input_uses
from export_model.graph.cut import Side, cheapest_move
from export_model.precision.calibration import Ranges
from export_model.precision.exact import keep_angles_and_indices
from export_model.precision.mixed import limits
from export_model.precision.plan import MERGED, PrecisionPlan, Reason, uses_floats
from export_model.providers.kernels import Kernels

_KEEPS_MASK = ops.MOVEMENT | ops.names("Add ConstantOfShape Max Min Mul Neg Sub Where")
_IN_DIVISOR = ops.VIEWS | ops.REDUCTIONS | ops.names("Add Clip Expand Max Reciprocal Sqrt")
_MAGNITUDE = ops.names("Abs Mul Pow")


_MASK = Reason("mask", "holds a mask whose fill value is beyond fp16")
_DIVISOR = Reason("epsilon", "computes a divisor that fp16 would round to zero")
_OFFSET = Reason("offset", "takes an offset from an input, whose small differences fp16 would lose")
_STATE = Reason("state", "updates what may be fed back, so that its rounding would add up")


def plan_precision(
    model: ir.Model,
    ranges: Ranges,
    kernels: Kernels,
    pins: Sequence[str] = (),
    promoted: Collection[str] = (),
    storage_only: Reason | None = None,
) -> PrecisionPlan:
    """With `storage_only`, all arithmetic stays fp32 for that reason, and only weights shrink."""
    planner = _Planner(model)
    plan = planner.plan
    plan.pin(model, pins)
    keep_angles_and_indices(model, plan, "fp16")
    planner.check_constants()
    planner.check_inputs()
    if storage_only is None:
        planner.check_ranges(ranges)
        for node in planner.nodes:
            if (hazard := kernels.hazard(node)) is not None:
                plan.keep_nodes([node], Reason(*hazard))
    else:
        plan.keep_nodes(planner.nodes, storage_only)
    plan.promote(model, promoted)
    plan.keep_nodes(
        (node for node in planner.nodes if not limits.convertible_inputs(node, model)),
        Reason("no fp16 form", "has an op that cannot run in fp16"),
    )
    planner.merge()
    return plan


class _Planner:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.plan = model, PrecisionPlan()
        self.nodes = [node for node in model.graph.all_nodes() if uses_floats(node)]

    def check_constants(self) -> None:
        for value in q.all_values(self.model):
            tensor = q.stored(value)
            if tensor is None or tensor.dtype != q.FLOAT:
                continue
            users = q.readers(value)
            weight = tensor.size > q.SMALL_CONSTANT or all(q.kind(n) in ops.HEAVY for n in users)
            lost = limits.lost_value(tensor, weight)
            if lost is None:
                continue
            if lost < -limits.LARGEST:
                self._follow_mask(value)
            elif abs(lost) < 1:
                for node in users:
                    if q.kind(node) in ("Add", "Clip", "Max"):
                        self._keep_divisor(
                            node.outputs[0], Reason("epsilon", f"uses an epsilon of {lost:.3g}")
                        )
            self.plan.keep_tensor(
                value, Reason("constant", f"uses the constant {lost:.6g}, which fp16 cannot hold")
            )
        for node in self.nodes:
            fill = q.attr(node, "value") if q.kind(node) == "ConstantOfShape" else None
            if (
                fill is not None
                and fill.dtype == q.FLOAT
                and -math.inf < fill.numpy().item() < -limits.LARGEST
            ):
                self._follow_mask(node.outputs[0])

    def check_inputs(self) -> None:
        """Find by data flow what one step on a plain sample cannot show."""
        graph = self.model.graph
        for given in graph.inputs:
            nodes = input_uses.standardizing_nodes(given) if given.dtype == q.FLOAT else []
            self._keep_exactly(given, nodes, _OFFSET)
        for given, result in input_uses.state_pairs(graph).items():
            if carrying := input_uses.carrying_nodes(given, result):
                self._keep_exactly(given, carrying, _STATE)
                self.plan.fp32_tensors.add(q.name_of(result))

    def _keep_exactly(self, given: ir.Value, nodes: Collection[ir.Node], reason: Reason) -> None:
        if nodes:
            self.plan.keep_nodes(nodes, reason)
            self.plan.exact_weight_readers.update(map(q.name_of, nodes))
            self.plan.fp32_tensors.add(q.name_of(given))

    def _follow_mask(self, start: ir.Value) -> None:
        """A mask is followed by structure, since samples without padding never show its fill."""
        seen, stack = {start}, [start]
        while stack:
            value = stack.pop()
            self.plan.keep_tensor(value, _MASK)
            carriers = (node for node in q.readers(value) if q.kind(node) in _KEEPS_MASK)
            fresh = {v for node in carriers for v in node.outputs if v.dtype == q.FLOAT} - seen
            seen |= fresh
            stack += fresh

    def _keep_divisor(self, start: ir.Value, reason: Reason) -> None:
        """Keep a norm's denominator whole: back to the squares, and on to the division."""
        value: ir.Value | None = start
        while value is not None:
            self.plan.keep_tensor(value, reason)
            node = q.made_by(value, *_IN_DIVISOR)
            sources = (
                [x for x in q.operands(node) if q.stored(x) is None and x.dtype == q.FLOAT]
                if node
                else []
            )
            value = next((x for x in sources if q.made_by(x, *_IN_DIVISOR, *_MAGNITUDE)), None)
        while (
            node := q.only_reader(start, "Expand", "Pow", "Reciprocal", "Sqrt", *ops.VIEWS)
        ) is not None:
            start = node.outputs[0]
            self.plan.keep_tensor(start, reason)

    def check_ranges(self, ranges: Ranges) -> None:
        values = {q.name_of(value): value for value in q.all_values(self.model)}
        for name, largest in sorted(ranges.largest.items(), key=lambda item: -item[1]):
            value = values[name]
            if largest == -math.inf and value.graph is not self.model.graph:
                self.plan.keep_tensor(
                    value, Reason("unseen", "never ran on the calibration samples")
                )
            elif largest == math.inf:
                self.plan.keep_tensor(value, Reason("mask", f"'{name}' holds infinities"))
            elif largest * limits.HEADROOM > limits.LARGEST:
                verb = "can grow with its axes to" if name in ranges.growing else "reaches"
                self.plan.keep_tensor(
                    value,
                    Reason("overflow", f"'{name}' {verb} {largest:,.6g}; fp16 ends at 65,504"),
                )
            elif 0 < largest < limits.SMALLEST_NORMAL * limits.HEADROOM and not q.made_by(
                value, "Softmax"
            ):
                self.plan.keep_tensor(
                    value, Reason("underflow", f"'{name}' never exceeds {largest:.3g}")
                )
        for name, smallest in ranges.smallest.items():
            if smallest < limits.SMALLEST_NORMAL * limits.HEADROOM:
                self._keep_divisor(values[name], _DIVISOR)
        for node in self.nodes:
            largest = ranges.interior.get(q.name_of(node), 0)
            if largest * limits.HEADROOM > limits.LARGEST:
                self.plan.keep_nodes(
                    [node], Reason("overflow", f"values inside attention reach {largest:,.6g}")
                )
            largest = ranges.running_sums.get(q.name_of(node), 0)
            if largest * limits.HEADROOM > limits.LARGEST:
                text = f"a running sum, which its kernel holds in fp16, can reach {largest:,.6g}"
                self.plan.keep_nodes([node], Reason("overflow", text))

    def merge(self) -> None:
        """Let cheap nodes move to fp32 where that saves Casts."""

        def side(node: ir.Node | None) -> Hashable:
            if node is None or node.name in self.plan.fp32_nodes:
                return Side.MOVE
            weights = (q.stored(value) for value in node.inputs)
            large = any(tensor is not None and tensor.size > 1 << 16 for tensor in weights)
            return Side.STAY if large or q.kind(node) in ops.HEAVY else node

        def net(value: ir.Value) -> set[Hashable]:
            ends = {side(node) for node in (value.producer(), *q.readers(value))}
            return ends | {Side.MOVE} if value.is_graph_output() else ends

        floats = (value for value in q.all_values(self.model) if q.is_tensor(value, q.FLOAT))
        moved = cheapest_move(net(value) for value in floats if q.stored(value) is None)
        self.plan.keep_nodes((node for node in self.nodes if node in moved), MERGED)
