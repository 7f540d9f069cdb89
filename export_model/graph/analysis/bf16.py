"""Recognizing the nodes that a runtime may compute in bf16 without changing their results.

    Cast(bf16) -> Cast(fp32) -> MatMul -> Cast(bf16) -> Cast(fp32)

Like QuantizeLinear and DequantizeLinear, the Casts say where a graph rounds, and every op keeps its
fp32 form. A bf16 kernel sums in fp32 too, so for the same inputs only the order of the sum differs.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q

BFLOAT16 = ir.DataType.BFLOAT16
LAYERS = ops.names("Conv ConvTranspose Gemm MatMul")
AFTER_LAYERS = ops.names("Add Clip Gelu HardSwish MaxPool Mul Relu Sigmoid")
"""Biases, activations and the like. A layer's kernel applies most as it stores its result."""


def has_bf16_kernel(node: ir.Node) -> bool:
    is_scaled = any(q.attr(node, factor, 1) != 1 for factor in ("alpha", "beta"))
    return q.kind(node) in LAYERS | AFTER_LAYERS and len(node.outputs) == 1 and not is_scaled


def computes_in_bf16(node: ir.Node) -> bool:
    """Tell whether all of a node's inputs hold bf16 numbers, and its result is only rounded."""
    if not has_bf16_kernel(node) or node.outputs[0].is_graph_output():
        return False
    readers = q.readers(node.outputs[0])
    is_only_rounded = bool(readers) and all(map(_rounds, readers))
    return is_only_rounded and all(map(_holds_bf16, q.operands(node)))


def _rounds(node: ir.Node | None) -> bool:
    return node is not None and q.kind(node) == "Cast" and q.attr(node, "to") == BFLOAT16


def _holds_bf16(value: ir.Value) -> bool:
    cast = q.made_by(value, "Cast")
    if cast is not None:
        source = q.operand(cast, 0)
        is_bf16 = source.dtype == BFLOAT16 or _rounds(source.producer())
        return is_bf16 and q.attr(cast, "to") == q.FLOAT
    data = q.constant(value, q.SMALL_CONSTANT) if value.dtype == q.FLOAT else None
    return data is not None and bool((data.astype(BFLOAT16.numpy()) == data).all())
