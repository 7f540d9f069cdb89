"""Recognize the ways in which exporters write a group norm.

    Reshape(InstanceNormalization(Reshape(x, [0, groups, -1]))) * gamma + beta  ->  GroupNorm(x)
    GroupNormalization(x), which no provider has a kernel for                   ->  GroupNorm(x)

It does not fire if the InstanceNormalization has a scale or bias of its own, if anything else reads
a tensor in between, or on computed parameters.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.composite_ops import DOMAIN
from export_model.passes.base import NodePass


class RaiseGroupNorm(NodePass):
    name = "raise-group-norm"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) == "GroupNormalization":
            return _from_standard_op(node)
        return q.kind(node) == "InstanceNormalization" and _from_instance_norm(node)


def _channels(x: ir.Value, groups: int) -> int | None:
    shape = q.dims(x) or []
    if len(shape) >= 3 and isinstance(shape[1], int) and not shape[1] % groups:
        return shape[1]
    return None


def _from_standard_op(node: ir.Node) -> bool:
    x, groups = q.operand(node, 0), q.attr(node, "num_groups")
    channels = _channels(x, groups)
    gamma, beta = map(q.small_weight, node.inputs[1:])
    if channels is None or gamma is None or beta is None:
        return False
    # Before opset 21, each group has one scale and one bias.
    parameters = [np.repeat(data, channels // data.size) for data in (gamma, beta)]
    replace(node.outputs[0], _emit(node, x, groups, parameters))
    return True


def _from_instance_norm(node: ir.Node) -> bool:
    grouping, back = q.made_by(node.inputs[0], "Reshape"), q.only_reader(node.outputs[0], "Reshape")
    ones, zeros = map(q.constant, node.inputs[1:])
    if grouping is None or back is None or ones is None or zeros is None:
        return False
    x, groups = q.operand(grouping, 0), ones.size
    shape, channels = q.dims(x) or [], _channels(x, groups)
    if channels is None or (ones != 1).any() or zeros.any():
        return False
    measured = q.made_by(back.inputs[1], "Shape")
    restored = q.same_dims(q.dims(back.outputs[0]), shape) or (
        measured is not None and measured.inputs[0] is x and not any(q.attrs(measured).values())
    )
    by_group = q.integers(grouping.inputs[1]) == [0, groups, -1] or q.same_dims(
        (q.dims(grouping.outputs[0]) or [])[:2], [shape[0], groups]
    )
    if not restored or not by_group:
        return False
    result, *parameters = q.affine_after(back.outputs[0], [channels] + [1] * (len(shape) - 2))
    replace(result, _emit(node, x, groups, parameters))
    return True


def _emit(node: ir.Node, x: ir.Value, groups: int, parameters: Sequence[np.ndarray]) -> ir.Value:
    b, epsilon = Builder(node), q.attr(node, "epsilon", 1e-5)
    gamma, beta = (b.const(data, x.dtype) for data in parameters)
    return b.GroupNorm(x, gamma, beta, domain=DOMAIN, groups=groups, epsilon=epsilon)
