"""Fuse a residual Add into the layer norm after it.

    LayerNormalization(x + bias + skip)  ->  SkipLayerNormalization(x, skip, gamma, beta, bias)

The op also gives the sum, for the next residual. The report omits a norm that follows no Add.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.ops import KERNEL_TYPES, MICROSOFT
from export_model.passes.base import NodePass

_SUBJECT = "residual layer norms"


class FuseSkipLayerNorm(NodePass):
    name = "fuse-skip-layer-norm"

    def rewrite(self, node: ir.Node) -> bool:
        add = q.made_by(node.inputs[0], "Add") if q.kind(node) == "LayerNormalization" else None
        if add is None or add.graph is not node.graph or any(map(q.is_weight, add.inputs)):
            return False
        total, (x, skip) = add.outputs[0], q.operands(add)
        shape = q.dims(total) or []
        if len(shape) != 3 or not all(q.same_dims(q.dims(term), shape) for term in (x, skip)):
            return self.declined(_SUBJECT, node, "the kernel needs two rank-3 terms of one shape")
        plain = all(q.is_weight(w) and q.dims(w) == shape[2:] for w in q.operands(node)[1:])
        if not plain or q.attr(node, "axis", -1) not in (-1, 2) or total.dtype not in KERNEL_TYPES:
            reason = "the kernel needs constant fp32 or fp16 parameters over the last axis"
            return self.declined(_SUBJECT, node, reason)
        if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            return self.declined(_SUBJECT, node, "its statistics are used")
        if q.without_bias(x)[1] is None:
            x, skip = skip, x
        x, bias = q.without_bias(x)
        b, gives_sum = Builder(add), len(total.uses()) > 1 or total.is_graph_output()
        b.metadata = dict(node.metadata_props)
        # A stored weight is widened next to its reader, which may come after the Add.
        gamma, beta = (
            w and b.cast(q.behind(w, "Cast"), total.dtype)
            for w in (node.inputs[1], q.optional(node, 2))
        )
        inputs = (x, skip, gamma, beta, bias)
        epsilon = q.attr(node, "epsilon", 1e-5)
        op, outputs = "SkipLayerNormalization", 4 if gives_sum else 1
        fused = b.node(op, *inputs, domain=MICROSOFT, outputs=outputs, epsilon=epsilon)
        self.chose(_SUBJECT, node, fused.op_type)
        replace(node.outputs[0], typed_like(fused.outputs[0], total))
        if gives_sum:
            fused.outputs[1].name = fused.outputs[2].name = ""
            replace(total, typed_like(fused.outputs[3], total))
        return True
