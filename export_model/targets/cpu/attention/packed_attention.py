"""Let GroupQueryAttention do the steps before it, which are too small to be worth an op each.

    GroupQueryAttention(Rotary(q), Rotary(k), v)  ->  GroupQueryAttention(q, k, v, cos, sin)
    GroupQueryAttention(Split(x))                 ->  GroupQueryAttention(x)

The first does not fire unless queries and keys turn by the same angles.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.decoder import is_group_query_attention
from export_model.passes.base import NodePass

_ROTARY = f"{ops.MICROSOFT}.RotaryEmbedding"
_HEAD_MULTIPLE = 16
_TOTAL, _COS, _SIN, _ROWS = 6, 7, 8, 9


class PackAttention(NodePass):
    name = "pack-attention"

    def rewrite(self, node: ir.Node) -> bool:
        if not is_group_query_attention(node) or len(node.inputs) <= _ROWS:
            return False
        return _absorb_rotary(node) | _absorb_split(node)


def _absorb_rotary(node: ir.Node) -> bool:
    first, second = (q.made_by(value, _ROTARY) for value in node.inputs[:2])
    if first is None or second is None or first.inputs[1:] != second.inputs[1:]:
        return False
    rows, *tables = q.operands(first)[1:]
    half = q.last_dim(tables[0])
    if not isinstance(half, int) or 2 * half % _HEAD_MULTIPLE or node.inputs[_COS] is not None:
        return False
    if first.attributes or second.attributes:
        return False
    # The kernel wants a row for every position so far, though it reads only those that are named.
    b = Builder(node)
    pads = b.Concat([0, 0], b.Reshape(b.cast(q.operand(node, _TOTAL), q.INT64), [1]), [0], axis=0)
    cos, sin = (b.Pad(table, pads) for table in tables)
    changes = {0: first.inputs[0], 1: second.inputs[0], _COS: cos, _SIN: sin, _ROWS: rows}
    for index, value in changes.items():
        node.replace_input_with(index, value)
    node.attributes["do_rotary"] = ir.AttrInt64("do_rotary", 1)
    return True


def _absorb_split(node: ir.Node) -> bool:
    split = q.made_by(node.inputs[0], "Split")
    if split is None or list(split.outputs) != list(node.inputs[:3]):
        return False
    if q.attr(split, "axis") not in (-1, 2):
        return False
    for index, value in enumerate([split.inputs[0], None, None]):
        node.replace_input_with(index, value)
    return True
