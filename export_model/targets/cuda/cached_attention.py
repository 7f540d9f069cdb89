"""Give a decoder's attention to CUDA's flash kernels, whenever its mask hides only later tokens.

    If(mask == causal triangle)  GroupQueryAttention(query, new, past)
    else                         as `FuseStepAttention` has it

A bias rules those kernels out, and the one that takes it holds all the scores. The mask is compared
at run time, so padding and sliding windows hold.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.passes.lowering.kv_cache import CachedAttention
from export_model.passes.lowering.multi_head import Heads
from export_model.passes.lowering.step_attention import FuseStepAttention


class FuseCudaCache(FuseStepAttention):
    def obstacle(self, node: ir.Node, heads: Heads) -> str | None:
        if node.outputs[0].dtype != q.FLOAT16:
            return "CUDA has the kernel only in fp16"
        return super().obstacle(node, heads)

    def needs_no_bias(self, attention: CachedAttention, mask: ir.Value) -> ir.Value | None:
        if mask.dtype != q.BOOL:
            return None
        b = attention.builder
        positions = b.Unsqueeze(b.Add(b.arange(attention.length), attention.past_length), [1])
        triangle = b.LessOrEqual(b.arange(attention.total_length), positions)
        differs = b.ReduceMax(b.cast(b.Xor(mask, triangle), q.FLOAT16), keepdims=0)
        # The kernel refuses a batch that adds several tokens to a past.
        refused = b.Mul(
            b.Mul(b.Sub(attention.batch, 1), b.Sub(attention.length, 1)), attention.past_length
        )
        return b.And(b.Equal(differs, 0.0), b.Equal(refused, 0))
