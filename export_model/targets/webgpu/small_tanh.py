"""Keep the digits of a Tanh whose inputs are all small.

    Tanh(x)  ->  Where(|x| < 1/32, x - x^3 / 3, Tanh(x))

The kernel takes (1 - e) / (1 + e) for e = exp(-2|x|), which cancels near 0, in fp32 too.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import AlgorithmPass
from export_model.targets.target import Algorithms, Measure

_SMALL = 1 / 32
"""Up to here, the series is right to fp32's last digits."""


def small_tanhs(model: ir.Model, measure: Measure) -> Algorithms:
    def size(b: Builder, node: ir.Node) -> ir.Value | None:
        return b.Cast(node.inputs[0], to=int(q.FLOAT)) if q.kind(node) == "Tanh" else None

    if not any(q.kind(node) == "Tanh" for node in model.graph.all_nodes()):
        return {}
    return {name: True for name, largest in measure(size).items() if 0 < largest < _SMALL}


class SeriesNearZero(AlgorithmPass):
    name = "series-near-zero"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Tanh" or node.name not in self._algorithms:
            return False
        b, x = Builder(node), q.operand(node, 0)
        series = b.Mul(x, b.Sub(1.0, b.Div(b.Mul(x, x), 3.0)))
        replace(node.outputs[0], b.Where(b.Less(b.Abs(x), _SMALL), series, b.Tanh(x)))
        return True
