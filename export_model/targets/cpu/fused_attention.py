"""Lower attention to onnxruntime's MultiHeadAttention, where its flash kernel is the faster form.

That kernel never builds the score matrix. It takes no mask, and it loses to plain MatMuls once the
heads are wide, so it does not fire there.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.whole_ops import ATTENTION
from export_model.passes.base import NodePass
from export_model.passes.lowering import multi_head

WIDEST_HEAD = 128


class FuseCpuAttention(NodePass):
    name = "fuse-attention"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != ATTENTION:
            return False
        heads = multi_head.heads_of(node)
        if heads is None:
            return self.declined(multi_head.SUBJECT, node, multi_head.DYNAMIC_HEADS)
        if (
            q.optional(node, 3) is not None
            or q.attr(node, "causal")
            or node.outputs[0].dtype != q.FLOAT
        ):
            return self.declined(
                multi_head.SUBJECT, node, "the CPU flash kernel takes only unmasked fp32"
            )
        if heads.size > WIDEST_HEAD:
            return self.declined(
                multi_head.SUBJECT, node, f"MatMul is faster at head size {heads.size}"
            )
        b = Builder(node)
        self.chose(multi_head.SUBJECT, node, "MultiHeadAttention")
        scale = q.attr(node, "scale") if q.attr(node, "scale") > 0 else 1.0
        inputs = multi_head.separate(b, node, heads, scale)
        replace(node.outputs[0], multi_head.emit(b, node, heads, inputs, scale))
        return True
