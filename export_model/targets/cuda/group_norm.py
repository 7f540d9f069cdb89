"""Fuse a channels-last group norm with the Add before it and the SiLU after it.

    SiLU(GroupNorm(x + skip))  ->  SkipGroupNorm(x, gamma, beta, skip, activation=1)

The Add is taken in only if `skip` has the shape of x, or is [batch, 1, 1, channels].
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.composite_ops import GROUP_NORM
from export_model.graph.ops import MICROSOFT
from export_model.passes.base import AlgorithmPass
from export_model.targets.cuda.channels_last import GROUP_NORMS, group_norm_obstacle


class FuseGroupNorm(AlgorithmPass):
    name = "fuse-group-norm"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != GROUP_NORM:
            return False
        if not q.attr(node, "channels_last"):
            reason = group_norm_obstacle(node, self._algorithms)
            return self.declined(GROUP_NORMS, node, reason or "it is not channels-last")
        x, silu = q.operand(node, 0), q.silu_of(node.outputs[0])
        add = q.made_by(x, "Add")
        constant = all(q.stored(value) is not None for value in node.inputs[1:])
        terms = _terms(add) if add is not None and add.graph is node.graph and constant else []
        # The sum may have readers before the norm, so the fused node takes the Add's place.
        b = Builder(add if add is not None and terms else node)
        b.metadata = dict(node.metadata_props)
        gamma, beta = (_in_fp32(b, value) for value in q.operands(node)[1:])
        gives_sum = bool(terms) and (len(x.uses()) > 1 or x.is_graph_output())
        fused = b.node(
            "SkipGroupNorm" if terms else "GroupNorm",
            *(terms[:1] or [x]),
            gamma,
            beta,
            *terms[1:],
            domain=MICROSOFT,
            outputs=1 + gives_sum,
            groups=q.attr(node, "groups"),
            epsilon=q.attr(node, "epsilon"),
            activation=int(silu is not None),
            channels_last=1,
        )
        self.chose(
            GROUP_NORMS, node, fused.op_type if silu is None else f"{fused.op_type} with SiLU"
        )
        for old, new in zip((silu or node.outputs[0], x), fused.outputs, strict=False):
            replace(old, typed_like(new, x))
        return True


def _terms(add: ir.Node) -> list[ir.Value]:
    shape = q.dims(add.outputs[0]) or []
    for x, skip in (q.operands(add), q.operands(add)[::-1]):
        fits = any(
            q.same_dims(q.dims(skip), each) for each in (shape, [*shape[:1], 1, 1, *shape[3:]])
        )
        if fits and q.same_dims(q.dims(x), shape):
            return [x, skip]
    return []


def _in_fp32(b: Builder, value: ir.Value) -> ir.Value:
    """The kernel wants fp32 parameters, whatever the type of the data."""
    data = q.small_weight(value)
    return (
        b.cast(value, q.FLOAT) if data is None or value.dtype == q.FLOAT else b.const(data, q.FLOAT)
    )
