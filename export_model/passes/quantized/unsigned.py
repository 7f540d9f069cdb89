"""Store integers as uint8, with 128 added to them and to their zero point, where int8 is unsafe.

On an x86 CPU without VNNI, onnxruntime adds pairs of uint8 by int8 products in 16 bits, which
saturate. Its kernels for two uint8 operands are slower, and exact. A weight stays int8 if its layer
cannot overflow, as with `reduce_range`, or is depthwise. Activations always become uint8, as
onnxruntime would make them. No dequantized value changes.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.passes.quantized.queries import LAYERS, integer_range, quantized_weight

_SHIFT = 128


class UnsignedIntegers(NodePass):
    name = "unsigned-integers"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) == "DequantizeLinear":
            return _shift_activation(node)
        weight = quantized_weight(node.inputs[1]) if q.kind(node) in LAYERS else None
        if weight is None or not _is_signed(weight) or not _may_saturate(node, weight):
            return False
        b = Builder(node)
        integers, zero_point = (_shifted(b, q.operand(weight, index)) for index in (0, 2))
        unsigned = b.DequantizeLinear(integers, weight.inputs[1], zero_point, **q.attrs(weight))
        node.replace_input_with(1, unsigned)
        return self.chose(
            "quantized layer", node, "uint8 weights", "int8 could overflow without VNNI"
        )


def _is_signed(node: ir.Node) -> bool:
    return q.operand(node, 0).dtype == q.INT8 and q.optional(node, 2) is not None


def _shifted(b: Builder, value: ir.Value) -> ir.Value:
    tensor = q.stored(value)
    if tensor is None:
        return b.cast(b.Add(b.cast(value, ir.DataType.INT32), _SHIFT), ir.DataType.UINT8)
    return b.const(q.read(tensor).astype(np.int16) + _SHIFT, ir.DataType.UINT8)


def _shift_activation(node: ir.Node) -> bool:
    quantize = q.made_by(q.behind(q.operand(node, 0), "Clip"), "QuantizeLinear")
    if quantize is None or not _is_signed(node) or q.optional(quantize, 2) is None:
        return False
    b, limits = Builder(node), integer_range(q.operand(node, 0))
    zero_point = _shifted(b, q.operand(quantize, 2))
    integers = b.QuantizeLinear(*quantize.inputs[:2], zero_point, **q.attrs(quantize))
    if node.inputs[0] is not quantize.outputs[0]:
        integers = b.Clip(integers, *(limit + _SHIFT for limit in limits))
    zero_point = _shifted(b, q.operand(node, 2))
    replace(
        node.outputs[0], b.DequantizeLinear(integers, node.inputs[1], zero_point, **q.attrs(node))
    )
    return True


def _may_saturate(node: ir.Node, weight: ir.Node) -> bool:
    x, tensor = q.made_by(node.inputs[0], "DequantizeLinear"), q.stored(weight.inputs[0])
    if x is None or tensor is None or q.kind(node) == "ConvTranspose":  # no integer kernel runs it
        return False
    if q.kind(node) == "Conv" and tensor.shape.numpy()[:2] == (q.attr(node, "group", 1), 1):
        return False
    largest, values = integer_range(q.operand(x, 0))[1], q.read(tensor)
    lowest, highest = (2 * largest * int(x) for x in (values.min(initial=0), values.max(initial=0)))
    return lowest < -(2**15) or highest >= 2**15
