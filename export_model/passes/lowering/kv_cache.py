"""The base of the passes that fuse a decoder's attention with the update of its KV cache.

    present = Concat(past, new);  WholeAttention(query, repeated present, mask)
        ->  GroupQueryAttention(query, new, past)

The kernel reads each key once for all the heads that share it. Where the caller passes one buffer
as both past and present, as onnxruntime-genai does, it only appends.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import decoder, ops
from export_model.graph import query as q
from export_model.graph.attention import SWAP_HEADS
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.composite_ops import ATTENTION
from export_model.passes.base import AlgorithmPass
from export_model.passes.lowering import multi_head

_SUBJECT = "caches"
_HEAD_MULTIPLE = 8


class LayerCache(NamedTuple):
    """The keys or the values of one layer, as [batch, KV heads, tokens, size]."""

    past: ir.Value
    new: ir.Value
    present: ir.Value
    output: ir.Value
    """The graph's output: `present`, or that in another type."""


def caches_of(node: ir.Node) -> list[LayerCache]:
    """Return the two caches that a WholeAttention reads, or none."""
    found = [_cache_behind(x) for x in q.operands(node)[1:3]] if q.kind(node) == ATTENTION else []
    return [each for each in found if each] if all(found) else []


def _cache_behind(value: ir.Value) -> LayerCache | None:
    swap = q.made_by(value, "Transpose")
    if swap is None or q.permutation(swap) != SWAP_HEADS:
        return None
    present = _before_repeats(q.operand(swap, 0))
    concat = q.made_by(present, "Concat")
    if concat is None or len(concat.inputs) != 2 or q.attr(concat, "axis") not in (-2, 2):
        return None
    past, new = q.operands(concat)
    casts = [node.outputs[0] for node in q.readers(present) if q.kind(node) == "Cast"]
    outputs = [x for x in (present, *casts) if x.is_graph_output()]
    if len(outputs) != 1 or len(q.readers(present)) != 1 + (outputs[0] is not present):
        return None
    is_cache = q.behind(past, "Cast").is_graph_input()
    return LayerCache(past, new, present, outputs[0]) if is_cache else None


