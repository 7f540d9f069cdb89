"""Lower attention to MultiHeadAttention, with its projections packed into one MatMul.

    x @ Wq, x @ Wk, x @ Wv  ->  (x @ Wqkv) as [batch, sequence, heads, 3, size]
    c @ Wk, c @ Wv          ->  (c @ Wkv)  as [batch, keys, heads, 2, size]

Only the flash and memory-efficient kernels read packed inputs, so packing needs fp16, no mask, and
a head size that is a multiple of 8, up to 256. A mask becomes the op's attention bias.

The memory-efficient kernel fails on a bias whose rows are not aligned, and the op may choose it
whatever their length. So with a bias, keys and values are padded, and the bias hides the padding.

One fp16 kernel ignores `scale` and takes 1/sqrt(head size), so any other scale is folded into the
query, or into its packed weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.composite_ops import ATTENTION
from export_model.graph.ops import KERNEL_TYPES
from export_model.passes.base import NodePass
from export_model.passes.lowering import multi_head
from export_model.passes.lowering.attention import MASKED, additive, mask_of, zero_masked_rows
from export_model.passes.lowering.multi_head import Heads

_KEY_ALIGNMENT = 8


class _Projection(NamedTuple):
    source: ir.Value
    weight: ir.Value
    bias: ir.Value | None


class FuseCudaAttention(NodePass):
    name = "fuse-attention"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != ATTENTION:
            return False
        heads, dtype, b = multi_head.heads_of(node), node.outputs[0].dtype, Builder(node)
        if heads is None:
            return self.declined(multi_head.SUBJECT, node, multi_head.DYNAMIC_HEADS)
        if dtype not in KERNEL_TYPES:
            return self.declined(multi_head.SUBJECT, node, "the kernel takes only fp32 and fp16")
        mask, projections = mask_of(b, node), [_projection(x) for x in q.operands(node)[:3]]
        usual, own = heads.size**-0.5, q.attr(node, "scale")
        is_honoured = own > 0 and (dtype == q.FLOAT or math.isclose(own, usual, rel_tol=1e-6))
        scale = own if is_honoured else usual
        inputs: list[ir.Value | None] = [*multi_head.separate(b, node, heads, scale)]
        label, has_key = "MultiHeadAttention", None
        if mask is not None:
            bias, has_key = additive(b, mask, dtype, MASKED[dtype])
            inputs += multi_head.bias_inputs(b, node, bias)
            _align_keys(b, node, inputs)
        elif dtype == q.FLOAT16 and heads.size == heads.value_size in range(8, 257, 8):
            if (packed := _pack(b, projections, heads, own / scale)) is not None:
                inputs, label = [packed], f"{label}, packed QKV"
            elif (packed := _pack(b, projections[1:], heads)) is not None:
                inputs, label = [inputs[0], packed], f"{label}, packed KV"
        self.chose(multi_head.SUBJECT, node, label)
        result = multi_head.emit(b, node, heads, inputs, scale)
        replace(node.outputs[0], zero_masked_rows(b, node, result, has_key))
        return True


def _align_keys(b: Builder, node: ir.Node, inputs: list[ir.Value | None]) -> None:
    """Pad the key, the value and the bias, which are the second, third and last of `inputs`.

    The bias gets -inf, which is under any mask. It never fills a tile, so no kernel gives NaN.
    """
    keys = b.size(q.operand(node, 1), 1)
    if isinstance(keys, int) and keys % _KEY_ALIGNMENT == 0:
        return
    missing = (
        -keys % _KEY_ALIGNMENT if isinstance(keys, int) else b.Mod(b.Neg(keys), _KEY_ALIGNMENT)
    )
    pads = b.vector(0, 0, 0, 0, missing, 0)
    inputs[1:3] = [b.Pad(each, pads) for each in inputs[1:3]]
    hidden = b.const(-math.inf, node.outputs[0].dtype)
    inputs[-1] = b.Pad(inputs[-1], b.vector(*[0] * 7, missing), hidden)


def _projection(value: ir.Value) -> _Projection | None:
    """The linear layer whose whole output, split into heads, is `value`."""
    split = q.made_by(value, "Reshape")
    if split is None or len(value.uses()) > 1 or value.is_graph_output():
        return None
    flat = q.operand(split, 0)
    unbiased, bias = q.without_bias(flat)
    matmul, shape = q.made_by(unbiased, "MatMul"), q.dims(flat) or []
    if matmul is None or None in (q.only_reader(flat), q.only_reader(unbiased)):
        return None
    source, weight = q.operands(matmul)
    splits_heads = len(shape) == 3 and q.same_dims(shape[:2], (q.dims(value) or [])[:2])
    is_linear = q.stored(weight) is not None and q.rank(weight) == 2
    return _Projection(source, weight, bias) if splits_heads and is_linear else None


def _pack(
    b: Builder, found: Sequence[_Projection | None], heads: Heads, first_factor: float = 1
) -> ir.Value | None:
    parts = [part for part in found if part is not None]
    if len(parts) < len(found) or len({part.source for part in parts}) > 1:
        return None
    width = heads.number * heads.size

    def interleaved(tensors: list[ir.Value], shape: list[int]) -> ir.Value:
        if first_factor != 1:
            tensors[0] = b.Mul(tensors[0], float(first_factor))
        by_head = [b.Reshape(tensor, [-1, heads.number, 1, heads.size]) for tensor in tensors]
        return b.Reshape(b.Concat(*by_head, axis=2), shape)

    source, weights = parts[0].source, [part.weight for part in parts]
    packed = b.MatMul(source, interleaved(weights, [-1, len(parts) * width]))
    if any(part.bias is not None for part in parts):
        biases = [part.bias or b.const(np.zeros(width), source.dtype) for part in parts]
        packed = b.Add(packed, interleaved(biases, [-1]))
    return b.Reshape(packed, [0, 0, heads.number, len(parts), heads.size])
