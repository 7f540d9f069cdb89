"""The interface of a graph that takes one step of writing a text."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.shapes.decoder import PAST, PRESENT


def port(model: ir.Model, name: str) -> ir.Value | None:
    return next((x for x in (*model.graph.inputs, *model.graph.outputs) if x.name == name), None)


def growing_caches(model: ir.Model) -> list[ir.Value]:
    """The inputs that come back, longer, as outputs."""
    outputs = {value.name for value in model.graph.outputs}
    caches = (x for x in model.graph.inputs if q.name_of(x).startswith(PAST))
    return [x for x in caches if q.name_of(x).replace(PAST, PRESENT) in outputs]


def updates_in_place(model: ir.Model) -> bool:
    """Whether a caller may pass one buffer, of any greater length, as both past and present."""

    def ignores_length(node: ir.Node) -> bool:
        if q.kind(node) == "Shape":
            return q.attr(node, "end") in (1, 2)
        return node.op_type == "GroupQueryAttention"

    caches = growing_caches(model)
    caches += [x for x in model.graph.outputs if q.name_of(x).startswith(PRESENT)]
    return bool(caches) and all(ignores_length(n) for cache in caches for n in cache.consumers())
