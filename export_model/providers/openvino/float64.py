"""Finding float64 arithmetic, which OpenVINO would compute in fp32.

A few samples cannot show that this is harmless: `floor(size * 0.7)` is one too small only at some
sizes. So it passes only where fp32 is known to give the same result.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q

_DOUBLE = ir.DataType.DOUBLE
_TO_WHOLE = ops.names("Ceil Floor Round")
_NEVER_ROUNDS = ops.MOVEMENT | _TO_WHOLE | ops.names("Abs Cast Max Min Neg Where")
_CORRECTLY_ROUNDED = ops.names("Add Div Mul Sqrt Sub")
"""Rounding the result of one of these to float64 and then to fp32 is the same as rounding once."""
_FRACTION = 16
"""Sizes may be scaled by multiples of 1/16, such as 1.5. Their results stay far below 2**24."""


def inexact_node(model: ir.Model) -> ir.Node | None:
    """Return the first float64 node whose result fp32 may change. Assertions are not run."""
    nodes = [node for node in q.all_nodes(model.graph) if _uses_float64(node)]
    needed = set(q.reachable(model.graph.outputs, _sources)) if nodes else set()
    inexact = (x for x in nodes if not needed.isdisjoint(x.outputs) and not _is_exact(x))
    return next(inexact, None)


def _uses_float64(node: ir.Node) -> bool:
    return any(value.dtype == _DOUBLE for value in node.outputs) or any(
        value.dtype == _DOUBLE and q.stored(value) is not None for value in q.operands(node)
    )


def _sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None:
        return []
    return [*q.operands(node), *(x for body in q.subgraphs(node) for x in body.outputs)]


def _is_exact(node: ir.Node) -> bool:
    """Tell whether fp32 gives the node's readers the same, if its computed inputs are the same."""
    constants = (q.stored(value) for value in q.operands(node) if value.dtype == _DOUBLE)
    if not all(_fits_fp32(q.read(tensor)) for tensor in constants if tensor is not None):
        return False
    if q.kind(node) in _NEVER_ROUNDS | ops.COMPARISONS:
        return True
    if q.kind(node) not in _CORRECTLY_ROUNDED or node.outputs[0].is_graph_output():
        return False
    readers = q.readers(node.outputs[0])
    if all(q.kind(x) == "Cast" and q.attr(x, "to") == q.FLOAT for x in readers):
        return True
    if not all(map(_is_from_sizes, q.operands(node))):
        return False
    # An inexact quotient or root of small numbers is still on the same side of each whole number.
    return _keeps_digits(node) or all(map(_makes_whole, readers))


def _fits_fp32(data: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(data.astype(np.float32), data, equal_nan=True)


def _keeps_digits(node: ir.Node) -> bool:
    """Tell whether a node gives an exact result for sizes."""
    if q.kind(node) == "Div":
        return q.scalar(node.inputs[1]) in (1, 2, 4, 8, _FRACTION)
    return q.kind(node) != "Sqrt"


def _makes_whole(node: ir.Node) -> bool:
    is_truncation = q.kind(node) == "Cast" and ir.DataType(q.attr(node, "to")).is_integer()
    return is_truncation or q.kind(node) in _TO_WHOLE


def _is_from_sizes(value: ir.Value) -> bool:
    """Tell whether it is computed from shapes, and from constants that have few digits."""
    for source in q.reachable([value], q.data_sources):
        data = q.constant(source, q.SMALL_CONSTANT)
        if data is not None:
            is_plain = data.dtype.kind != "f" or not (data * _FRACTION % 1).any()
        else:
            is_computed = bool(q.data_sources(source)) and source.dtype != q.FLOAT
            is_plain = is_computed or q.made_by(source, "Shape", "Size") is not None
        if not is_plain:
            return False
    return True
