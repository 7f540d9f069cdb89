"""Bring Transposes down to rank 5, the most that CoreML takes.

    Reshape -> Transpose(rank 6) -> Reshape   =>   Reshape -> Transpose(rank 5) -> Reshape

Axes of size 1 are dropped, and axes that move together are merged. If that is not enough, one axis
is moved at a time. The Reshapes on either side then merge with the new ones, so that no tensor of
high rank is left. It does not fire on dynamic shapes.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass

MAX_RANK = 5


class LimitRank(NodePass):
    name = "limit-rank"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Transpose":
            return False
        x, perm = q.operand(node, 0), q.permutation(node)
        shape = q.static_shape(x)
        if shape is None or perm is None or len(shape) <= MAX_RANK or 0 in shape:
            return False
        b, kept = Builder(node), [axis for axis, size in enumerate(shape) if size != 1]
        wanted: list[list[int]] = []
        for axis in (axis for axis in perm if axis in kept):
            if wanted and kept.index(axis) == kept.index(wanted[-1][-1]) + 1:
                wanted[-1].append(axis)
            else:
                wanted.append([axis])

        def size(*groups: list[int]) -> int:
            return math.prod(shape[axis] for group in groups for axis in group)

        held = sorted(wanted)
        if 1 < len(held) <= MAX_RANK:
            x = b.Transpose(
                b.Reshape(x, [size(group) for group in held]), perm=[held.index(g) for g in wanted]
            )
            held = wanted
        for place, group in enumerate(wanted):
            at = held.index(group)
            if at != place:
                runs = (held[:place], held[place:at], [group], held[at + 1 :])
                parts = [size(*run) for run in runs]
                x = b.Transpose(b.Reshape(x, parts), perm=(0, 2, 1, 3))
                held.insert(place, held.pop(at))
        replace(node.outputs[0], b.Reshape(x, [shape[axis] for axis in perm]))
        return True