def _before_repeats(value: ir.Value) -> ir.Value:
    """[batch, heads, ...] before each head was repeated for a run of consecutive ones."""
    merge = q.made_by(value, "Reshape")
    expand = merge and q.made_by(merge.inputs[0], "Expand")
    view = expand and q.made_by(expand.inputs[0], *ops.VIEWS)
    if not expand or not view:
        return value
    source = q.operand(view, 0)
    before, after = q.dims(source) or [], q.dims(value) or []
    if len(before) != 4 or not (isinstance(before[1], int) and isinstance(after[1], int)):
        return value
    wanted = [
        (view.outputs[0], [*before[:2], 1, *before[2:]]),
        (expand.outputs[0], [*before[:2], after[1] // before[1], *before[2:]]),
        (value, [before[0], after[1], *before[2:]]),
    ]
    return source if all(q.same_dims(q.dims(x), shape) for x, shape in wanted) else value


class CachedAttention:
    """One attention and its caches. Creating it emits the inputs of GroupQueryAttention."""

    def __init__(self, node: ir.Node, caches: list[LayerCache], heads: multi_head.Heads) -> None:
        self.node, self.caches, self.heads = node, caches, heads
        self.kv_heads = int((q.dims(caches[0].past) or [])[1] or 0)
        self.builder = b = Builder(node)
        query = q.operand(node, 0)
        self.batch, self.length = (b.vector(b.input_size(query, axis)) for axis in (0, 1))
        self.past_length = b.vector(b.input_size(caches[0].past, 2))
        self.total_length = b.Add(self.past_length, self.length)
        self.query = b.Reshape(query, [0, 0, heads.number * heads.size])
        by_token = (b.Transpose(cache.new, perm=SWAP_HEADS) for cache in caches)
        self.new_kv = [b.Reshape(new, [0, 0, self.kv_heads * heads.size]) for new in by_token]
        """The new keys and values, like `query` as [batch, tokens, heads * size]."""
        self.last_positions = self.per_sequence(b.Sub(self.total_length, 1))
        self.total_scalar = b.cast(b.Squeeze(self.total_length), ir.DataType.INT32)

    def per_sequence(self, size: ir.Value) -> ir.Value:
        return self.builder.Expand(self.builder.cast(size, ir.DataType.INT32), self.batch)

    def whole_bias(self, bias: ir.Value) -> ir.Value:
        """The kernel broadcasts a bias only over the batch and the heads."""
        return self.builder.Expand(bias, self.builder.vector(1, 1, self.length, self.total_length))

    def kernel(
        self,
        b: Builder,
        bias: ir.Value | None = None,
        lengths: ir.Value | None = None,
        **attributes: int,
    ) -> list[ir.Value]:
        """Emit the kernel, which hides later tokens. Returns its result and the two presents.

        Without each sequence's number of new tokens, `lengths`, it refuses a batch that adds
        several tokens to a past.
        """
        fused = b.node(
            "GroupQueryAttention",
            *(self.query, *self.new_kv, *(cache.past for cache in self.caches)),
            *(self.last_positions, self.total_scalar, *[None] * 3, bias, *[None] * 5, lengths),
            domain=ops.MICROSOFT,
            outputs=3,
            num_heads=self.heads.number,
            kv_num_heads=self.kv_heads,
            scale=q.attr(self.node, "scale"),
            **attributes,
        )
        return self.typed(fused.outputs)

    def typed(self, results: Sequence[ir.Value]) -> list[ir.Value]:
        """Give three tensors the types and shapes of the kernel's outputs."""
        presents = (typed_like(x, c.present) for x, c in zip(results[1:], self.caches, strict=True))
        return [self.typed_result(results[0]), *presents]

    def typed_result(self, result: ir.Value) -> ir.Value:
        query = q.operand(self.node, 0)
        flat = [*(q.dims(query) or [])[:2], self.heads.number * self.heads.size]
        return typed_like(result, query, flat)

    def _repeat_kv(self, b: Builder, cache: ir.Value) -> ir.Value:
        """Turn [batch, KV heads, tokens, size] into [batch, tokens, heads, size]."""
        if self.kv_heads < self.heads.number:
            shared = np.arange(self.kv_heads).repeat(self.heads.number // self.kv_heads)
            cache = b.Gather(cache, shared, axis=1)
        return b.Transpose(cache, perm=SWAP_HEADS)

    def unfused(self, b: Builder, so_far: Sequence[ir.Value]) -> ir.Value:
        """Emit the attention again, on these keys and values, for the target's later passes."""
        node, heads = self.node, self.heads
        tensors = [b.Reshape(self.query, [0, 0, *heads[:2]])]
        tensors += [self._repeat_kv(b, cache) for cache in so_far]
        twin = b.node(node.op_type, *tensors, *node.inputs[3:], domain=node.domain, **q.attrs(node))
        twin.name = node.name  # plans go by name
        return b.Reshape(twin.outputs[0], [0, 0, heads.number * heads.size])

    def by_token(self, has_key: ir.Value) -> ir.Value:
        """Lay out `additive`'s flags so that they broadcast over the kernel's result."""
        b = self.builder
        if (q.dims(has_key) or [0, 0])[1] == 1:
            return b.Squeeze(has_key, [1])
        by_head = b.Expand(b.Transpose(has_key, perm=SWAP_HEADS), [1, 1, *self.heads[:2]])
        return b.Reshape(by_head, [0, 0, self.heads.number * self.heads.size])


class FuseCache(AlgorithmPass):
    name = "fuse-cache"

    def run(self, model: ir.Model) -> bool:
        if not super().run(model):
            return False
        _measure_past_by_mask(model)
        return True

    def rewrite(self, node: ir.Node) -> bool:
        if not (caches := caches_of(node)):
            return False
        heads, kv_heads = multi_head.heads_of(node), {(q.dims(x.past) or [])[1] for x in caches}
        if heads is None or len(kv_heads) > 1 or not isinstance(kv_heads.pop(), int):
            return self.declined(_SUBJECT, node, multi_head.DYNAMIC_HEADS)
        if heads.size != heads.value_size or heads.size % _HEAD_MULTIPLE:
            reason = f"the kernel needs one head size, which is a multiple of {_HEAD_MULTIPLE}"
            return self.declined(_SUBJECT, node, reason)
        if q.attr(node, "scale") <= 0:
            return self.declined(_SUBJECT, node, "the kernel needs a positive scale")
        if (obstacle := self.obstacle(node, heads)) is not None:
            return self.declined(_SUBJECT, node, obstacle)
        attention = CachedAttention(node, caches, heads)
        b, (result, *presents) = attention.builder, self.fuse(attention)
        for later in q.readers(q.operand(node, 1)):
            is_shared = q.kind(later) == ATTENTION and later.inputs[1:3] == node.inputs[1:3]
            if is_shared and _comes_after(later, node) and multi_head.heads_of(later) == heads:
                self.fuse_shared(CachedAttention(later, caches, heads), presents)
        for cache, present in zip(caches, presents, strict=True):
            # What still reads the old tensor comes earlier, and needs only its shape.
            old, new, outputs = cache.output, b.cast(present, cache.output.dtype), b.graph.outputs
            name, old.name = old.name, b.name()
            typed_like(new, old).name = name
            outputs[outputs.index(old)] = new
        replace(node.outputs[0], b.Reshape(result, [0, 0, *heads[:2]]))
        return self.chose(_SUBJECT, node, "GroupQueryAttention")

    @abc.abstractmethod
    def obstacle(self, node: ir.Node, heads: multi_head.Heads) -> str | None:
        """Return why the target's kernel cannot take this attention, or None."""

    @abc.abstractmethod
    def fuse(self, attention: CachedAttention) -> Sequence[ir.Value]:
        """Emit the result, as [batch, tokens, heads * size], and the two presents."""

    def fuse_shared(self, attention: CachedAttention, presents: Sequence[ir.Value]) -> None:
        """Make a later layer, which shares these keys and values, read them from `presents`.

        Unless a target does so, that layer goes on reading a concatenated copy of the cache.
        """


def _comes_after(later: ir.Node, node: ir.Node) -> bool:
    nodes = list(node.graph or ())
    return later in nodes[nodes.index(node) + 1 :]


def _measure_past_by_mask(model: ir.Model) -> None:
    """A shared buffer is longer than the past that it holds, but the mask covers just the text."""
    mask, ids = decoder.port(model, "attention_mask"), decoder.new_tokens(model)
    if mask is None or ids is None or q.rank(mask) != 2 or q.rank(ids) not in (2, 3):
        return
    b = Builder.at_start(model.graph, "past")
    past = b.Sub(b.Shape(mask, start=1), b.Shape(ids, start=1, end=2))
    for cache in decoder.growing_caches(model):
        total = ir.SymbolicDim(f"{(q.dims(cache) or [])[2]} + {(q.dims(ids) or [])[1]}")
        if mask.shape is None or (mask.shape[1] - total).simplify().value not in ("0", 0):
            continue
        for node in cache.consumers():
            if q.kind(node) == "Shape" and (q.attr(node, "start"), q.attr(node, "end")) == (2, 3):
                replace(node.outputs[0], past)
