"""Use a GPU's GroupQueryAttention for the steps that it computes rightly, and quickly.

    present = Concat(past, new);  WholeAttention(query, repeated present, mask)
        ->  If(one new token)  GroupQueryAttention(query, new, past, mask as a bias)
            else               WholeAttention as before, on the part of the buffer that is in use

The kernel hides later tokens, and a single token has none. So this holds for any mask. Both
branches let the caller pass one buffer as past and present.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.attention import SWAP_HEADS
from export_model.graph.builder import Builder, typed_like
from export_model.passes.lowering.attention import MASKED, additive, mask_of
from export_model.passes.lowering.kv_cache import CachedAttention, FuseCache
from export_model.passes.lowering.multi_head import Heads

_LARGEST_HEAD = 256
_END = 2**62


class FuseStepAttention(FuseCache):
    attributes: ClassVar[Mapping[str, int]] = {}
    """Further attributes for the kernel that takes the bias."""

    def obstacle(self, node: ir.Node, heads: Heads) -> str | None:
        if node.outputs[0].dtype not in ops.KERNEL_TYPES:
            return "the kernel takes only fp32 and fp16"
        if heads.size > _LARGEST_HEAD:
            return f"the kernel needs a head size of at most {_LARGEST_HEAD}"
        if q.optional(node, 3) is None:
            return "it has no mask"
        return None

    def fuse(self, attention: CachedAttention) -> list[ir.Value]:
        # What the branches read is made outside them, where all layers share it.
        outer, dtype = attention.builder, attention.query.dtype
        mask = mask_of(outer, attention.node)
        assert mask is not None and dtype is not None
        bias, has_key = additive(outer, mask, dtype, MASKED[dtype])
        bias, is_one_token = attention.whole_bias(bias), outer.Equal(attention.length, 1)
        attention.last_positions = _on_device(outer, attention.last_positions, has_key)
        has_key = attention.by_token(has_key)

        def one_token(b: Builder) -> list[ir.Value]:
            result, *presents = attention.kernel(b, bias, None, **self.attributes)
            return [b.Mul(result, has_key), *presents]

        def under_the_mask(b: Builder) -> list[ir.Value]:
            return attention.typed(
                b.branch(is_one_token, one_token, lambda b: _unfused(b, attention))
            )

        is_causal = self.needs_no_bias(attention, mask)
        if is_causal is None:
            return under_the_mask(outer)
        return attention.typed(outer.branch(is_causal, attention.kernel, under_the_mask))

    def needs_no_bias(self, attention: CachedAttention, mask: ir.Value) -> ir.Value | None:
        """Emit when to run the kernel with no bias, on a step of any length. None is never."""
        return None


def _on_device(b: Builder, sizes: ir.Value, on_device: ir.Value) -> ir.Value:
    """Add a zero from the GPU. Sizes stay on the CPU, and each layer's If would upload them."""
    zero = b.Mul(b.ReduceMax(on_device, keepdims=0), 0.0)
    return b.Add(sizes, b.cast(zero, sizes.dtype))


def _unfused(b: Builder, attention: CachedAttention) -> list[ir.Value]:
    """Emit the attention again, for the target's later passes, and keep the buffers' length."""
    used, presents = [], []
    for cache, flat in zip(attention.caches, attention.new_kv, strict=True):
        by_head = b.Reshape(flat, [0, 0, attention.kv_heads, attention.heads.size])
        new = b.Transpose(by_head, perm=SWAP_HEADS)
        before = b.Slice(cache.past, [0], attention.past_length, [2])
        after = b.Slice(cache.past, attention.total_length, [_END], [2])
        used.append(typed_like(b.Concat(before, new, axis=2), cache.present))
        presents.append(b.Concat(used[-1], after, axis=2))
    return attention.typed([attention.unfused(b, used), *presents])
