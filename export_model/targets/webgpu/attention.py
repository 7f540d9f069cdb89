"""Prepare attention for lowering: centre its values, and split its heads into groups.

    attention(q, k, v)  ->  attention(q, k, v - mean) + mean
    attention(q, k, v)  ->  Concat(attention on some heads, attention on the others)

Over thousands of keys, each weighted value is too small to change an fp16 sum that has grown
towards the values' mean. A row's weights add up to 1, so that mean can be taken out of the sum.
Splitting the heads keeps each tensor of scores inside a browser's buffer limit.

MultiHeadAttention is not used: release 0.4 of the plugin computes it wrongly on some adapters.
GroupQueryAttention shares that fault from 32 queries on, so it gets only a decoder's single tokens.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar, TypedDict

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.workload import size_at
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.composite_ops import ATTENTION
from export_model.passes.base import AlgorithmPass
from export_model.passes.lowering.attention import additive, mask_of, zero_masked_rows
from export_model.passes.lowering.multi_head import Heads
from export_model.passes.lowering.step_attention import FuseStepAttention
from export_model.shapes.axes import Shapes
from export_model.shapes.input_checks import AxisRules
from export_model.targets.target import Algorithms
from export_model.targets.webgpu.buffers import BUFFER_LIMIT

_LAST_OPSET_WITH_IF = 22
_MOST_KEYS_UNCENTRED = 512
_CENTRED = "centred"
"""Node metadata, on an attention whose values are."""


class AttentionSizes(TypedDict):
    scores_per_head: int
    """At the typical shape, but at a batch of 2 or more if it can grow, as guidance makes it."""
    max_keys: int | None
    """At the largest supported size, or None if there is no limit."""


def attention_sizes(model: ir.Model, shapes: Shapes, rules: AxisRules) -> Algorithms:
    """`shapes` has each tensor's typical shape."""
    limits = {axis: rule["limit"] for axis, rule in rules.items() if "limit" in rule}
    found = {}
    for node in (node for node in model.graph.all_nodes() if q.kind(node) == ATTENTION):
        query, key = (shapes.get(q.name_of(x), (0, 0)) for x in q.operands(node)[:2])
        most = size_at((q.dims(q.operand(node, 1)) or [None, None])[1], limits)
        is_fixed = isinstance((q.dims(q.operand(node, 0)) or [None])[0], int)
        batch = query[0] if is_fixed else max(query[0], 2)
        scores = batch * query[1] * key[1]
        found[q.name_of(node)] = AttentionSizes(scores_per_head=scores, max_keys=most or None)
    return found


def _sizes_of(node: ir.Node, algorithms: Algorithms) -> AttentionSizes | None:
    return algorithms.get(q.name_of(node)) if q.kind(node) == ATTENTION else None


def _twin(b: Builder, node: ir.Node, *inputs: ir.Value) -> ir.Node:
    return b.node(node.op_type, *inputs, domain=node.domain, **q.attrs(node))


class FuseWebGpuCache(FuseStepAttention):
    # It has no effect, but onnxruntime-web's JSEP backend refuses it, and would ignore the bias.
    attributes: ClassVar[Mapping[str, int]] = {"rotary_interleaved": 1}

    def obstacle(self, node: ir.Node, heads: Heads) -> str | None:
        if node.graph is not None and node.graph.opset_imports.get("", 0) > _LAST_OPSET_WITH_IF:
            return f"WebGPU has no If after opset {_LAST_OPSET_WITH_IF}"
        return super().obstacle(node, heads)


class CentreValues(AlgorithmPass):
    name = "centre-values"

    def rewrite(self, node: ir.Node) -> bool:
        sizes, result = _sizes_of(node, self._algorithms), node.outputs[0]
        if sizes is None or result.dtype != q.FLOAT16 or _CENTRED in node.metadata_props:
            return False
        if (sizes["max_keys"] or math.inf) <= _MOST_KEYS_UNCENTRED:
            return False
        b, (query, key, value, *mask) = Builder(node), q.operands(node)
        self.chose("long sums", node, "with centred values")
        mean = b.cast(b.ReduceMean(b.cast(value, q.FLOAT), [1]), q.FLOAT16)
        twin = _twin(b, node, query, key, b.Sub(value, mean), *mask)
        if mask and (whole := mask_of(b, node)) is not None:
            mean = zero_masked_rows(b, node, mean, additive(b, whole, q.FLOAT16)[1])
        replace(result, typed_like(b.Add(twin.outputs[0], mean), result))
        twin.name, twin.metadata_props[_CENTRED] = node.name, "1"  # plans go by name
        return True


class SplitHeads(AlgorithmPass):
    name = "part-heads"

    def rewrite(self, node: ir.Node) -> bool:
        sizes, result = _sizes_of(node, self._algorithms), node.outputs[0]
        if sizes is None or result.dtype is None:
            return False
        heads = (q.dims(q.operand(node, 0)) or [None] * 4)[2]
        bytes_per_head = sizes["scores_per_head"] * result.dtype.bitwidth // 8
        fitting = max(1, BUFFER_LIMIT // max(1, bytes_per_head))
        if not isinstance(heads, int) or heads <= fitting:
            return False
        b, tensors, mask = Builder(node), q.operands(node)[:3], q.optional(node, 3)
        mask_heads = 1 if mask is None else (q.dims(mask) or [None] * 4)[1]
        if mask_heads not in (1, heads):
            return False
        groups = [min(fitting, heads - start) for start in range(0, heads, fitting)]

        def split(value: ir.Value, axis: int) -> list[ir.Value]:
            return list(b.node("Split", value, groups, axis=axis, outputs=len(groups)).outputs)

        columns = [split(each, 2) for each in tensors]
        if mask is not None:
            columns.append([mask] * len(groups) if mask_heads == 1 else split(mask, 1))
        parts = [_twin(b, node, *inputs).outputs[0] for inputs in zip(*columns, strict=True)]
        self.chose("large attentions", node, f"in {len(groups)} groups of heads")
        replace(result, typed_like(b.Concat(*parts, axis=2), result))
        return True
