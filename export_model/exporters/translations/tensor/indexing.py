"""Lookups in which a negative index is an error, as it is in PyTorch, and diagonals.

ONNX counts a negative index from the end, so token -1 would get the table's last row. It is made
an index that no axis has, and the lookup fails on it. The lookup itself stays a plain Gather.
"""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir
from onnxscript import opset20 as op
from onnxscript.function_libs.torch_lib.ops import core

from export_model.exporters.translations.deferred import (
    constant_scalar,
    depends_on_input_values,
    lowers,
)
from export_model.exporters.translations.tables import Function, aten, composite, translates
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.composite_ops import define

_NON_NEGATIVE_OPS = ops.names("Abs ArgMax ArgMin NonZero Shape Size") | {"export_model.SearchCall"}
_KEEPING_SIGN = ops.names("Add Concat CumSum Div Min Mul ReduceMax ReduceMin ReduceSum Where")


def _checked(index: ir.Value) -> ir.Value:
    return typed_like(composite.IndexCheckCall(index), index)


@lowers(define("IndexCheckCall", "index"))
def _fail_if_negative(b: Builder, node: ir.Node) -> ir.Value:
    index = q.operand(node, 0)
    if _is_never_negative(index) or not depends_on_input_values(index):
        return index
    return b.Where(b.Less(index, 0), ops.OUT_OF_RANGE, index)


def _is_never_negative(value: ir.Value, depth: int = 12) -> bool:
    if value.dtype in (q.BOOL, ir.DataType.UINT8):
        return True
    if (number := constant_scalar(value)) is not None:
        return number >= 0
    if (node := value.producer()) is None or not depth:
        return False
    kind, inputs = q.kind(node), q.operands(node)
    if kind in _NON_NEGATIVE_OPS or (kind == "TopK" and value is node.outputs[1]):
        return True
    if kind in ("Clip", "Mod"):
        bound = None if q.attr(node, "fmod") else q.optional(node, 1)
        deciding = [bound or inputs[0]]
    elif kind in _KEEPING_SIGN:
        deciding = inputs[:1] if kind.startswith(("Cum", "Reduce")) else inputs
    elif kind in (ops.MOVEMENT - {"Pad"}) | {"Cast"}:
        deciding = inputs[:1]
    else:
        return False
    return all(_is_never_negative(operand, depth - 1) for operand in deciding)


@translates(aten.embedding.default)
def embedding(weight: ir.Value, indices: ir.Value, *_: object, **__: object) -> ir.Value:
    return op.Gather(weight, _checked(indices))


def _with_checked_index(
    translation: Function, x: ir.Value, dim: int, index: ir.Value, *args: object, **kwargs: object
) -> Any:
    return translation(x, dim, _checked(index), *args, **kwargs)


for _op, _translation in {
    aten.gather.default: core.aten_gather,
    aten.index_select.default: core.aten_index_select,
    aten.scatter.src: core.aten_scatter_src,
    aten.scatter.value: core.aten_scatter_value,
    aten.scatter_add.default: core.aten_scatter_add,
    aten.scatter_reduce.two: core.aten_scatter_reduce,
}.items():
    translates(_op)(functools.partial(_with_checked_index, _translation))


@translates(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: ir.Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> ir.Value:
    """Gather the diagonal. onnxscript multiplies by a mask, so an infinity beside it gives NaN."""
    rank = len(x.shape or ())
    last = [dim1 % rank, dim2 % rank]
    moved = op.Transpose(x, perm=[*(axis for axis in range(rank) if axis not in last), *last])
    rows, columns = (op.Gather(op.Shape(x), axis) for axis in last)
    merged = op.Concat(op.Shape(moved, end=-2), op.Unsqueeze(op.Mul(rows, columns), [0]), axis=0)
    top, left = max(-offset, 0), max(offset, 0)
    steps = op.Range(0, op.Min(op.Sub(rows, top), op.Sub(columns, left)), 1)
    positions = op.Add(op.Mul(op.Add(steps, top), columns), op.Add(steps, left))
    return op.Gather(op.Reshape(moved, merged, allowzero=1), positions, axis=-1)
