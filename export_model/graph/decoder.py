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


def cache_ports(model: ir.Model) -> list[ir.Value]:
    """Those inputs, and their outputs."""
    decoder = DecoderSpec.of(model.graph)
    names = {*decoder.state, *decoder.state.values()} if decoder else set()
    return [x for x in (*model.graph.inputs, *model.graph.outputs) if x.name in names]


def is_cache_kernel(node: ir.Node) -> bool:
    return node.op_type == "GroupQueryAttention"


def one_token_nodes(model: ir.Model) -> set[ir.Node]:
    """The cache kernels of fixed one-token steps, and the branches that run only on such steps."""
    kernels = filter(is_cache_kernel, model.graph.all_nodes())
    found = {node for node in kernels if (q.dims(q.operand(node, 0)) or [])[1:2] == [1]}
    for node in model.graph.all_nodes():
        test = q.made_by(node.inputs[0], "Equal") if q.kind(node) == "If" else None
        size = test and q.made_by(test.inputs[0], "Shape")
        if test and size and q.scalar(test.inputs[1]) == 1:
            is_length = (q.attr(size, "start"), q.attr(size, "end")) == (1, 2)
            found.update(q.attr(node, "then_branch") if is_length else ())
    return found


def updates_in_place(model: ir.Model) -> bool:
    """Whether a caller may pass one buffer, of any greater length, as both past and present."""

    def ignores_length(node: ir.Node) -> bool:
        if q.kind(node) == "Shape":
            return q.attr(node, "end") in (1, 2)
        if q.kind(node) == "Slice" and node.graph is not model.graph:  # the kernel's other branch
            return any(map(is_cache_kernel, q.operand(node, 0).consumers()))
        return is_cache_kernel(node)

    caches = cache_ports(model)
    return bool(caches) and all(ignores_length(node) for x in caches for node in x.consumers())
