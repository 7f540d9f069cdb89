"""Fuse a gated GELU.

    left, right = Split(x + bias);  left * Gelu(right)   ->   BiasSplitGelu(x, bias)

The kernel is compiled for five widths and fails at run time on any other.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.ops import KERNEL_TYPES
from export_model.passes.base import NodePass

WIDTHS = (2560, 5120, 6144, 10240, 12288)
_SUBJECT = "gated GELUs"


class FuseGeglu(NodePass):
    name = "fuse-geglu"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Split" or len(node.outputs) != 2:
            return False
        left, right = node.outputs
        gelu, gate = q.only_reader(right, "Gelu"), q.only_reader(left, "Mul")
        if gelu is None or gate is None or q.only_reader(gelu.outputs[0]) is not gate:
            return False
        x, bias = q.without_bias(q.operand(node, 0))
        shape = q.dims(x) or []
        halves_last_axis = q.attr(node, "axis", 0) in (-1, 2) and q.dims(left) == q.dims(right)
        if bias is None or len(shape) != 3 or not halves_last_axis:
            reason = "it does not halve the last axis of a biased rank-3 tensor"
            return self.declined(_SUBJECT, node, reason)
        if shape[2] not in WIDTHS:
            return self.declined(_SUBJECT, node, f"the kernel is not built for width {shape[2]}")
        if q.attr(gelu, "approximate", "none") != "none" or x.dtype not in KERNEL_TYPES:
            reason = "the kernel has only the exact GELU, in fp32 and fp16"
            return self.declined(_SUBJECT, node, reason)
        self.chose(_SUBJECT, node, "BiasSplitGelu")
        result = gate.outputs[0]
        replace(result, Builder(gate).contrib("BiasSplitGelu", x, bias, like=result))
        return True
