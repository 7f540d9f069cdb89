"""Decompose causal convolutions and recurrences into standard ops.

    CausalConv(x, state)             ->  Conv(Concat(state, x))
    LinearRecurrence, SelectiveScan  ->  Scan over the tokens

A Scan multiplies the state by one token's decay at a time, so no sum of decays can overflow, and
its memory does not grow with the sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace_outputs
from export_model.graph.composite_ops import CAUSAL_CONV, LINEAR_RECURRENCE, SELECTIVE_SCAN
from export_model.passes.base import NodePass

_END = np.iinfo(np.int64).max


def static_size(value: ir.Value, axis: int) -> int:
    """Return the size of an axis of channels, heads or taps, which is never dynamic."""
    size = (q.dims(value) or [])[axis]
    assert isinstance(size, int)
    return size


def _causal_conv(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    x, state, weight = q.operands(node)[:3]
    width, inputs = static_size(state, 2), b.Concat(state, x, axis=2)
    unread = width - (static_size(weight, 2) - 1)
    read = b.Slice(inputs, [unread], [_END], [2]) if unread else inputs
    y = b.Conv(read, weight, q.optional(node, 3), group=static_size(weight, 0))
    return y, b.Slice(inputs, [-width or _END], [_END], [2])


def _swap_batch_and_sequence(b: Builder, x: ir.Value) -> ir.Value:
    return b.Transpose(x, perm=[1, 0, *range(2, q.rank(x) or 2)])


def _linear_recurrence(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    value, start, query, key, decay, *beta = q.operands(node)
    heads, key_heads = static_size(value, 2), static_size(key, 2)
    if key_heads not in (1, heads):
        shared = np.arange(heads) // (heads // key_heads)
        query, key = (b.Gather(x, shared, axis=2) for x in (query, key))
    if (scale := q.attr(node, "scale")) != 1:
        query = b.Mul(query, float(scale))

    def step(b: Builder, state: ir.Value, *token: ir.Value) -> Sequence[ir.Value]:
        value, query, key, kept, *beta = token
        state, written = b.Mul(state, b.Unsqueeze(kept, [3])), b.Unsqueeze(value, [2])
        if beta:
            error = b.Sub(written, b.MatMul(b.Unsqueeze(key, [2]), state))
            written = b.Mul(error, b.Unsqueeze(beta[0], [3]))
        state = b.Add(state, b.MatMul(b.Unsqueeze(key, [3]), written))
        return state, b.Squeeze(b.MatMul(b.Unsqueeze(query, [2]), state), [2])

    tokens = (_swap_batch_and_sequence(b, x) for x in (value, query, key, b.Exp(decay), *beta))
    state, y = b.scan(step, *tokens, start=[start])
    return b.Transpose(y, perm=(1, 0, 2, 3)), state


def _selective_scan(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """The channels are the state's last axis here, since broadcasting over a short one is slow.

    The rates are carried along with the state, since OpenVINO's Scan cannot read an outer tensor.
    """
    x, start, steps, rates, writes, reads = q.operands(node)

    def step(b: Builder, state: ir.Value, rates: ir.Value, *token: ir.Value) -> Sequence[ir.Value]:
        x, size, read = (b.Unsqueeze(each, [1]) for each in token[:3])
        kept = b.Mul(state, b.Exp(b.Mul(size, rates)))
        state = b.Add(kept, b.Mul(b.Unsqueeze(token[3], [2]), x))
        return state, b.Identity(rates), b.Squeeze(b.MatMul(read, state), [1])

    tokens = (_swap_batch_and_sequence(b, each) for each in (x, steps, reads, writes))
    carried = b.Transpose(start, perm=(0, 2, 1)), b.Transpose(rates, perm=(1, 0))
    state, _, y = b.scan(step, *tokens, start=carried)
    return b.Transpose(y, perm=(1, 0, 2)), b.Transpose(state, perm=(0, 2, 1))


_LOWERINGS: dict[str, Callable[[Builder, ir.Node], Sequence[ir.Value]]] = {
    CAUSAL_CONV: _causal_conv,
    LINEAR_RECURRENCE: _linear_recurrence,
    SELECTIVE_SCAN: _selective_scan,
}


class LowerMixers(NodePass):
    name = "lower-mixers"
    required = True

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in _LOWERINGS:
            return False
        replace_outputs(node, _LOWERINGS[q.kind(node)](Builder(node), node))
        return True
