"""Choosing the bf16 nodes, and rounding around them.

    Gelu(MatMul(x, W))   =>   round(Gelu(round(MatMul(round(x), round(W)))))

Each rounding is a Cast to bf16 and one back, so any runtime can emulate bf16, rounding to nearest.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.bf16 import AFTER_LAYERS, BFLOAT16, LAYERS, has_bf16_kernel
from export_model.graph.builder import Builder, begin_edit, redirect, typed_like
from export_model.passes.base import Pass
from export_model.precision.mixed.conversion import swap_output
from export_model.precision.plan import PrecisionPlan

_FEWEST_WEIGHTS = 256


def layer_weights(node: ir.Node) -> ir.TensorProtocol | None:
    """Return the weights of a convolution or MatMul, if it has enough to gain from bf16."""
    if q.kind(node) not in LAYERS:
        return None
    operands = (q.stored(q.behind(x, "Cast", "Transpose")) for x in q.operands(node)[:2])
    weights = [tensor for tensor in operands if tensor is not None]
    return weights[0] if len(weights) == 1 and weights[0].size >= _FEWEST_WEIGHTS else None


def bf16_nodes(model: ir.Model, plan: PrecisionPlan) -> list[ir.Node]:
    """Return the layers that the plan does not keep, and the cheap nodes that read only them.

    So a transformer's norms, attention and residual stream stay in fp32.
    """
    chosen: dict[ir.Node, None] = {}
    for node in model.graph:
        is_fp32 = all(q.is_tensor(x, q.FLOAT) for x in (*q.operands(node), *node.outputs))
        if node.name in plan.fp32_nodes or not is_fp32 or not has_bf16_kernel(node):
            continue
        if layer_weights(node) is not None or _follows(node, chosen):
            chosen[node] = None
    return list(chosen)


def _follows(node: ir.Node, chosen: Collection[ir.Node | None]) -> bool:
    if q.kind(node) not in AFTER_LAYERS:
        return False
    computed = [value for value in q.operands(node) if q.stored(value) is None]
    if q.kind(node) == "Mul" and len(computed) < 2:  # a rounded factor would bias every element
        return False
    if q.kind(node) == "Sigmoid" and q.only_reader(node.outputs[0], "Mul") is None:
        return False  # a probability near 1 would lose most
    return bool(computed) and all(value.producer() in chosen for value in computed)


def rounded(b: Builder, value: ir.Value) -> ir.Value:
    return typed_like(b.cast(b.cast(value, BFLOAT16), q.FLOAT), value)


class RoundToBf16(Pass):
    """Round each bf16 node's inputs and result. `FoldWeights` then stores the weights in bf16."""

    name = "round-to-bf16"
    required = True

    def __init__(self, plan: PrecisionPlan, first: Pass | None = None) -> None:
        """`first` is the conversion of a scheme that this one follows."""
        super().__init__()
        self._plan, self._first = plan, first

    def run(self, model: ir.Model) -> bool:
        names = {node.name for node in bf16_nodes(model, self._plan)}
        changed = self._first is not None and self._first(model).modified
        begin_edit(model)
        made: dict[ir.Value, ir.Value] = {}
        for node in [node for node in model.graph if node.name in names]:
            for index, value in enumerate(node.inputs):
                if value is not None:
                    if value not in made:
                        made[value] = rounded(Builder(node), value)
                    node.replace_input_with(index, made[value])
            result = _round_output(node)
            made[result] = result
        return changed or bool(made)


def _round_output(node: ir.Node) -> ir.Value:
    exact, b = node.outputs[0], Builder(node, after=True)
    uses, result = list(exact.uses()), rounded(b, exact)
    redirect(exact, result, uses)
    swap_output(exact, result)
    exact.name, result.name = b.name(), exact.name
    return result
