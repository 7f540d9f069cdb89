"""Which of WebGPU's fp16 kernels we emulate, and which are unsafe whatever the samples show."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.base import Pass
from export_model.passes.lowering.attention import LowerAttention
from export_model.passes.lowering.fused_ops import ExpandFusedOps
from export_model.passes.lowering.group_norm import LowerGroupNorm
from export_model.providers import running_sums
from export_model.providers.webgpu.kernel_steps import EMULATIONS, MEANS

_SUMS = MEANS | ops.names(
    "CumSum LpNormalization ReduceL1 ReduceL2 ReduceLogSum ReduceProd ReduceSum ReduceSumSquare"
)
_UNMODELLED = ops.RECURRENT | ops.names(
    "Acosh Asinh Atanh Cosh DFT ReduceLogSumExp Sinh ThresholdedRelu"
)
"""In fp16 these lose many digits, or their shaders do not compile."""
_MIN_EPSILON = 65504.0**-2
"""Under it, the inverse deviation of a constant row overflows fp16."""
_MAX_SOFTMAX_LENGTH = 1 << 14


class WebGpuKernels(running_sums.Fp16SumKernels):
    def rounds_intermediates(self, node: ir.Node) -> bool:
        if q.kind(node) == "Sigmoid":
            return any(q.kind(reader) == "Mul" for reader in q.readers(node.outputs[0]))
        return q.kind(node) in EMULATIONS or q.kind(node) in ops.LINEAR_OPS

    def unmodelled(self, node: ir.Node) -> bool:
        if q.kind(node) == "Einsum":
            return len(node.inputs) > 2
        if q.kind(node) == "Resize":
            return q.attr(node, "mode") == "cubic"
        return q.kind(node) in _UNMODELLED

    def decompositions(self) -> list[Pass]:
        return [ExpandFusedOps(), LowerAttention(), LowerGroupNorm()]

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value | None:
        if self.unmodelled(node):
            return None
        if q.kind(node) in ops.LINEAR_OPS:
            return running_sums.emulate_linear(b, node, self.seed)
        return EMULATIONS[q.kind(node)](b, node)

    def hazard(self, node: ir.Node) -> tuple[str, str] | None:
        kind = q.kind(node)
        if self.unmodelled(node):
            return "kernel", f"WebGPU's fp16 {kind} is not known to be accurate"
        if kind in _SUMS or _is_long_softmax(node):
            return "sum", f"WebGPU's {kind} would hold its sum in fp16"
        # The residual goes with its norm, so that the two can still be fused.
        norm = _layer_norm_after(node) or node
        epsilon = q.attr(norm, "epsilon", 1e-5)
        if q.kind(norm) in ops.NORMS and epsilon < _MIN_EPSILON:
            return "epsilon", f"an epsilon of {epsilon:.3g} lets WebGPU's fp16 norm give NaN"
        return None

    def largest_running_sum(self, b: Builder, node: ir.Node) -> ir.Value | None:
        if q.kind(node) in ops.LINEAR_OPS and node.outputs[0].dtype == q.FLOAT:
            return None if self.unmodelled(node) else running_sums.sum_bound(b, node)
        return None


def _is_long_softmax(node: ir.Node) -> bool:
    if q.kind(node) not in ("LogSoftmax", "Softmax"):
        return False
    dims = q.dims(q.operand(node, 0))
    length = dims[q.attr(node, "axis", -1)] if dims else None
    return not isinstance(length, int) or length > _MAX_SOFTMAX_LENGTH


def _layer_norm_after(node: ir.Node) -> ir.Node | None:
    """Return the layer norm that an Add feeds, directly or through one more Add."""
    if q.kind(node) != "Add":
        return None
    last = q.only_reader(node.outputs[0], "Add") or node
    return next((n for n in q.readers(last.outputs[0]) if q.kind(n) == "LayerNormalization"), None)
