"""What is known of CoreML's rounding: an fp16 norm has an fp16 epsilon, so 1e-12 becomes 0."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.providers.kernels import Kernels

if TYPE_CHECKING:
    from export_model.graph.builder import Builder


_MIN_EPSILON = 2.0**-20
"""fp16 holds this epsilon, and any larger one, to within 3%."""


class CoreMLKernels(Kernels):
    def rounds_intermediates(self, node: ir.Node) -> bool:
        is_norm = q.kind(node) in ops.NORMS or q.kind(node) == "BatchNormalization"
        return is_norm and 0 < q.attr(node, "epsilon", 1e-5) < _MIN_EPSILON

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value:
        attributes = q.attrs(node) | {"epsilon": float(np.float16(q.attr(node, "epsilon")))}
        return b.op(node.op_type, *node.inputs, domain=node.domain, **attributes)

    def hazard(self, node: ir.Node) -> tuple[str, str] | None:
        if not self.rounds_intermediates(node):
            return None
        epsilon = q.attr(node, "epsilon")
        return "epsilon", f"has an epsilon of {epsilon:.3g}, which CoreML would round to fp16"
