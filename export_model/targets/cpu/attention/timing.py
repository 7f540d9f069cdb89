"""Timing each attention as the fused op and as plain MatMuls, each in a graph of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import end_edit, new_model
from export_model.graph.composite_ops import ATTENTION, DOMAIN
from export_model.passes import order
from export_model.passes.base import run_passes
from export_model.passes.lowering import multi_head
from export_model.shapes.axes import Shapes
from export_model.targets.cpu.attention.fused_attention import AttentionChoice, FuseCpuAttention
from export_model.targets.target import LayerTimer

_WORTHWHILE = 0.95
"""The fused op needs far less memory, so MatMuls must take at most this part of its time."""


def time_attentions(
    model: ir.Model, shapes: Shapes, timer: LayerTimer
) -> dict[str, AttentionChoice]:
    """Return the faster form of each attention, by node name, for the tensors' `shapes`."""
    choices = {}
    for node in model.graph.all_nodes():
        if q.kind(node) != ATTENTION or multi_head.heads_of(node) is None:
            continue
        if not all(x.name in shapes for x in q.operands(node)):
            continue
        layer = [shapes[q.name_of(x)] for x in q.operands(node)], q.attr(node, "causal", 0)
        graphs = {
            name: functools.partial(_alone, *layer, fused=name == "fused")
            for name in ("fused", "plain")
        }
        times = timer(f"attention: {layer}", graphs)
        gain = times["plain"] / times["fused"]
        reason = f"the fused op was timed {gain:.2f} times as fast as MatMul"
        choices[q.name_of(node)] = AttentionChoice(fused=gain > _WORTHWHILE, reason=reason)
    return choices


def _alone(shapes: Sequence[Sequence[int]], causal: int, fused: bool) -> ir.Model:
    model, b = new_model("layer")
    inputs = model.graph.inputs
    inputs.extend(ir.val(b.name(), q.FLOAT, list(shape)) for shape in shapes)
    scale = shapes[0][-1] ** -0.5
    node = b.node(ATTENTION.rpartition(".")[2], *inputs, domain=DOMAIN, scale=scale, causal=causal)
    model.graph.outputs.append(node.outputs[0])
    end_edit(model)
    choices = {q.name_of(node): AttentionChoice(fused=fused, reason="")}
    run_passes(model, order.finishing([FuseCpuAttention(choices)]))
    return model
