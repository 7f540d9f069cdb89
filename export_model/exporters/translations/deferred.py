"""Translations that are written with our own `Builder`, which knows types and can make loops.

torch's translator only records such a call. `settle_calls` then builds it, in the finished graph.
A standard op whose kernel differs from PyTorch's on some values is rebuilt in the same way,
whichever translation wrote it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace

Build = Callable[[Builder, Any], ir.Value | None]
_BUILDS: dict[str, Build] = {}
_KEEPING_TYPE = ops.MOVEMENT | ops.names("Abs Add Div Mul Neg Pow Sub")


def builds(kind: str) -> Callable[[Build], Build]:
    """The function gives the value that takes the place of each node of this kind, or None."""

    def register(function: Build) -> Build:
        _BUILDS[kind] = function
        return function

    return register


def settle_calls(model: ir.Model) -> None:
    """Replace each recorded call, in a model that is ready for `Builder`."""
    for node in [node for node in model.graph.all_nodes() if q.kind(node) in _BUILDS]:
        if (result := _BUILDS[q.kind(node)](Builder(node), node)) is not None:
            replace(node.outputs[0], result)


def repeated(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """The node's op once more, with `x` as its first input."""
    return b.op(node.op_type, x, *node.inputs[1:], **q.attrs(node))


def input_type(node: ir.Node) -> ir.DataType | None:
    """The type of the first input. Inside a translation, only the ends have their types yet."""
    x = q.operand(node, 0)
    while x.dtype is None and (step := q.made_by(x, *_KEEPING_TYPE)) is not None:
        x = q.operand(step, 0)
    cast = q.made_by(x, "Cast")
    return x.dtype if cast is None else ir.DataType(q.attr(cast, "to"))


def number_in(value: ir.Value) -> float | None:
    """The value of a constant scalar, which may have been cast."""
    return q.scalar(q.behind(value, "Cast", "CastLike"))


def depends_on_input_values(start: ir.Value) -> bool:
    """False for a tensor that is computed from sizes and weights alone, as positions are."""
    seen, stack = {start}, [start]
    while stack:
        value = stack.pop()
        node = value.producer()
        if value.is_graph_input() or (node is not None and any(q.subgraphs(node))):
            return True
        if node is not None and q.kind(node) not in ("Shape", "Size"):
            stack += set(q.operands(node)) - seen
            seen.update(q.operands(node))
    return False


def doublings(b: Builder, x: ir.Value, axis: int, extra: int = 0) -> int | ir.Value:
    """How many times 1 must double to reach the axis's size, plus `extra`."""
    size = b.size(x, axis)
    if isinstance(size, int):
        return max(size + extra - 1, 0).bit_length()
    below = b.Less(b.const([(1 << power) - extra for power in range(48)]), size)
    return b.ReduceSum(b.cast(below, q.INT64), keepdims=0)
