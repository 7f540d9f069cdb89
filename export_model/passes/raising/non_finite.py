"""Where NaN and infinities can come from in a graph, for rewrites that treat them differently.

For example, `masked_fill` replaces a masked key's score, and the mask of `WholeAttention` is added
to it. The two differ where that score is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Set

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q

_KEEPING_POSITIVE = ops.VIEWS | ops.names("Cast CastLike Expand Gather Reciprocal Slice Sqrt")
_BUILDING_MASKS = ops.MOVEMENT | ops.names("Add Cast Mul Sub Where")


def upstream(
    start: ir.Value, ends: Collection[str] = (), known: Set[ir.Value] = frozenset()
) -> set[ir.Value]:
    """The float tensors that feed this one, back to the ops in `ends` and the `known` tensors."""
    found, stack = set(), [start]
    while stack:
        value = stack.pop()
        if value in found or value in known or not (value.dtype or q.FLOAT).is_floating_point():
            continue
        found.add(value)
        if (node := value.producer()) is not None and q.kind(node) not in ends:
            stack += q.operands(node)
    return found


def may_make_nan(node: ir.Node | None) -> bool:
    """Whether it may give NaN or an infinity from finite numbers, as `x / x.norm()` does."""
    if node is None:
        return False
    if q.kind(node) == "Pow":
        exponent = q.scalar(q.behind(q.operand(node, 1), "Cast", "CastLike"))
        is_natural = exponent is not None and exponent >= 0 and exponent.is_integer()
        return not is_natural and not _is_positive(q.operand(node, 0))
    if q.kind(node) == "Div":
        return q.stored(node.inputs[1]) is None and not _is_positive(q.operand(node, 1))
    return q.kind(node) in ("Log", "Reciprocal", "Sqrt") and not _is_positive(q.operand(node, 0))


def _is_positive(value: ir.Value) -> bool:
    """Whether it is a size, a positive constant, or kept from zero by an epsilon."""
    value = q.behind(value, *_KEEPING_POSITIVE)
    if (data := q.small_weight(value)) is not None:
        return bool((data > 0).all())
    if (node := q.made_by(value, "Add", "Clip", "Max")) is not None:
        bounds = node.inputs[1:2] if node.op_type == "Clip" else node.inputs
        return any((q.scalar(q.behind(x, "Cast", "CastLike")) or 0) > 0 for x in bounds if x)
    return q.made_by(value, "Exp", "Shape", "Size") is not None


def may_hide_a_whole_row(mask: ir.Value) -> bool:
    """Whether a float mask is built with -inf, and is not known to leave each query a key."""
    if (data := q.small_weight(mask)) is not None:
        return bool((data == -math.inf).all(-1 if data.ndim else None).any())

    def parts(value: ir.Value) -> list[ir.Value]:
        return q.data_sources(value) if q.made_by(value, *_BUILDING_MASKS) else []

    for value in q.reachable([mask], parts):
        data = q.small_weight(value)
        if q.made_by(value, "Log") or (data is not None and (data == -math.inf).any()):
            return True
    return False
