"""Lower attention to onnxruntime's MultiHeadAttention, where that is faster.

Without a mask it runs a flash kernel, which never builds the score matrix. A mask becomes its
attention bias, which still saves the copies that reorder the heads. It loses to plain MatMuls once
the heads are wide, so it does not fire there, unless it was timed and won.
"""

from __future__ import annotations

from typing import TypedDict

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.composite_ops import ATTENTION
from export_model.passes.base import AlgorithmPass
from export_model.passes.lowering import multi_head
from export_model.passes.lowering.attention import additive, mask_of, zero_masked_rows

WIDEST_HEAD = 128


class AttentionChoice(TypedDict):
    fused: bool
    reason: str


class FuseCpuAttention(AlgorithmPass):
    name = "fuse-attention"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != ATTENTION:
            return False
        heads = multi_head.heads_of(node)
        if heads is None:
            return self.declined(multi_head.SUBJECT, node, multi_head.DYNAMIC_HEADS)
        if node.outputs[0].dtype != q.FLOAT:
            return self.declined(multi_head.SUBJECT, node, "the CPU kernel takes only fp32")
        choice = self._algorithms.get(q.name_of(node)) or _by_size(heads.size)
        if not choice["fused"]:
            return self.declined(multi_head.SUBJECT, node, choice["reason"])
        b = Builder(node)
        scale = q.attr(node, "scale") if q.attr(node, "scale") > 0 else 1.0
        inputs: list[ir.Value | None] = [*multi_head.separate(b, node, heads, scale)]
        has_key = None
        if (mask := mask_of(b, node)) is not None:
            bias, has_key = additive(b, mask, q.FLOAT)
            inputs += multi_head.bias_inputs(b, node, bias)
        result = multi_head.emit(b, node, heads, inputs, scale)
        self.chose(multi_head.SUBJECT, node, "MultiHeadAttention", choice["reason"])
        replace(node.outputs[0], zero_masked_rows(b, node, result, has_key))
        return True


def _by_size(head: int) -> AttentionChoice:
    if head > WIDEST_HEAD:
        return AttentionChoice(fused=False, reason=f"MatMul is faster at head size {head}")
    return AttentionChoice(fused=True, reason="")
