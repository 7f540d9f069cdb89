"""Keep onnxruntime's optimizer from two fusions that are slower on the CPU than their parts.

    LayerNormalization(a + b)  ->  Squeeze(LayerNormalization(Unsqueeze(a + b)))
    x @ W + bias               ->  x @ W + Unsqueeze(bias)

SkipLayerNormalization takes several times as long as the sum and the norm. Gemm copies its bias
into every row first, and then reads them all back. Neither fusion matches the rewritten graph,
whose added ops move no data.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass


class AvoidSlowFusions(NodePass):
    name = "avoid-slow-fusions"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) == "LayerNormalization":
            return _separate_from_add(node)
        return q.kind(node) == "MatMul" and _separate_from_bias(node)


def _separate_from_add(norm: ir.Node) -> bool:
    x, *affine = q.operands(norm)
    on_last = q.attr(norm, "axis", -1) in (-1, 2)
    if q.made_by(x, "Add") is None or q.rank(x) != 3 or not on_last or len(norm.outputs) > 1:
        return False
    b = Builder(norm)
    wide = b.LayerNormalization(b.Unsqueeze(x, [0]), *affine, **q.attrs(norm) | {"axis": -1})
    replace(norm.outputs[0], b.Squeeze(wide, [0]))
    return True


def _separate_from_bias(matmul: ir.Node) -> bool:
    result, rank = matmul.outputs[0], q.rank(matmul.outputs[0]) or 0
    add = q.only_reader(result, "Add")
    if add is None or rank < 3:
        return False
    bias = q.other_operand(add, result)
    if q.rank(bias) != 1:
        return False
    wide = Builder(add).Unsqueeze(bias, list(range(rank - 1)))
    add.replace_input_with(add.inputs.index(bias), wide)
    return True
