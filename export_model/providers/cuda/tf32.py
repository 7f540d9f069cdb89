"""When a CUDA session may use TF32, and what that does to the products that stay in fp32.

TF32 has fp32's range and fp16's mantissa. Turning it off also takes fp16 convolutions off the
tensor cores, so it stays on for their sake.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.providers.kernels import Kernels

_CONVOLUTIONS = ops.names("Conv ConvTranspose") | ops.contrib("NhwcConv")
_DROPPED_BITS = 13


def _products(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    nodes = (node for node in model.graph.all_nodes() if node.outputs[0].dtype == dtype)
    return [node for node in nodes if q.kind(node) in ops.PRODUCTS | _CONVOLUTIONS]


def allows_tf32(model: ir.Model) -> bool:
    """Only in an fp16 graph, and there only if it harms nothing or convolutions need it."""
    exact = _products(model, q.FLOAT)
    if not exact:
        return any(node.outputs[0].dtype == q.FLOAT16 for node in model.graph.all_nodes())
    needed = any(q.kind(node) in _CONVOLUTIONS for node in _products(model, q.FLOAT16))
    return needed and not any(map(_gives_angle, exact))


def _gives_angle(product: ir.Node) -> bool:
    seen, stack = set(), list(product.successors())
    while stack:
        node = stack.pop()
        if q.kind(node) in ops.PERIODIC:
            return True
        if node not in seen and node.outputs[0].dtype == q.FLOAT:
            seen.add(node)
            stack += node.successors()
    return False


class CudaKernels(Kernels):
    def rounding_inside(self, model: ir.Model) -> list[ir.Node]:
        return _products(model, q.FLOAT) if allows_tf32(model) else []

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value:
        factors = [_in_tf32(b, value) for value in q.operands(node)[:2]]
        return b.op(node.op_type, *factors, *node.inputs[2:], domain=node.domain, **q.attrs(node))


def _in_tf32(b: Builder, value: ir.Value) -> ir.Value:
    """Veltkamp's splitting: the roundings of these three steps clear the low bits."""
    scaled = b.Mul(value, 2.0**_DROPPED_BITS + 1)
    return b.Sub(scaled, b.Sub(scaled, value))
