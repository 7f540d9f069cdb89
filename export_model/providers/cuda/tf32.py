"""When a CUDA session may use TF32, and what that does to the MatMuls that stay in fp32.

TF32 has fp32's range and fp16's mantissa. Turning it off also takes fp16 convolutions off the
tensor cores, so it stays on for their sake, unless the graph's metadata forbids it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.input_uses import roundings_that_set_sizes
from export_model.providers.kernels import USE_TF32, Kernels, in_tf32

if TYPE_CHECKING:
    from export_model.graph.builder import Builder
    from export_model.passes.base import Pass


_CONVOLUTIONS = ops.names("Conv ConvTranspose") | ops.contrib("NhwcConv")


def _linear_nodes(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    nodes = (node for node in model.graph.all_nodes() if node.outputs[0].dtype == dtype)
    return [node for node in nodes if q.kind(node) in ops.LINEAR_OPS | _CONVOLUTIONS]


def allows_tf32(model: ir.Model) -> bool:
    """Allow TF32 in an fp16 graph, if it harms nothing or if fp16 convolutions need it."""
    if model.metadata_props.get(USE_TF32) == "0":
        return False
    in_fp32 = _linear_nodes(model, q.FLOAT)
    if not in_fp32:
        return any(node.outputs[0].dtype == q.FLOAT16 for node in model.graph.all_nodes())
    return _has_fp16_convolution(model) and not _computes_angle_or_length(model, in_fp32)


def _has_fp16_convolution(model: ir.Model) -> bool:
    return any(q.kind(node) in _CONVOLUTIONS for node in _linear_nodes(model, q.FLOAT16))


def _computes_angle_or_length(model: ir.Model, layers: list[ir.Node]) -> bool:
    """Tell whether a layer reaches a Sin, Cos, Tan or a rounded length through fp32 ops alone."""
    nodes = q.reachable(layers, lambda n: n.successors() if n.outputs[0].dtype == q.FLOAT else ())
    lengths = set(roundings_that_set_sizes(model.graph))
    return any(q.kind(node) in ops.PERIODIC or node in lengths for node in nodes)


class CudaKernels(Kernels):
    def inexact_nodes(self, model: ir.Model) -> list[ir.Node]:
        return _linear_nodes(model, q.FLOAT) if allows_tf32(model) else []

    def keeps_tf32_on(self, model: ir.Model) -> bool:
        return _has_fp16_convolution(model) and allows_tf32(model)

    def decompositions(self) -> list[Pass]:
        from export_model.passes.lowering.fused_ops import ExpandFusedOps

        return [ExpandFusedOps(lambda node: node.op_type == "RotaryEmbedding")]

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value:
        factors = [in_tf32(b, value) for value in q.operands(node)[:2]]
        return b.op(node.op_type, *factors, *node.inputs[2:], domain=node.domain, **q.attrs(node))
