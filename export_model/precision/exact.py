"""Angles and indices, which no scheme may round. They are found by data flow."""

from __future__ import annotations

import math

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.precision.plan import PrecisionPlan, Reason, uses_floats

_DISCRETE = ops.COMPARISONS | ops.names("Cast Ceil Floor Mod Range Round")
_INDEX = Reason("index", "computes a position, a size or a decision, which must be exact")


def keep_angles_and_indices(model: ir.Model, plan: PrecisionPlan, precision: str) -> None:
    text = f"computes an angle for Sin or Cos, which {precision} would round too coarsely"
    _Follower(model, plan).follow_angles_and_indices(Reason("angle", text))


class _Follower:
    def __init__(self, model: ir.Model, plan: PrecisionPlan) -> None:
        self.plan = plan
        self.nodes = [node for node in model.graph.all_nodes() if uses_floats(node)]
        self._owners = {
            body: node for node in model.graph.all_nodes() for body in q.subgraphs(node)
        }
        self._layers: dict[ir.Value | None, int] = {}
        """How many convolutions or products lie between the inputs and each tensor."""
        for node in self.nodes:
            depth = max((self._layers.get(value, 0) for value in node.inputs), default=0)
            self._layers |= dict.fromkeys(node.outputs, depth + (q.kind(node) in ops.HEAVY))

    def follow_angles_and_indices(self, angle: Reason) -> None:
        self._keep_upstream([n for n in self.nodes if q.kind(n) in ops.PERIODIC], angle)
        shallow = [n for n in self.nodes if not self._layers[n.outputs[0]]]
        self._keep_upstream([n for n in shallow if q.kind(n) in _DISCRETE], _INDEX)
        # Whatever is computed from integers alone may grow with a dynamic axis.
        counted: set[ir.Value] = set()
        for node in shallow:
            floats = [value for value in q.operands(node) if value.dtype == q.FLOAT]
            sources = [value for value in floats if q.stored(value) is None]
            if (sources or not floats) and counted.issuperset(sources):
                counted.update(node.outputs)
                self.plan.keep_nodes([node], _INDEX)
        for value in counted:
            if (shape := q.static_shape(value)) is not None and math.prod(shape) == 1:
                self.plan.keep_tensor(value, _INDEX)
        for grid in (q.operand(node, 1) for node in self.nodes if q.kind(node) == "GridSample"):
            if (producer := grid.producer()) is not None:
                self._keep_upstream([producer], _INDEX)
            self.plan.keep_tensor(grid, _INDEX)

    def _keep_upstream(self, starts: list[ir.Node], reason: Reason) -> None:
        """Keep all that feeds these nodes, back to the inputs or to a hidden layer."""
        seen, stack = set(starts), list(starts)
        while stack:
            node = stack.pop()
            self.plan.keep_nodes([node], reason)
            self.plan.exact_weight_readers.add(q.name_of(node))
            if q.kind(node) in ops.HEAVY and self._layers[node.outputs[0]] > 1:
                continue
            for value in (
                *q.operands(node),
                *(v for body in q.subgraphs(node) for v in body.outputs),
            ):
                if value.dtype != q.FLOAT or q.stored(value) is not None:
                    continue
                source = value.producer() or self._owners.get(value.graph)  # type: ignore[arg-type]
                if source is None:
                    self.plan.fp32_tensors.add(q.name_of(value))
                elif source not in seen:
                    seen.add(source)
                    stack.append(source)
