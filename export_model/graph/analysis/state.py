"""How a decoder's graph computes its convolution and recurrent states from those of the past."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.shapes.decoder import RECURRENT, DecoderSpec

_STATE_KERNELS = ops.contrib("CausalConvWithState LinearAttention")
"""They allow one buffer as both their past and their present state."""


def _fixed_states(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Each convolution or recurrent state, as its input and its output."""
    decoder = DecoderSpec.of(model.graph)
    ports = {x.name: x for x in (*model.graph.inputs, *model.graph.outputs)}
    return [(ports[x], ports[y]) for x, y in (decoder.fixed if decoder else {}).items()]


def recurrent_states(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    return [pair for pair in _fixed_states(model) if RECURRENT in q.name_of(pair[0])]


def can_overwrite_states(model: ir.Model) -> bool:
    """Whether each state of fixed size is read in full before its next value is written."""

    def readers(value: ir.Value) -> Iterator[ir.Node]:
        for node in q.readers(value):
            yield node
            if q.kind(node) in ops.VIEWS:  # its output may be the same memory
                yield from readers(node.outputs[0])

    for past, present in _fixed_states(model):
        writer = present.producer()
        if writer is None:
            return False
        last = [writer] if q.kind(writer) in _STATE_KERNELS else writer.predecessors()
        safe = set(q.reachable(last, ir.Node.predecessors))
        if not safe.issuperset(readers(past)):
            return False
    return True


def state_updates(past: ir.Value, present: ir.Value) -> list[ir.Node]:
    """The nodes that a state passes through, on its way from one step to the next."""
    writer = present.producer()
    if writer is None or writer.graph is None:
        return []
    before, reached, nodes = set(q.reachable([writer], ir.Node.predecessors)), {past}, []
    for node in writer.graph:
        if node in before and q.kind(node) != "Shape" and reached.intersection(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes
