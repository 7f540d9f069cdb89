"""Marking the integers that OpenVINO would get wrong.

It stores them in 32 bits, and many of its kernels compute on them in fp32. A wrong result can be
small, since a product wraps around and a sum cancels. So each is estimated from the op's inputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from export_model.graph import query as q
from export_model.providers.openvino.package import NodeFactory, op, openvino

EXACT_LIMIT = 1 << 24
"""Below this, fp32 holds every integer."""
FAULT = f"an integer overflows its type or reaches {EXACT_LIMIT:,}, so it is not exact"

_Node = Any
_Output = Any
_WRAP_LIMIT = 1 << 31
_ELEMENTWISE = ("Abs", "Add", "Multiply", "Negative", "Subtract")
_ACCUMULATING = {
    **dict.fromkeys(("CumSum", "ReduceProd", "ReduceSum"), slice(1)),
    **dict.fromkeys(("Einsum", "MatMul", "Power"), slice(None)),
    **dict.fromkeys(("ScatterElementsUpdate", "ScatterNDUpdate"), slice(0, 3, 2)),
}
"""For each op, the inputs whose values it accumulates."""
_ONLY_FIRST_IS_DATA = (
    *("Broadcast", "Interpolate", "Pad", "Reshape", "Slice", "Split", "Squeeze", "StridedSlice"),
    *("Tile", "Transpose", "Unsqueeze", "VariadicSplit"),
)
"""Their other inputs are shapes, bounds and axes."""


def marks(model: Any, nodes: Collection[_Node]) -> list[_Node]:
    """Emit tensors that are true wherever the integer result of one of `nodes` may be wrong.

    Sizes have no limit where they only become shapes, and may be rounded where they become floats.
    """
    as_data = set(q.reachable(model.get_results(), _data_sources))
    as_integers = set(q.reachable(model.get_results(), _sources_unless_made_float))
    variable, from_values = set(model.get_parameters()), set(model.get_parameters())
    found, to_check = [], set(nodes)
    for node in model.get_ordered_ops():
        if variable.isdisjoint(_sources(node)):
            continue
        variable.add(node)
        if node.get_type_name() != "ShapeOf" and not from_values.isdisjoint(_sources(node)):
            from_values.add(node)
        if node not in to_check or node.get_output_size() != 1 or not _is_integer(node.output(0)):
            continue
        if node in from_values or node in as_data:
            limit = EXACT_LIMIT if node in from_values or node in as_integers else _WRAP_LIMIT
            found += [_is_outside(x, node, limit) for x in _estimates(node, node in as_data)]
    return found


def _sources(node: _Node) -> list[_Node]:
    return [value.get_node() for value in node.input_values()]


def _data_sources(node: _Node) -> list[_Node]:
    kind = node.get_type_name()
    return [] if kind == "ShapeOf" else _sources(node)[: 1 if kind in _ONLY_FIRST_IS_DATA else None]


def _sources_unless_made_float(node: _Node) -> list[_Node]:
    is_cast = node.get_type_name() == "Convert" and _is_integer(node.input_value(0))
    return [] if is_cast and node.get_element_type() == openvino.Type.f32 else _data_sources(node)


def _is_integer(value: _Output) -> bool:
    return bool(value.get_element_type().is_integral_number())


def _is_outside(estimate: _Node, node: _Node, limit: int) -> _Node:
    bounds = np.iinfo(node.get_element_type().to_dtype())
    is_above = op.greater(estimate, np.float32(max(bounds.min - 1, -limit)))
    is_below = op.less(estimate, np.float32(min(bounds.max + 1, limit)))
    return op.logical_not(op.logical_and(is_above, is_below))  # so that NaN is outside


def _estimates(node: _Node, is_data: bool) -> Iterator[_Node]:
    """Emit, in fp32, values that are in range only if the node's result is exact."""
    kind, inputs = node.get_type_name(), node.input_values()
    if kind in _ELEMENTWISE:
        yield _with_inputs(node, [_as_float(value).output(0) for value in inputs])
    elif kind == "Convert":
        if _may_not_fit(node):  # a float is truncated first
            real = _as_float(inputs[0])
            yield op.multiply(op.sign(real), op.floor(op.absolute(real)))
    elif (bound := _largest_partial_result(node)) is not None:
        yield bound
    elif is_data and any(map(_is_large_constant, _data_sources(node))):
        yield _as_float(node)
    # A large operand is rounded or saturated, though the result may be small.
    operands = {"Add": 2, "Subtract": 2, "Divide": 1, "FloorMod": 1, "Mod": 1}.get(kind, 0)
    yield from map(_as_float, filter(_is_large_constant, _sources(node)[:operands]))


def _largest_partial_result(node: _Node) -> _Node | None:
    """Emit a bound on every step of a sum or product: the same op on the inputs' magnitudes."""
    kind, inputs = node.get_type_name(), node.input_values()
    if kind in ("ReduceL1", "ReduceL2", "ReduceMean"):
        terms = op.absolute(_as_float(inputs[0]))
        return op.reduce_sum(op.multiply(terms, terms) if kind == "ReduceL2" else terms, inputs[1])
    if kind not in _ACCUMULATING:
        return None
    if kind.startswith("Scatter") and node.get_attributes().get("reduction", "none") == "none":
        return None
    data = _ACCUMULATING[kind]
    inputs[data] = [op.absolute(_as_float(value)).output(0) for value in inputs[data]]
    return _with_inputs(node, inputs)


def _may_not_fit(convert: _Node) -> bool:
    source, result = convert.input_value(0), convert.get_element_type()
    if source.get_node().get_type_name() == "FakeQuantize":  # QuantizeLinear, which saturates
        return False
    return bool(
        source.get_element_type().is_real() or result not in (openvino.Type.i32, openvino.Type.i64)
    )


def _is_large_constant(node: _Node) -> bool:
    if node.get_type_name() != "Constant" or not _is_integer(node.output(0)):
        return False
    return bool(node.get_element_type().bitwidth >= 32 and is_too_large(node.data))


def is_too_large(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iu":
        return False
    return max(int(array.max(initial=0)), -int(array.min(initial=0))) >= EXACT_LIMIT


def _as_float(value: _Output) -> _Node:
    return op.convert(value, "f32")


def _with_inputs(node: _Node, inputs: list[_Output]) -> _Node:
    factory = NodeFactory(node.get_type_info().version_id)
    return factory.create(node.get_type_name(), inputs, node.get_attributes())
