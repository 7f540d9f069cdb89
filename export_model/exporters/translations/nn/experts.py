"""The product of rows with their experts' weights, as one `ExpertMatMul` node."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch import Tensor

from export_model.exporters.translations.deferred import lowers
from export_model.exporters.translations.tables import composite, define_op, translates
from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.composite_ops import DOMAIN, define


def _eager(rows: Tensor, experts: Tensor, weights: Tensor, outputs_last: bool, k: int) -> Tensor:
    parts = rows.split(experts.bincount(minlength=len(weights)).tolist())
    return torch.cat(
        [x @ (w if outputs_last else w.T) for x, w in zip(parts, weights, strict=True)]
    )


def _fake(rows: Tensor, experts: Tensor, weights: Tensor, outputs_last: bool, k: int) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2 if outputs_last else 1])


expert_matmul = define_op(
    "expert_matmul(Tensor rows, Tensor experts, Tensor weights, bool outputs_last, int k)"
    " -> Tensor",
    _eager,
    _fake,
)
"""The rows are sorted by expert. The weights are stacked, and each token chose `k` of them."""


@translates(expert_matmul)
def _translate(
    rows: ir.Value, experts: ir.Value, weights: ir.Value, outputs_last: bool, k: int
) -> ir.Value:
    return composite.ExpertCall(rows, experts, weights, outputs_last=int(outputs_last), k=k)


@lowers(define("ExpertCall", "rows experts# weights", ints="outputs_last k"))
def _lower(b: Builder, node: ir.Node) -> ir.Value:
    rows, experts, stacked = q.operands(node)
    weights = [b.Gather(stacked, b.const(i)) for i in range((q.static_shape(stacked) or ())[0])]
    if not q.attr(node, "outputs_last"):
        weights = [b.Transpose(weight, perm=(1, 0)) for weight in weights]
    result = b.ExpertMatMul(rows, experts, *weights, domain=DOMAIN, k=q.attr(node, "k"))
    return typed_like(result, node.outputs[0])
