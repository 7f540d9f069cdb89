"""Deciding which nodes stay in fp32.

A tensor that the float type cannot hold keeps its producer and its readers in fp32. Some such
tensors are found by data flow (angles, masks, epsilons, indices) and some by calibration. A minimum
cut then settles the cheap nodes between them, so that the fewest Casts are needed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis import input_uses
from export_model.graph.analysis.state import (
    carrying_nodes,
    recurrent_states,
    state_pairs,
    state_updates,
)
from export_model.graph.cut import Side, cheapest_move
from export_model.precision.calibration import Ranges
from export_model.precision.exact import keep_angles_and_indices
from export_model.precision.mixed.float_type import FloatType
from export_model.precision.plan import MERGED, PrecisionPlan, Reason, uses_floats
from export_model.providers.kernels import Kernels

_KEEPS_MASK = ops.MOVEMENT | ops.names("Add ConstantOfShape Max Min Mul Neg Sub Where")
_IN_DIVISOR = ops.VIEWS | ops.REDUCTIONS | ops.names("Add Clip Expand Max Reciprocal Sqrt")
_BEFORE_DIVISION = ops.VIEWS | ops.names("Expand Pow Reciprocal Sqrt")
_MAGNITUDE = ops.names("Abs Mul Pow")
_STATE = Reason("state", "updates what may be fed back, so that its rounding would add up")


class Planner:
    """Makes one plan for one graph."""

    def __init__(
        self, model: ir.Model, float_type: FloatType, uncast: Collection[ir.Node | ir.Value] = ()
    ) -> None:
        """The target removes the Casts around the `uncast` nodes, inputs and outputs."""
        self._uncast = uncast
        self._model, self._type, self._plan = model, float_type, PrecisionPlan()
        self._nodes = [node for node in model.graph.all_nodes() if uses_floats(node)]

    def plan(
        self,
        ranges: Ranges,
        kernels: Kernels,
        pins: Sequence[str],
        promoted: Collection[str],
        weight_only: Reason | None,
    ) -> PrecisionPlan:
        """Return the plan. With `weight_only`, all arithmetic stays in fp32 for that reason."""
        model, plan, name = self._model, self.keep_exact(pins), self._type.name
        if weight_only is None:
            self._check_ranges(ranges)
            for node in self._nodes:
                if (hazard := kernels.hazard(node)) is not None:
                    plan.keep_nodes([node], Reason(*hazard))
        else:
            plan.keep_nodes(self._nodes, weight_only)
        plan.promote(model, promoted)
        plan.keep_nodes(
            (node for node in self._nodes if not self._type.convertible_inputs(node, model)),
            Reason(f"no {name} form", f"has an op that cannot run in {name}"),
        )
        self._save_casts()
        return plan

    def keep_exact(self, pins: Sequence[str]) -> PrecisionPlan:
        """Return a plan with only what is pinned, and what data flow shows to need fp32."""
        self._plan.pin(self._model, pins)
        keep_angles_and_indices(self._model, self._plan, self._type.name)
        self._check_constants()
        self._check_inputs()
        return self._plan

    def _check_constants(self) -> None:
        for value in q.all_values(self._model):
            tensor = q.stored(value)
            if tensor is None or tensor.dtype != q.FLOAT:
                continue
            readers, is_large = q.readers(value), tensor.size > q.SMALL_CONSTANT
            is_weight = is_large or all(q.kind(node) in ops.HEAVY for node in readers)
            lost = self._type.lost_value(tensor, is_weight)
            if lost is None:
                continue
            if lost < -self._type.largest:
                self._keep_mask(value)
            elif abs(lost) < 1:
                epsilon = Reason("epsilon", f"uses an epsilon of {lost:.3g}")
                for node in readers:
                    if q.kind(node) in ("Add", "Clip", "Max"):
                        self._keep_divisor(node.outputs[0], epsilon)
            text = f"uses the constant {lost:.6g}, which {self._type.name} cannot hold"
            self._plan.keep_tensor(value, Reason("constant", text))
        for node in self._nodes:
            fill = q.attr(node, "value") if q.kind(node) == "ConstantOfShape" else None
            number = fill.numpy().item() if fill is not None and fill.dtype == q.FLOAT else 0
            if -math.inf < number < -self._type.largest:
                self._keep_mask(node.outputs[0])

    def _check_inputs(self) -> None:
        """Keep offsets and recurrent state, whose errors one run on a plain sample cannot show."""
        graph, name = self._model.graph, self._type.name
        text = f"takes an offset from an input, whose small differences {name} would lose"
        for value in graph.inputs:
            if value.dtype == q.FLOAT and (nodes := input_uses.standardizing_nodes(value)):
                self._keep_input(value, nodes, Reason("offset", text))
        for value, next_state in state_pairs(graph).items():
            if updating := carrying_nodes(value, next_state):
                self._keep_input(value, updating, _STATE)
                self._plan.fp32_tensors.add(q.name_of(next_state))
        for past, present in recurrent_states(self._model):
            self._keep_input(past, state_updates(past, present), _STATE)
            self._plan.fp32_tensors.add(q.name_of(present))

    def _keep_input(self, value: ir.Value, nodes: Collection[ir.Node], reason: Reason) -> None:
        self._plan.keep_nodes(nodes, reason)
        self._plan.exact_weight_readers.update(map(q.name_of, nodes))
        self._plan.fp32_tensors.add(q.name_of(value))

    def _keep_mask(self, start: ir.Value) -> None:
        """Follow a mask through the graph, since samples without padding never show its fill."""
        reason = Reason("mask", f"holds a mask whose fill value is beyond {self._type.name}")

        def results(value: ir.Value) -> list[ir.Value]:
            readers = (node for node in q.readers(value) if q.kind(node) in _KEEPS_MASK)
            return [x for node in readers for x in node.outputs if x.dtype == q.FLOAT]

        for value in q.reachable([start], results):
            self._plan.keep_tensor(value, reason)

    def _keep_divisor(self, start: ir.Value, reason: Reason) -> None:
        """Keep a norm's whole denominator: back to the squares, and on to the division."""
        value: ir.Value | None = start
        while value is not None:
            self._plan.keep_tensor(value, reason)
            node = q.made_by(value, *_IN_DIVISOR)
            floats = (x for x in (q.operands(node) if node else ()) if x.dtype == q.FLOAT)
            value = next((x for x in floats if q.made_by(x, *_IN_DIVISOR, *_MAGNITUDE)), None)
        while (node := q.only_reader(start, *_BEFORE_DIVISION)) is not None:
            start = node.outputs[0]
            self._plan.keep_tensor(start, reason)

    def _check_ranges(self, ranges: Ranges) -> None:
        values = {q.name_of(value): value for value in q.all_values(self._model)}
        for name, largest in sorted(ranges.largest.items(), key=lambda item: -item[1]):
            reason = self._why_out_of_range(values[name], largest, name in ranges.growing)
            if reason is not None:
                self._plan.keep_tensor(values[name], reason)
        tiny = Reason("epsilon", f"computes a divisor that {self._type.name} would round to zero")
        for name, smallest in ranges.smallest.items():
            if self._type.may_underflow(smallest):
                self._keep_divisor(values[name], tiny)
        inside_kernels = {
            "values inside attention reach": ranges.attention_scores,
            f"a running sum, which its kernel holds in {self._type.name}, can reach": ranges.sums,
        }
        for node in self._nodes:
            for text, by_node in inside_kernels.items():
                largest = by_node.get(q.name_of(node), 0)
                if self._type.may_overflow(largest):
                    self._plan.keep_nodes([node], Reason("overflow", f"{text} {largest:,.6g}"))

    def _why_out_of_range(self, value: ir.Value, largest: float, grows: bool) -> Reason | None:
        if largest == -math.inf and value.graph is not self._model.graph:
            return Reason("unseen", "never ran on the calibration samples")
        if largest == math.inf:
            return Reason("mask", f"'{value.name}' holds infinities")
        if self._type.may_overflow(largest):
            verb = "can grow with its axes to" if grows else "reaches"
            limit = f"{self._type.name} ends at {self._type.largest:,.6g}"
            return Reason("overflow", f"'{value.name}' {verb} {largest:,.6g}; {limit}")
        if largest > 0 and self._type.may_underflow(largest) and not q.made_by(value, "Softmax"):
            return Reason("underflow", f"'{value.name}' never exceeds {largest:.3g}")
        return None

    def _save_casts(self) -> None:
        """Move cheap nodes to fp32 where that saves Casts."""

        def side(node: ir.Node) -> Hashable:
            if node in self._uncast:
                return Side.STAY
            if node.name in self._plan.fp32_nodes:
                return Side.MOVE
            weights = (q.stored(value) for value in node.inputs)
            is_large = any(tensor is not None and tensor.size > 1 << 16 for tensor in weights)
            return Side.STAY if is_large or q.kind(node) in ops.HEAVY else node

        def ends(value: ir.Value) -> set[Hashable]:
            outside = Side.STAY if value in self._uncast else Side.MOVE
            nodes = (value.producer(), *q.readers(value))
            sides = {outside if node is None else side(node) for node in nodes}
            return sides | {outside} if value.is_graph_output() else sides

        floats = (value for value in q.all_values(self._model) if q.is_tensor(value, q.FLOAT))
        moved = cheapest_move(ends(value) for value in floats if q.stored(value) is None)
        self._plan.keep_nodes((node for node in self._nodes if node in moved), MERGED)
