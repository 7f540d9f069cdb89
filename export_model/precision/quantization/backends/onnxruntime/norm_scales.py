"""Fold the scales that balance a layer's input into the layer norm that makes it.

    LayerNormalization(x, gamma, beta) * s  ->  LayerNormalization(x, gamma * s, beta * s)

It does not fire where something else reads the norm's result.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace


def fold_scales(norm: ir.Node) -> None:
    product = q.only_reader(norm.outputs[0], "Mul")
    if q.kind(norm) != "LayerNormalization" or product is None or len(norm.outputs) > 1:
        return
    scales = q.per_channel(q.other_operand(product, norm.outputs[0]))
    affine = [q.per_channel(q.behind(each, "Cast")) for each in q.operands(norm)[1:]]
    if scales is None or any(each is None or each.shape != scales.shape for each in affine):
        return
    folded = (each * scales for each in affine)
    b = Builder(norm)
    replace(product.outputs[0], b.LayerNormalization(norm.inputs[0], *folded, **q.attrs(norm)))
