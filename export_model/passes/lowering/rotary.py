"""Fuse a rotary embedding into onnxruntime's op.

    x * cos + Concat(-x[..., half:], x[..., :half]) * sin  ->  RotaryEmbedding(x, rows, cos, sin)

The op looks its angles up in tables. Here those are what the model's own code has computed for
these very tokens, one row for each, so any scaling of positions holds, and angles stay in fp32.
It does not fire where the two halves of a head may have different angles, or heads have their own.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.attention import SWAP_HEADS
from export_model.graph.builder import Builder, replace, typed_like
from export_model.passes.base import NodePass
from export_model.passes.raising.split import sliced_part

_SUBJECT = "rotary embeddings"


class _Rotation(NamedTuple):
    x: ir.Value
    cos: ir.Value
    sin: ir.Value


class FuseRotary(NodePass):
    name = "fuse-rotary"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Add" or (found := _rotation(node)) is None:
            return False
        x, shape = found.x, q.dims(found.x) or []
        tables = [q.dims(table) or [] for table in found[1:]]
        heads_at = next((axis for axis in (1, 2) if _tables_fit(shape, tables, axis)), None)
        if heads_at is None or x.dtype not in ops.KERNEL_TYPES:
            return self.declined(_SUBJECT, node, "its angles are not one row for each token")
        if not all(map(_halves_agree, found[1:])):
            return self.declined(_SUBJECT, node, "the halves of a head may have different angles")
        b, heads, size = Builder(node), int(shape[heads_at] or 0), int(shape[3] or 0)
        sources = [q.behind(table, *ops.VIEWS) for table in found[1:]]
        halves = [b.Slice(b.Reshape(each, [-1, size]), [0], [size // 2], [1]) for each in sources]
        batch, length = b.input_size(x, 0), b.input_size(x, 3 - heads_at)
        rows = b.Reshape(b.arange(b.Shape(halves[0], end=1)), b.vector(-1, length))
        rows = b.Expand(rows, b.vector(batch, length))
        # The projections and the attention kernels have the heads last, so these Transposes cancel.
        x = x if heads_at == 2 else b.Transpose(x, perm=SWAP_HEADS)
        flat = [shape[0], shape[3 - heads_at], heads * size]
        x = typed_like(b.Reshape(x, [0, 0, heads * size]), x, flat)
        y = b.Reshape(self.rotate(b, x, rows, halves, heads), [0, 0, heads, size])
        replace(node.outputs[0], y if heads_at == 2 else b.Transpose(y, perm=SWAP_HEADS))
        return self.chose(_SUBJECT, node, "RotaryEmbedding")

    def rotate(
        self, b: Builder, x: ir.Value, rows: ir.Value, tables: list[ir.Value], heads: int
    ) -> ir.Value:
        return b.contrib("RotaryEmbedding", x, rows, *tables, like=x)


def _rotation(add: ir.Node) -> _Rotation | None:
    muls = [q.made_by(value, "Mul") for value in add.inputs]
    for plain, rotated in (muls, muls[::-1]):
        for swapped in q.operands(rotated) if plain and rotated else ():
            assert plain is not None and rotated is not None
            if (x := _rotate_half_input(swapped)) is not None and x in q.operands(plain):
                return _Rotation(x, q.other_operand(plain, x), q.other_operand(rotated, swapped))
    return None


def _rotate_half_input(value: ir.Value) -> ir.Value | None:
    """The x in Concat(-x[..., half:], x[..., :half])."""
    concat, shape = q.made_by(value, "Concat"), q.dims(value) or []
    if concat is None or len(concat.inputs) != 2 or len(shape) != 4:
        return None
    negated, size = q.made_by(concat.inputs[0], "Neg"), shape[3]
    if negated is None or q.attr(concat, "axis") not in (-1, 3) or not isinstance(size, int):
        return None
    x, second = _part(q.operand(negated, 0))
    same, first = _part(q.operand(concat, 1))
    halved = (first, second) == (range(size // 2), range(size // 2, size)) and size % 2 == 0
    return x if x is same and halved and q.same_dims(q.dims(x), shape) else None


def _part(value: ir.Value) -> tuple[ir.Value, range | None]:
    """The tensor that this is cut from along the last axis, and where."""
    cut = q.made_by(value, "Slice", "Split")
    size = None if cut is None else q.last_dim(q.operand(cut, 0))
    if cut is None or not isinstance(size, int):
        return value, None
    whole = q.operand(cut, 0)
    if cut.op_type == "Split":
        widths = [int((q.dims(x) or [0])[-1] or 0) for x in cut.outputs]
        index = value.index() or 0
        start = sum(widths[:index])
        return whole, range(start, start + widths[index]) if sum(widths) == size else None
    part = sliced_part(cut)
    return (whole, range(part.start, part.stop)) if part and part.axis == 3 else (value, None)


def _tables_fit(shape: list[q.Dim], tables: list[list[q.Dim]], heads_at: int) -> bool:
    """Whether both tables have a row for each token, or for each position in all texts."""
    row = [1 if axis == heads_at else dim for axis, dim in enumerate(shape)]
    first, second = ([1] * (4 - len(table)) + table for table in tables)
    fits = any(q.same_dims(first, each) for each in (row, [1, *row[1:]]))
    return fits and first == second and isinstance(shape[heads_at], int)


def _halves_agree(table: ir.Value) -> bool:
    """Whether it is known to be the same in both halves of its last axis."""
    node, width = table.producer(), q.last_dim(table)
    last = (q.rank(table) or 0) - 1
    if node is None:
        return False
    if q.kind(node) == "Concat":
        on_last = q.attr(node, "axis") in (-1, last)
        return on_last and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    if q.kind(node) == "Transpose" and (q.permutation(node) or [0])[-1] != last:
        return False
    if q.kind(node) in ops.UNARY | ops.VIEWS | {"Transpose"}:
        sources = [q.operand(node, 0)]
    elif q.kind(node) == "Mul":
        sources = [x for x in q.operands(node) if q.dims(x) not in ([], [1])]
    else:
        return False
    return all(q.last_dim(x) == width and _halves_agree(x) for x in sources)
