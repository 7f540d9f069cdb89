"""Share equal small constants, then equal nodes. Random ops are never shared."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.randomness import is_random
from export_model.graph.builder import discard
from export_model.graph.composite_ops import DOMAIN
from export_model.passes.base import Pass

_PLAIN = ("INT", "INTS", "FLOAT", "FLOATS", "STRING")


class Deduplicate(Pass):
    """Unlike onnx-ir's passes of this kind, it works inside subgraphs and trusts no unknown op."""

    name = "deduplicate"

    def run(self, model: ir.Model) -> bool:
        return sum(_share_constants(graph) | _share_nodes(graph) for graph in model.graphs()) > 0


def _share_constants(graph: ir.Graph) -> bool:
    first: dict[Hashable, ir.Value] = {}
    changed = False
    for value in graph.initializers.values():
        data = q.constant(value, q.SMALL_CONSTANT)
        if data is None or data.dtype.hasobject or value.is_graph_output() or not value.uses():
            continue
        twin = first.setdefault((value.dtype, data.shape, data.tobytes()), value)
        if twin is not value:
            value.replace_all_uses_with(twin)
            changed = True
    return changed


def _share_nodes(graph: ir.Graph) -> bool:
    first: dict[Hashable, ir.Node] = {}
    changed = False
    for node in graph:
        if node.domain not in ("", DOMAIN) or is_random(node):
            continue
        if any(found.type.name not in _PLAIN for found in node.attributes.values()):
            continue
        key = (
            q.kind(node),
            tuple(node.inputs),
            tuple(value.name == "" for value in node.outputs),  # an omitted one has no name
            repr(sorted(q.attrs(node).items())),
        )
        twin = first.setdefault(key, node)
        if twin is not node and not any(value.is_graph_output() for value in node.outputs):
            ir.convenience.replace_all_uses_with(node.outputs, twin.outputs)
            discard(node)
            changed = True
    return changed
