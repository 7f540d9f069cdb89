"""Recognize a decomposed hard sigmoid or hard swish, as mobile networks had them before opset 14.

    Clip(x + 3, 0, 6) / 6        ->  HardSigmoid(x)
    x * Clip(x + 3, 0, 6) / 6    ->  HardSwish(x)

It fires only on fp32, and only if nothing else reads the steps between.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass

_SIXTH = float(np.float32(1 / 6))


class RaiseHardSwish(NodePass):
    name = "raise-hard-swish"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Clip" or (x := _input_of_shifted_relu6(node)) is None:
            return False
        clipped = node.outputs[0]
        if (result := _divided_by_6(clipped)) is not None:
            replace(result, Builder.following(result).HardSigmoid(x, alpha=_SIXTH, beta=0.5))
            return True
        product = q.only_reader(clipped, "Mul")
        if product is None or q.other_operand(product, clipped) is not x:
            return False
        if (result := _divided_by_6(product.outputs[0])) is None:
            return False
        replace(result, Builder.following(result).HardSwish(x))
        return True


def _input_of_shifted_relu6(clip: ir.Node) -> ir.Value | None:
    """Return `x`, if the node is `Clip(x + 3, 0, 6)`."""
    add = q.made_by(clip.inputs[0], "Add")
    bounds = [q.scalar(q.optional(clip, index)) for index in (1, 2)]
    if add is None or bounds != [0, 6] or q.only_reader(add.outputs[0]) is None:
        return None
    is_fp32 = add.outputs[0].dtype == q.FLOAT
    return next((x for x in q.operands(add) if is_fp32 and _scalar_beside(add, x) == 3), None)


def _divided_by_6(value: ir.Value) -> ir.Value | None:
    node = q.only_reader(value, "Div", "Mul")
    if node is None or (node.op_type == "Div" and node.inputs[0] is not value):
        return None
    wanted = 6 if node.op_type == "Div" else _SIXTH
    return node.outputs[0] if _scalar_beside(node, value) == wanted else None


def _scalar_beside(node: ir.Node, value: ir.Value) -> float | None:
    """Return the node's other operand, if it is one number that adds no axes to `value`."""
    other = q.other_operand(node, value)
    return q.scalar(other) if (q.rank(other) or 0) <= (q.rank(value) or 0) else None
