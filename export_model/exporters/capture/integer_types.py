"""Upcasting the operands of an op that does not take booleans, or integers of their width.

    Where(c, x, y) of booleans  ->  Cast(Where(c, Cast(x), Cast(y)))

PyTorch takes any type in most ops, and its translations pass that type on. A sum of booleans that
is cast back is their `or`, and a narrow integer wraps around, both as in PyTorch.
"""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.ops import OPSET

_T = ir.DataType
_NARROW = {_T.BOOL, _T.INT8, _T.UINT8, _T.INT16}
_INTEGERS = {*_NARROW, _T.INT32, _T.INT64}
_NO_KERNEL = {
    **{op: {_T.INT16} for op in ("ArgMax", "ArgMin", "Clip", "Max", "Min", "Pad", "Relu")},
    **{op: _NARROW - {_T.BOOL} for op in ("Einsum", "NonZero", "Trilu")},
    "Unique": {*_NARROW, _T.INT32},
    "Where": {_T.BOOL, _T.INT16},
}
"""The types that ONNX allows for an op, and for which onnxruntime's CPU has no kernel."""
_FLOAT_ONLY = ("IsInf", "IsNaN")
_ROUNDING = ("Ceil", "Floor", "Round")


def upcast_integers(model: ir.Model) -> None:
    """Put casts around each op that needs them. Call it between `begin_edit` and `end_edit`."""
    for node in list(model.graph.all_nodes()):
        if node.domain or not (node.inputs and onnx.defs.has(node.op_type, OPSET)):
            continue
        schema: Any = onnx.defs.get_schema(node.op_type, OPSET)
        type_name = schema.inputs[node.op_type == "Where"].type_str
        # The last formal parameter of a variadic op stands for all the rest.
        data = [
            value
            for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
            for index, value in enumerate(values)
            if value is not None and formals[min(index, len(formals) - 1)].type_str == type_name
        ]
        narrow = next((value.dtype for value in data if value.dtype is not None), None)
        if narrow not in _INTEGERS:
            continue
        allowed = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
        if node.op_type in _ROUNDING:
            replace(node.outputs[0], q.operand(node, 0))
        elif type_name in allowed and (wide := _wider(node, narrow, allowed[type_name])):
            _compute_in(wide, node, data, narrow)


def _wider(node: ir.Node, narrow: ir.DataType, allowed: list[str]) -> ir.DataType | None:
    """Return the type to compute in, or None if this one works or no other one does."""

    def works(dtype: ir.DataType) -> bool:
        is_allowed = f"tensor({dtype.name.lower()})" in allowed
        return is_allowed and dtype not in _NO_KERNEL.get(node.op_type, ())

    if node.op_type in _FLOAT_ONLY:
        return _T.FLOAT
    wider = (x for x in (_T.INT32, _T.INT64) if x.bitwidth > narrow.bitwidth and works(x))
    return None if works(narrow) else next(wider, None)


def _compute_in(
    wide: ir.DataType, node: ir.Node, data: list[ir.Value], narrow: ir.DataType
) -> None:
    b = Builder(node)
    inputs = [
        # A Where's condition may be one of its values too.
        b.cast(x, wide) if x in data and (index or node.op_type != "Where") else x
        for index, x in enumerate(node.inputs)
    ]
    attributes: dict[str, Any] = dict(node.attributes)
    new = b.node(node.op_type, *inputs, outputs=len(node.outputs), **attributes)
    pairs = zip(node.outputs, new.outputs, strict=True)
    for old, value in [(old, b.cast(x, narrow) if old in data else x) for old, x in pairs]:
        if old.uses() or old.is_graph_output():
            replace(old, value)
