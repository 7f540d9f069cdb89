"""Deciding what becomes of float64 arithmetic, which OpenVINO would compute in fp32.

A few samples cannot show that this is harmless: `floor(size * 0.7)` is one too small only at some
sizes. So OpenVINO gets it only where fp32 is known to give the same result. What comes before any
layer, such as rotary angles, can run in onnxruntime instead. Anything else is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q

_DOUBLE = ir.DataType.DOUBLE
_TO_WHOLE = ops.names("Ceil Floor Round")
_KEEPS_VALUES = ops.MOVEMENT | ops.names("Abs Cast Max Min Neg Where")
_CORRECTLY_ROUNDED = ops.names("Add Div Mul Sqrt Sub")
"""Rounding the result of one of these to float64 and then to fp32 is the same as rounding once."""
_MOST_FRACTION_BITS = 4
"""Sizes may be scaled by multiples of 1/16, such as 1.5."""
_BITS, _BITS_UNDER_A_ROOT = 23, 21
"""How many bits an operand may have, for fp32 to round a result to the same whole number."""


@dataclass
class Float64Plan:
    precomputed: list[ir.Value] = field(default_factory=list)
    """The results of float64 arithmetic that onnxruntime computes, and OpenVINO gets as inputs."""
    limits: dict[str, float] = field(default_factory=dict)
    """By a node's result, the magnitude that it and its operands must stay below to be exact."""
    inexact: ir.Node | None = None
    """The first of the other nodes whose result fp32 may change."""


def plan(model: ir.Model) -> Float64Plan:
    """Sort the float64 nodes that the outputs need. Assertions are not run."""
    nodes = [node for node in q.all_nodes(model.graph) if _uses_float64(node)]
    if not nodes:
        return Float64Plan()
    bits: dict[ir.Value, int | None] = {}
    for node in nodes:
        bits |= dict.fromkeys(node.outputs, _result_fraction_bits(node, bits))
    limits = {node: _exact_below(node, bits) for node in nodes}
    exits = _exits_before_layers(model.graph, {x for x in nodes if not limits[x]})
    needed = set(q.reachable(model.graph.outputs, lambda x: [] if x in exits else _sources(x)))
    result = Float64Plan([value for value in exits if value in needed])
    needed -= set(exits)
    for node in (node for node in nodes if not needed.isdisjoint(node.outputs)):
        if not limits[node]:
            result.inexact = result.inexact or node
        elif limits[node] < np.inf:
            result.limits[q.name_of(node.outputs[0])] = limits[node]
    return result


def _uses_float64(node: ir.Node) -> bool:
    return any(value.dtype == _DOUBLE for value in node.outputs) or any(
        value.dtype == _DOUBLE and q.stored(value) is not None for value in q.operands(node)
    )


def _sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None:
        return []
    return [*q.operands(node), *(x for body in q.subgraphs(node) for x in body.outputs)]


def _exits_before_layers(graph: ir.Graph, inexact: set[ir.Node]) -> dict[ir.Value, None]:
    """Return the tensors in which inexact results leave float64, if no layer comes before them."""
    late: set[ir.Value] = set()
    affected: set[ir.Value] = set()
    exits: dict[ir.Value, None] = {}
    for node in graph:
        is_plain = not node.domain and not any(True for _ in q.subgraphs(node))
        is_outer_product = q.kind(node) == "Einsum" and _uses_float64(node)
        is_layer = q.kind(node) in ops.HEAVY and not is_outer_product
        if is_layer or not is_plain or q.kind(node) in ops.RANDOM or late & {*node.inputs}:
            late.update(node.outputs)
        elif node in inexact or affected & {*node.inputs}:
            affected.update(x for x in node.outputs if x.dtype == _DOUBLE)
            exits |= dict.fromkeys(x for x in node.outputs if x.dtype != _DOUBLE)
    return exits


def _exact_below(node: ir.Node, bits: Mapping[ir.Value, int | None]) -> float:
    """Return up to which magnitude fp32 gives the node's readers the same, for the same inputs.

    That is infinite if it always does, and 0 if it may never.
    """
    kind, result = q.kind(node), node.outputs[0]
    constants = (q.stored(value) for value in q.operands(node) if value.dtype == _DOUBLE)
    if not all(_fits_fp32(q.read(tensor)) for tensor in constants if tensor is not None):
        return 0
    if kind == "Cast" and _is_integer(q.operand(node, 0).dtype):
        return 2.0**24
    if kind in _KEEPS_VALUES | _TO_WHOLE | ops.COMPARISONS:
        return np.inf
    if kind not in _CORRECTLY_ROUNDED or result.is_graph_output():
        return 0
    readers = q.readers(result)
    if all(q.kind(x) == "Cast" and q.attr(x, "to") == q.FLOAT for x in readers):
        return np.inf
    used = bits[result]
    # An inexact quotient or root of small numbers is still on the same side of each whole number.
    if used is None and kind in ("Div", "Sqrt") and all(map(_makes_whole, readers)):
        operands = _operand_fraction_bits(node, bits)
        used = max(operands) if operands else None
    return 0 if used is None else 2.0 ** ((_BITS_UNDER_A_ROOT if kind == "Sqrt" else _BITS) - used)


def _fits_fp32(data: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(data.astype(np.float32), data, equal_nan=True)


def _is_integer(dtype: ir.DataType | None) -> bool:
    return dtype is not None and dtype.is_integer()


def _makes_whole(node: ir.Node) -> bool:
    is_truncation = q.kind(node) == "Cast" and _is_integer(ir.DataType(q.attr(node, "to")))
    return is_truncation or q.kind(node) in _TO_WHOLE


def _result_fraction_bits(node: ir.Node, bits: Mapping[ir.Value, int | None]) -> int | None:
    """Return how many bits a result has after the point, or None unless they are few."""
    kind, operands = q.kind(node), _operand_fraction_bits(node, bits)
    if kind in _TO_WHOLE:
        return 0
    if not operands:
        return None
    if kind == "Mul":
        count = sum(operands)
    elif kind == "Div" and (divisor := q.scalar(node.inputs[1])) in (1, 2, 4, 8, 16):
        count = operands[0] + int(np.log2(divisor))
    elif kind in _KEEPS_VALUES or kind in ("Add", "Sub"):
        count = max(operands)
    else:
        return None
    return count if count <= _MOST_FRACTION_BITS else None


def _operand_fraction_bits(node: ir.Node, bits: Mapping[ir.Value, int | None]) -> list[int]:
    """Return them for each operand, or nothing if any has too many."""
    counts = []
    for value in q.operands(node):
        count = 0 if _is_integer(value.dtype) or value.dtype == q.BOOL else bits.get(value)
        data = q.constant(value, q.SMALL_CONSTANT) if value.dtype == _DOUBLE else None
        if data is not None and np.isfinite(data).all():
            fitting = (n for n in range(_MOST_FRACTION_BITS + 1) if not (data * 2**n % 1).any())
            count = next(fitting, None)
        if count is None:
            return []
        counts.append(count)
    return counts
