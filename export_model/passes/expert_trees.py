"""Dispatch rows to many experts, and combine their results, through trees of small nodes.

    Split(x, counts) with 32 outputs  ->  a Split into 6 groups, and a Split of each group
    Concat of 32 results              ->  a Concat of each 7, and a Concat of those

A WebGPU shader may have as few as 8 buffers. The provider takes a wider Concat in batches, and
fails on a batch whose inputs are all empty. It does not fire on any other Split or Concat.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.passes.base import NodePass
from export_model.passes.lowering.experts import DISPATCH_OR_COMBINE

_MAX_FAN_OUT = 7


class LimitExpertFanOut(NodePass):
    name = "limit-expert-fan-out"

    def rewrite(self, node: ir.Node) -> bool:
        if DISPATCH_OR_COMBINE not in node.metadata_props:
            return False
        b = Builder(node)
        del b.metadata[DISPATCH_OR_COMBINE]
        if q.kind(node) == "Split" and len(node.outputs) > _MAX_FAN_OUT:
            for old, new in zip(list(node.outputs), _split(b, node), strict=True):
                replace(old, typed_like(new, old))
            return True
        if q.kind(node) == "Concat" and len(node.inputs) > _MAX_FAN_OUT:
            replace(node.outputs[0], _concat(b, q.operands(node)))
            return True
        return False


def _split(b: Builder, node: ir.Node) -> list[ir.Value]:
    count, scatter = len(node.outputs), q.operand(node, 1).producer()
    assert scatter is not None
    _, experts, ones = q.operands(scatter)
    depth = next(n for n in itertools.count(1) if _MAX_FAN_OUT**n >= count)
    fan_out = next(n for n in itertools.count(2) if n**depth >= count)

    @functools.cache
    def counts(group: int) -> ir.Value:
        """Count the rows of each run of this many experts."""
        if group == 1:
            return q.operand(node, 1)
        zeros = np.zeros(math.ceil(count / group), np.int64)
        return b.ScatterElements(zeros, b.Div(experts, group), ones, reduction="add")

    def divide(rows: ir.Value, first: int, group: int) -> list[ir.Value]:
        starts = range(first, min(first + fan_out * group, count), group)
        parts: Sequence[ir.Value] = [rows]
        if len(starts) > 1:
            sizes = b.Slice(counts(group), [first // group], [first // group + len(starts)])
            parts = b.node("Split", rows, sizes, outputs=len(starts), axis=0).outputs
        if group == 1:
            return list(parts)
        pairs = zip(parts, starts, strict=True)
        return [x for part, start in pairs for x in divide(part, start, group // fan_out)]

    return divide(q.operand(node, 0), 0, fan_out ** (depth - 1))


def _concat(b: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    groups = (parts[start : start + _MAX_FAN_OUT] for start in range(0, len(parts), _MAX_FAN_OUT))
    return _concat(b, [b.Concat(*x, axis=0) if len(x) > 1 else x[0] for x in groups])
