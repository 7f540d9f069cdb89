"""Shapes that also hold where a dynamic axis has size 1, and so is broadcast or squeezed.

The library takes two dynamic axes that meet in an Add for equal. Passes would then use one size
for the other, and onnxruntime one tensor's buffer for the other.

    Add(x[a], y[b])  ->  [a * _b1f]

The factor is 1 unless `a` is. Its name follows from the set of sizes that met, so adding `x` or `y`
again gives the same size.
"""

from __future__ import annotations

import hashlib
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from export_model.graph import query as q
from export_model.shapes.expressions import BROADCAST_FACTOR

_Size = int | ir.SymbolicDim
_Joined = dict[frozenset[str], ir.SymbolicDim]
_joined: weakref.WeakKeyDictionary[Any, _Joined] = weakref.WeakKeyDictionary()
"""For each run of inference, the size that each set of sizes broadcasts to."""


def broadcast(usual: Any, context: Any, node: ir.Node) -> None:
    """The rule for an elementwise op, an Expand, or a MatMul's batch axes."""
    result = node.outputs[0]
    known, result.shape = result.shape, None
    try:
        usual(context, node)
        found = result.shape
    finally:
        result.shape = known
    shapes: list[Any] = [value.shape for value in q.operands(node)]
    if node.op_type == "Expand":
        shapes[1] = context.get_symbolic_value(q.operand(node, 1))
    if any(shape is None for shape in shapes):
        return
    kept: Sequence[_Size] = []
    if node.op_type == "MatMul":
        if found is None:
            return
        kept = found[max(0, len(found) - sum(len(shape) > 1 for shape in shapes)) :]
        shapes = [shape[:-2] for shape in shapes]
    axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    joined = _joined.setdefault(context, {})
    outer = [_join(sizes, joined) for sizes in axes][::-1]
    context.set_shape(result, ir.Shape([*outer, *kept]))


def _join(sizes: Sequence[_Size], joined: _Joined) -> _Size:
    dynamic = [size for size in sizes if not isinstance(size, int)]
    static = [size for size in sizes if isinstance(size, int) and size != 1]
    if len(set(static)) > 1:
        raise ValueError(f"axes of sizes {static} cannot be broadcast")
    if static or not dynamic:
        return static[0] if static else 1
    if all(size == dynamic[0] for size in dynamic):
        return dynamic[0]
    members = {size.value: names for names, size in joined.items()}
    names = frozenset[str]().union(*(members.get(x.value, [str(x.value)]) for x in dynamic))
    if names not in joined:
        digest = hashlib.sha256(repr(sorted(names)).encode()).hexdigest()[:8]
        joined[names] = dynamic[0] * ir.SymbolicDim(BROADCAST_FACTOR + digest)
    return joined[names]


def squeeze(usual: Any, context: Any, node: ir.Node) -> None:
    """Unless its axes are known, a Squeeze of dynamic axes has no fixed rank."""
    x, axes, result = q.operand(node, 0), q.optional(node, 1), node.outputs[0]
    has_axes = q.attr(node, "axes") or q.integers(axes)
    if has_axes or (axes is None and q.static_shape(x) is not None):
        usual(context, node)
    else:
        result.type = result.type or x.type
