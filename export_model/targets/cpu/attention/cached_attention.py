"""Fuse a decoder's attention with the update of its cache.

    present = Concat(past, new);  WholeAttention(query, repeated present, mask)
        ->  GroupQueryAttention(query, new, past, mask as a bias)

The kernel reads each key once for all the heads that share it. Where the caller passes one buffer
as both past and present, as onnxruntime-genai does, it only appends.

The model's own mask stays, so padding and sliding windows hold. But the kernel also hides every
later token, so it does not fire unless a run has shown that the mask does too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import decoder, ops
from export_model.graph import query as q
from export_model.graph.attention import SWAP_HEADS
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.composite_ops import ATTENTION
from export_model.passes.base import AlgorithmPass
from export_model.passes.lowering import multi_head
from export_model.passes.lowering.attention import additive, mask_of, zero_masked_rows
from export_model.targets.target import Algorithms, Measure

_HEAD_MULTIPLE = 8
_HIDDEN = -9e3
"""A float mask hides a key with this or less."""
_NEVER_LOOKS_AHEAD = "causal"


class _Cache(NamedTuple):
    past: ir.Value
    new: ir.Value
    present: ir.Value


def _cache_behind(value: ir.Value) -> _Cache | None:
    """For a key or value of a WholeAttention."""
    swap = q.made_by(value, "Transpose")
    if swap is None or q.permutation(swap) != SWAP_HEADS:
        return None
    present = _before_repeats(q.operand(swap, 0))
    concat = q.made_by(present, "Concat")
    if concat is None or len(concat.inputs) != 2 or q.attr(concat, "axis") not in (-2, 2):
        return None
    past, new = q.operands(concat)
    is_cache = past.is_graph_input() and present.is_graph_output()
    return _Cache(past, new, present) if is_cache and len(q.readers(present)) == 1 else None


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


def _caches(node: ir.Node) -> list[_Cache]:
    found = [_cache_behind(x) for x in q.operands(node)[1:3]] if q.kind(node) == ATTENTION else []
    return [each for each in found if each] if all(found) else []


def causal_attentions(model: ir.Model, measure: Measure) -> Algorithms:
    """Those with a cache, whose mask hides every later token on all the samples."""

    def looking_ahead(b: Builder, node: ir.Node) -> ir.Value | None:
        if not _caches(node) or (mask := mask_of(b, node)) is None:
            return None
        queries, keys = (b.vector(b.size(q.operand(node, index), 1)) for index in (0, 1))
        places = b.Unsqueeze(b.Add(b.arange(queries), b.Sub(keys, queries)), [1])
        later = b.Greater(b.arange(keys), places)
        if mask.dtype == q.BOOL:
            return b.cast(b.And(mask, later), q.FLOAT)
        # A padded row with a finite fill throughout hides nothing, and the kernel differs there.
        top = b.ReduceMax(mask, [-1])
        filled = b.And(b.Less(top, _HIDDEN), b.Greater(top, -math.inf))
        return b.cast(b.Or(b.And(b.Greater(mask, _HIDDEN), later), filled), q.FLOAT)

    if not any(map(_caches, model.graph)):
        return {}
    return {f"{_NEVER_LOOKS_AHEAD} {name}": not x for name, x in measure(looking_ahead).items()}


class FuseCachedAttention(AlgorithmPass):
    name = "fuse-cache"

    def run(self, model: ir.Model) -> bool:
        if not super().run(model):
            return False
        _measure_past_by_mask(model)
        return True

    def rewrite(self, node: ir.Node) -> bool:
        if not (caches := _caches(node)):
            return False
        heads, subject = multi_head.heads_of(node), "caches"
        shared = {(q.dims(cache.past) or [])[1] for cache in caches}
        if heads is None or len(shared) > 1 or not isinstance(groups := shared.pop(), int):
            return self.declined(subject, node, multi_head.DYNAMIC_HEADS)
        if heads.size != heads.value_size or heads.size % _HEAD_MULTIPLE:
            reason = f"the kernel needs one head size, which is a multiple of {_HEAD_MULTIPLE}"
            return self.declined(subject, node, reason)
        if node.outputs[0].dtype != q.FLOAT or q.attr(node, "scale") <= 0:
            return self.declined(subject, node, "the kernel needs fp32, and a positive scale")
        if not self._algorithms.get(f"{_NEVER_LOOKS_AHEAD} {node.name}"):
            return self.declined(subject, node, "it is not known to hide later tokens")
        self._fuse(node, caches, heads, groups)
        return self.chose(subject, node, "GroupQueryAttention")

    def _fuse(
        self, node: ir.Node, caches: list[_Cache], heads: multi_head.Heads, groups: int
    ) -> None:
        b, query = Builder(node), q.operand(node, 0)
        batch, length = (b.vector(b.input_size(query, axis)) for axis in (0, 1))
        total = b.Add(b.vector(b.size(caches[0].past, 2)), length)
        mask = mask_of(b, node)
        assert mask is not None
        bias, alive = additive(b, mask, q.FLOAT)
        news = (b.Transpose(cache.new, perm=SWAP_HEADS) for cache in caches)

        def for_each_text(size: ir.Value) -> ir.Value:
            return b.Expand(b.cast(size, ir.DataType.INT32), batch)

        fused = b.node(
            "GroupQueryAttention",
            b.Reshape(query, [0, 0, heads.number * heads.size]),
            *(b.Reshape(new, [0, 0, groups * heads.size]) for new in news),
            *(cache.past for cache in caches),
            for_each_text(b.Sub(total, 1)),
            b.cast(b.Squeeze(total), ir.DataType.INT32),
            *[None] * 3,
            b.Expand(bias, b.vector(1, 1, length, total)),
            *[None] * 5,
            # Without these lengths, it refuses a batch that adds several tokens to a past.
            for_each_text(length),
            domain=ops.MICROSOFT,
            outputs=3,
            num_heads=heads.number,
            kv_num_heads=groups,
            scale=q.attr(node, "scale"),
        )
        flat = [*(q.dims(query) or [])[:2], heads.number * heads.size]
        result = typed_like(fused.outputs[0], query, flat)
        if (q.dims(mask) or [0, 0])[1] == 1:  # one mask for all heads, so they need not be split
            result = b.Reshape(b.Mul(result, b.Squeeze(alive, [1])), [0, 0, *heads[:2]])
        else:
            result = zero_masked_rows(b, node, b.Reshape(result, [0, 0, *heads[:2]]), alive)
        replace(node.outputs[0], result)
        for cache, new in zip(caches, fused.outputs[1:], strict=True):
            # What still reads the old tensor comes earlier, and needs only its shape.
            old, outputs = cache.present, cache.present.graph.outputs  # type: ignore[union-attr]
            name, old.name = old.name, b.name()
            typed_like(new, old).name = name
            outputs[outputs.index(old)] = new


def _measure_past_by_mask(model: ir.Model) -> None:
    """A shared buffer is longer than the past that it holds, but the mask covers just the text."""
    mask, ids = (decoder.port(model, name) for name in ("attention_mask", "input_ids"))
    if mask is None or ids is None or q.rank(mask) != 2 or q.rank(ids) != 2:
        return
    b = Builder.at_start(model.graph, "past")
    past = b.Sub(b.Shape(mask, start=1), b.Shape(ids, start=1))
    for cache in decoder.growing_caches(model):
        total = ir.SymbolicDim(f"{(q.dims(cache) or [])[2]} + {(q.dims(ids) or [])[1]}")
        if mask.shape is None or (mask.shape[1] - total).simplify().value not in ("0", 0):
            continue
        for node in cache.consumers():
            if q.kind(node) == "Shape" and (q.attr(node, "start"), q.attr(node, "end")) == (2, 3):
                replace(node.outputs[0], past)
