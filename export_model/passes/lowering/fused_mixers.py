"""Use onnxruntime's kernels for causal convolutions and linear attention.

    CausalConv        ->  CausalConvWithState
    LinearRecurrence  ->  LinearAttention

The convolution's SiLU stays a node of its own, since the CPU kernel's took 10 times as long.
Mamba 1's scan is not fused: LinearAttention would need a decay for each token and each value of
the state. On a GPU, neither is a recurrence whose heads are too large for the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace_outputs, typed_like
from export_model.graph.composite_ops import CAUSAL_CONV, LINEAR_RECURRENCE
from export_model.graph.ops import MICROSOFT
from export_model.passes.base import NodePass
from export_model.passes.lowering.mixers import static_size

_LARGEST_GPU_KEY, _LARGEST_GPU_STATE = 256, 128 * 128
"""One group of threads computes a head, and holds its state in the group's own memory."""


def _causal_conv(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    x, state, weight = q.operands(node)[:3]
    # The kernel's state has one input fewer than there are taps.
    if unread := static_size(state, 2) - (static_size(weight, 2) - 1):
        weight = b.Pad(weight, [0, 0, unread, 0, 0, 0])
    inputs = x, weight, q.optional(node, 3), state
    y, last = b.node("CausalConvWithState", *inputs, domain=MICROSOFT, outputs=2).outputs
    return typed_like(y, x), typed_like(last, state)


def _linear_attention(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    value, state, query, key, *gates = q.operands(node)

    def packed(x: ir.Value) -> ir.Value:
        return b.Reshape(x, [0, 0, static_size(x, 2) * static_size(x, 3)])

    values, heads = packed(value), static_size(value, 2)
    y, last = b.node(
        "LinearAttention",
        *(packed(query), packed(key), values, state, *map(packed, gates)),
        domain=MICROSOFT,
        outputs=2,
        update_rule="gated_delta" if len(gates) == 2 else "gated",
        q_num_heads=static_size(query, 2),
        kv_num_heads=heads,
        scale=q.attr(node, "scale"),
    ).outputs
    by_head = b.Reshape(typed_like(y, values), [0, 0, heads, static_size(value, 3)])
    return by_head, typed_like(last, state)


class FuseMixers(NodePass):
    name = "fuse-mixers"

    def __init__(self, on_gpu: bool = False) -> None:
        super().__init__()
        self._on_gpu = on_gpu

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) == CAUSAL_CONV:
            replace_outputs(node, _causal_conv(Builder(node), node))
            return self.chose("causal convolutions", node, "CausalConvWithState")
        if q.kind(node) != LINEAR_RECURRENCE:
            return False
        key, value = (static_size(q.operand(node, 1), axis) for axis in (2, 3))
        if self._on_gpu and (key > _LARGEST_GPU_KEY or key * value > _LARGEST_GPU_STATE):
            reason = f"a head's state of {key} x {value} is too large for a GPU's kernel"
            return self.declined("recurrences", node, reason)
        replace_outputs(node, _linear_attention(Builder(node), node))
        return self.chose("recurrences", node, "LinearAttention")
