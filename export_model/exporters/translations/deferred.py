"""Translations that are written with our own `Builder`, which knows types and can make loops.

torch's translator only emits a placeholder op for one. `lower_deferred_ops` then lowers it, in the
finished graph. A standard op whose kernel differs from PyTorch's on some values is rewritten in the
same way, whichever translation emitted it.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from export_model.exporters.translations.tables import decorator_for
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace

_KEEPING_TYPE = ops.MOVEMENT | ops.names("Abs Add Div Mul Neg Pow Sub")
_LOWERINGS: dict[str, Callable[[Builder, ir.Node], ir.Value | None]] = {}
lowers = decorator_for(_LOWERINGS)
"""Registers a function that returns the replacement of a node of these op types, or None."""


def lower_deferred_ops(model: ir.Model) -> None:
    """Apply the registered functions. Call it between `begin_edit` and `end_edit`."""
    for node in [node for node in model.graph.all_nodes() if q.kind(node) in _LOWERINGS]:
        result = _LOWERINGS[q.kind(node)](Builder(node), node)
        if result is not None:
            replace(node.outputs[0], result)


def reapply(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Emit the node's op once more, with `x` as its first input."""
    return b.op(node.op_type, x, *node.inputs[1:], **q.attrs(node))


def input_type(node: ir.Node) -> ir.DataType | None:
    """Return the first input's type. Values inside a translation have no type of their own yet."""
    x = q.operand(node, 0)
    while x.dtype is None and (step := q.made_by(x, *_KEEPING_TYPE)) is not None:
        x = q.operand(step, 0)
    cast = q.made_by(x, "Cast")
    return x.dtype if cast is None else ir.DataType(q.attr(cast, "to"))


def constant_scalar(value: ir.Value) -> float | None:
    """Return the value of a constant scalar, which may have been cast."""
    return q.scalar(q.behind(value, "Cast", "CastLike"))


def depends_on_input_values(start: ir.Value) -> bool:
    """Return False for a tensor that is computed from sizes and weights alone, as positions are."""
    return any(
        value.is_graph_input()
        or ((node := value.producer()) is not None and any(q.subgraphs(node)))
        for value in q.reachable([start], q.data_sources)
    )


def ceil_log2(b: Builder, x: ir.Value, axis: int, extra: int = 0) -> int | ir.Value:
    """Return ceil(log2(size + extra)) for the size of an axis, as a number if that is static."""
    size = b.size(x, axis)
    if isinstance(size, int):
        return max(size + extra - 1, 0).bit_length()
    below = b.Less(b.const([(1 << power) - extra for power in range(48)]), size)
    return b.ReduceSum(b.cast(below, q.INT64), keepdims=0)
