"""Finding a decoder's tensors in its graph."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.shapes.decoder import DecoderSpec


def port(model: ir.Model, name: str) -> ir.Value | None:
    return next((x for x in (*model.graph.inputs, *model.graph.outputs) if x.name == name), None)


def growing_caches(model: ir.Model) -> list[ir.Value]:
    """The inputs that come back, longer, as outputs."""
    decoder = DecoderSpec.of(model.graph)
    return [value for value in model.graph.inputs if decoder and value.name in decoder.state]


def updates_in_place(model: ir.Model) -> bool:
    """Whether a caller may pass one buffer, of any greater length, as both past and present."""

    def ignores_length(node: ir.Node) -> bool:
        if q.kind(node) == "Shape":
            return q.attr(node, "end") in (1, 2)
        return node.op_type == "GroupQueryAttention"

    if (decoder := DecoderSpec.of(model.graph)) is None:
        return False
    caches = (port(model, name) for pair in decoder.state.items() for name in pair)
    return all(ignores_length(node) for cache in caches if cache for node in cache.consumers())
