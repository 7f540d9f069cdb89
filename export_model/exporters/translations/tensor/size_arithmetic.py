"""Arithmetic on sizes, such as `floor(height * 0.7)`.

Python does it in float64, and torch's translations in float32, which makes some sizes one too
small. So the whole expression that is rounded becomes one node, and is translated in float64.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op

from export_model.exporters.translations.shapes import is_symbolic, known
from export_model.exporters.translations.tables import aten, decomposes, replaces, translates
from export_model.shapes.expressions import try_parse

_OPERATIONS: dict[str, tuple[Any, Any]] = {
    "add": (operator.add, op.Add),
    "sub": (operator.sub, op.Sub),
    "mul": (operator.mul, op.Mul),
    "truediv": (operator.truediv, op.Div),
    "pow": (operator.pow, op.Pow),
    "neg": (operator.neg, op.Neg),
    "sym_float": (torch.sym_float, lambda x: x),
    "sym_sqrt": (torch.sym_sqrt, op.Sqrt),
    "sqrt": (torch.sym_sqrt, op.Sqrt),
    "floor": (math.floor, op.Floor),
    "ceil": (math.ceil, op.Ceil),
    "round": (round, op.Round),
    "trunc": (math.trunc, lambda x: x),  # the cast at the end does that
    "sym_int": (torch.sym_int, lambda x: x),
}
"""For each traced function, by name: the same operation in Python, and in ONNX."""
_PROBE_SIZES = (*range(1, 130), 1000, 1001, 4099, 16383, 16384)


def rounded_size(tree: Any) -> Any:
    """Evaluate an expression tree: a number, or a list of an operation's name and operands."""
    if not isinstance(tree, list | tuple):
        return tree
    return _OPERATIONS[tree[0]][0](*map(rounded_size, tree[1:]))


@translates(rounded_size)
def _translate(tree: Any) -> ir.Value:
    def value(tree: Any) -> Any:
        if isinstance(tree, list | tuple):
            return _OPERATIONS[tree[0]][1](*map(value, tree[1:]))
        if isinstance(tree, ir.Value):
            return op.Cast(tree, to=ir.DataType.DOUBLE)
        return op.Constant(value=ir.tensor(np.asarray(tree, np.float64)))

    return op.Cast(value(tree), to=ir.DataType.INT64)


@translates(torch.sym_sqrt)
def _sym_sqrt(size: ir.Value) -> ir.Value:
    return op.Sqrt(op.Cast(size, to=ir.DataType.FLOAT))


@translates(aten.sym_numel.default)
def _sym_numel(x: ir.Value) -> ir.Value:
    return op.Size(x)


def _with_size_as_tensor(function: Any, *operands: Any) -> torch.Tensor:
    """Pass a symbolic number as a tensor, to an op whose translation needs a constant there."""
    sizes = list(filter(is_symbolic, operands))
    if not sizes:
        return NotImplemented
    (x,) = (operand for operand in operands if isinstance(operand, torch.Tensor))
    dtype = torch.result_type(x, 1.0 if isinstance(sizes[0], torch.SymFloat) else 1)
    size = torch.scalar_tensor(sizes[0], dtype=dtype)
    return function(*(x.to(dtype) if operand is x else size for operand in operands))


for _op, _function in {
    aten.remainder.Scalar: torch.remainder,
    aten.floor_divide.default: torch.floor_divide,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.pow.Scalar: torch.pow,
}.items():
    decomposes(_op)(functools.partial(_with_size_as_tensor, _function))


@replaces(torch.as_tensor)
def as_tensor(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Use `torch.tensor` for sizes, as pack_sequence has them. `as_tensor` would fix them."""
    items = data if isinstance(data, list | tuple) else [data]
    if not any(is_symbolic(item) for item in items):
        return NotImplemented
    return torch.tensor(data, **dict(zip(("dtype", "device"), args, strict=False)), **kwargs)


def _op_name(node: Any, result: type) -> str | None:
    name = getattr(getattr(node, "target", None), "__name__", "").lstrip("_")
    return name if name in _OPERATIONS and isinstance(node.meta.get("val"), result) else None


def _is_float_op(node: Any) -> bool:
    return _op_name(node, torch.SymFloat) is not None


def round_in_float64(graph: torch.fx.Graph) -> None:
    """Replace each float expression that is rounded to a size by one `rounded_size` node."""

    def tree(node: Any) -> Any:
        operands = [x for x in node.args if x is not None]  # round() has None for its digits
        return [
            _op_name(node, object),
            *(tree(x) if _is_float_op(x) else x for x in operands),
        ]

    for node in graph.nodes:
        if _op_name(node, torch.SymInt) and any(map(_is_float_op, node.args)):
            node.target, node.args = rounded_size, (tree(node),)
    for node in reversed(graph.nodes):
        if _is_float_op(node) and not node.users:
            graph.erase_node(node)


def rewrite_floor_division(graph: torch.fx.Graph) -> None:
    """Make `//` on sizes round down. ONNX's Div truncates, which is wrong for `-(-n // step)`."""
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        size, step = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in node.args)
        if isinstance(node.meta["val"], torch.SymInt) and not known((size >= 0) & (step >= 0)):
            with graph.inserting_before(node):
                rest = graph.call_function(operator.mod, node.args)
                multiple = graph.call_function(operator.sub, (node.args[0], rest))
            rest.meta = node.meta | {"val": size % step}
            multiple.meta = node.meta | {"val": size - size % step}
            node.update_arg(0, multiple)


def split_by_slicing(graph: torch.fx.Graph) -> None:
    """Rewrite a split by a dynamic size as slices. onnxscript fails on the sequence it makes."""
    for node in graph.find_nodes(op="call_function", target=aten.split.Tensor):
        source, size, *axis = node.args
        if not isinstance(size, torch.fx.Node):
            continue
        with graph.inserting_before(node):
            for part in list(node.users):
                counts = (part.args[1], part.args[1] + 1)
                ends = [graph.call_function(operator.mul, (size, count)) for count in counts]
                for end, count in zip(ends, counts, strict=True):
                    end.meta = node.meta | {"val": size.meta["val"] * count}
                part.target, part.args = aten.slice.Tensor, (source, *(axis or [0]), *ends)
        graph.erase_node(node)


def holds_at_probe_sizes(condition: Any) -> bool:
    """Test a condition on one axis at many sizes, since torch can prove little about division."""
    expression = try_parse(str(condition)) if isinstance(condition, torch.SymBool) else None
    if expression is None or len(expression.axes) != 1:
        return known(condition)
    return all(expression.at(dict.fromkeys(expression.axes, size)) for size in _PROBE_SIZES)
