"""Use the Attention, RMSNormalization and RotaryEmbedding ops of opset 23.

None fires at an earlier opset. Runtimes differ on a row that allows no key, and on where a causal
triangle starts when the lengths differ, so Attention is never asked about either.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.composite_ops import ATTENTION
from export_model.passes.base import NodePass
from export_model.passes.lowering import multi_head
from export_model.passes.lowering.attention import additive, mask_of, zero_masked_rows
from export_model.passes.lowering.rms_norm import FuseRmsNorm, RmsNorm
from export_model.passes.lowering.rotary import FuseRotary

FIRST_OPSET = 23


class _FromOpset23(NodePass):
    def run(self, model: ir.Model) -> bool:
        return model.opset_imports.get("", 0) >= FIRST_OPSET and super().run(model)


class StandardAttention(_FromOpset23):
    name = "standard-attention"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != ATTENTION:
            return False
        heads, dtype = multi_head.heads_of(node), node.outputs[0].dtype
        if heads is None:
            return self.declined(multi_head.SUBJECT, node, multi_head.DYNAMIC_HEADS)
        if dtype not in ops.KERNEL_TYPES:
            return self.declined(multi_head.SUBJECT, node, "its kernels take only fp32 and fp16")
        b, own_scale = Builder(node), q.attr(node, "scale")
        scale = own_scale if own_scale > 0 else 1.0
        inputs: list[ir.Value | None] = [*multi_head.separate(b, node, heads, scale)]
        queries, keys = ((q.dims(x) or [])[1:2] for x in q.operands(node)[:2])
        is_square = q.optional(node, 3) is None and q.same_dims(queries, keys)
        has_key = None
        if not is_square and (mask := mask_of(b, node)) is not None:
            bias, has_key = additive(b, mask, dtype)
            inputs.append(multi_head.bias_inputs(b, node, bias)[-1])
        result = b.Attention(
            *inputs,
            q_num_heads=heads.number,
            kv_num_heads=heads.number,
            scale=scale,
            is_causal=int(is_square and q.attr(node, "causal", 0)),
        )
        result = b.Reshape(result, [0, 0, heads.number, heads.value_size])
        self.chose(multi_head.SUBJECT, node, "Attention")
        replace(node.outputs[0], zero_masked_rows(b, node, result, has_key))
        return True


class StandardRmsNorm(_FromOpset23, FuseRmsNorm):
    name = "standard-rms-norm"

    def emit(self, node: ir.Node, norm: RmsNorm) -> bool:
        b = Builder(norm.result.producer() or node)
        replace(norm.result, b.RMSNormalization(norm.x, norm.gamma, axis=-1, epsilon=norm.epsilon))
        return self.chose("RMS norms", node, "RMSNormalization")


class StandardRotary(_FromOpset23, FuseRotary):
    name = "standard-rotary"

    def rotate(
        self, b: Builder, x: ir.Value, rows: ir.Value, tables: list[ir.Value], heads: int
    ) -> ir.Value:
        return b.RotaryEmbedding(x, *tables, rows, num_heads=heads)
