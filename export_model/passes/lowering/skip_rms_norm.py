"""Fuse an RMS norm, and the residual Add before it, into one kernel.

    rms_norm(x + skip) * gamma        ->  SkipSimplifiedLayerNormalization(x, skip, gamma)
    Cast(rms_norm(Cast(x))) * gamma   ->  the same in fp16, since its statistics are fp32 inside

A norm that follows no Add gets a skip of zeros, because the op without one is in no opset. The
kernel is fp32 unless the precision plan has both the norm's input and its scaling in fp16.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.ops import MICROSOFT
from export_model.passes.lowering.rms_norm import (
    FuseRmsNorm,
    RmsNorm,
    find_rms_norm,
    follow_channel_scales,
)

_OP = "SkipSimplifiedLayerNormalization"
_MIN_FP16_EPSILON = 65504.0**-2
"""Under it, the inverse deviation of a row of zeros overflows fp16."""


class FuseSkipRmsNorm(FuseRmsNorm):
    name = "fuse-skip-rms-norm"

    def emit(self, node: ir.Node, norm: RmsNorm) -> bool:
        x, result, gamma = norm.x, norm.result, norm.gamma
        narrowing, widening = q.only_reader(result, "Cast"), q.made_by(x, "Cast")
        if narrowing is not None and narrowing.outputs[0].dtype == q.FLOAT16:
            result, scales = follow_channel_scales(narrowing.outputs[0], len(gamma))
            fits = (gamma == 1).all() and norm.epsilon >= _MIN_FP16_EPSILON
            if fits and widening is not None and q.operand(widening, 0).dtype == q.FLOAT16:
                x = q.operand(widening, 0)
            gamma = np.prod([gamma, *scales], axis=0)
        add = _residual_add(x, node)
        b = Builder(add or node)
        b.metadata = dict(node.metadata_props)
        terms = q.operands(add) if add else _with_zeros(b, x, len(gamma))
        fused = b.node(
            _OP,
            *(*terms, b.const(gamma, x.dtype)),
            domain=MICROSOFT,
            outputs=4 if add else 1,
            epsilon=norm.epsilon,
        )
        y = typed_like(fused.outputs[0], terms[0])
        y = y if add else typed_like(b.Reshape(y, b.Shape(x), allowzero=1), x)
        replace(result, b.cast(y, result.dtype))
        if add:
            fused.outputs[1].name = fused.outputs[2].name = ""
            replace(x, typed_like(fused.outputs[3], x))
        return self.chose("RMS norms", node, _OP)


def rms_norm_nodes(model: ir.Model) -> set[ir.Node]:
    """Return the nodes of an fp32 graph that this pass will replace, but for scales and Adds."""
    norms = filter(None, map(find_rms_norm, model.graph.all_nodes()))
    return {node for norm in norms for node in norm.nodes}


def _residual_add(x: ir.Value, reader: ir.Node) -> ir.Node | None:
    add, shape = q.made_by(x, "Add"), q.dims(x) or []
    if add is None or add.graph is not reader.graph or len(shape) != 3:
        return None
    return add if all(q.same_dims(q.dims(term), shape) for term in q.operands(add)) else None


def _with_zeros(b: Builder, x: ir.Value, width: int) -> list[ir.Value]:
    """The kernel broadcasts a skip only over the first of three axes."""
    return [b.Reshape(x, [-1, 1, width]), b.const(np.zeros((1, 1, width)), x.dtype)]
