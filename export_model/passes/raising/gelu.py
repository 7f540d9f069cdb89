"""Recognize a decomposed GELU, as exporters wrote it before opset 20 and as T5 still does.

    0.5 * x * (1 + Erf(x / sqrt(2)))                           ->  Gelu(x)
    0.5 * x * (1 + Tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))  ->  Gelu(x, approximate="tanh")

Its factors come in many orders, so the arithmetic around each Erf or Tanh is evaluated, not
matched. It fires only on fp32, and only if the result is the GELU to fp32's precision.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": np.vectorize(math.erf),
    "Mul": np.multiply,
    "Pow": np.power,
    "Tanh": np.tanh,
}
_MOST_NODES = 12
_X = np.linspace(-9.1, 8.9, 64)
_VARIANTS = {
    "Erf": ("none", _X / 2 * (1 + _FUNCTIONS["Erf"](_X / math.sqrt(2)))),
    "Tanh": ("tanh", _X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)))),
}
_PRECISION = 2.0**-23


class RaiseGelu(NodePass):
    name = "raise-gelu"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in _VARIANTS or node.outputs[0].dtype != q.FLOAT:
            return False
        approximate, gelu = _VARIANTS[node.op_type]
        for x in _upstream(q.operand(node, 0)):
            for value, data in _functions_of(x):
                if (np.abs(data - gelu) <= _PRECISION * np.abs(_X)).all():
                    replace(value, Builder.following(value).Gelu(x, approximate=approximate))
                    return True
        return False


def _upstream(start: ir.Value) -> list[ir.Value]:
    """The tensors from which plain arithmetic leads to `start`, the nearest first."""
    found = [start]
    for value in found:
        node = q.made_by(value, *_FUNCTIONS)
        if node is not None and len(found) < _MOST_NODES:
            found += [x for x in q.operands(node) if q.stored(x) is None and x not in found]
    return found


def _functions_of(x: ir.Value) -> Iterator[tuple[ir.Value, np.ndarray]]:
    """Each nearby tensor that depends on `x` and on scalars alone, with its values at `_X`."""
    known, queue = {x: _X}, [x]

    def data_of(value: ir.Value) -> Any:
        if value in known:
            return known[value]
        return q.scalar(value) if (q.rank(value) or 0) <= (q.rank(x) or 0) else None

    while queue and len(known) <= _MOST_NODES:
        for node in queue.pop(0).consumers():
            if q.kind(node) not in _FUNCTIONS or node.outputs[0] in known:
                continue
            inputs, result = [data_of(value) for value in q.operands(node)], node.outputs[0]
            if all(data is not None for data in inputs):
                with np.errstate(all="ignore"):
                    known[result] = _FUNCTIONS[node.op_type](*inputs)
                queue.append(result)
                yield result, known[result]
