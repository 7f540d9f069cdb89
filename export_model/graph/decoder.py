"""Finding a decoder's tensors in its graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.shapes.decoder import DecoderSpec, token_input


def port(model: ir.Model, name: str) -> ir.Value | None:
    return next((x for x in (*model.graph.inputs, *model.graph.outputs) if x.name == name), None)


def new_tokens(model: ir.Model) -> ir.Value | None:
    """The ids or the embeddings that a step adds."""
    return port(model, token_input({value.name for value in model.graph.inputs}))


def growing_caches(model: ir.Model) -> list[ir.Value]:
    """The keys and values: the inputs that come back, longer, as outputs."""
    decoder = DecoderSpec.of(model.graph)
    return [value for value in model.graph.inputs if decoder and value.name in decoder.growing]


def cache_ports(model: ir.Model) -> list[ir.Value]:
    """Those inputs, and their outputs."""
    decoder = DecoderSpec.of(model.graph)
    names = {*decoder.growing, *decoder.growing.values()} if decoder else set()
    return [x for x in (*model.graph.inputs, *model.graph.outputs) if x.name in names]


def is_group_query_attention(node: ir.Node) -> bool:
    return q.kind(node) == ops.GROUP_QUERY_ATTENTION


def has_group_query_attention(model: ir.Model) -> bool:
    return any(map(is_group_query_attention, model.graph.all_nodes()))


def one_query_attentions(model: ir.Model) -> set[ir.Node]:
    """The GroupQueryAttention nodes that never get more than one query.

    Their query's length is either fixed at 1, or is the axis that an enclosing If compares with 1.
    """

    def with_length(nodes: Iterable[ir.Node], length: q.Dim) -> Iterator[ir.Node]:
        for node in filter(is_group_query_attention, nodes):
            tensors = q.operand(node, 0), node.outputs[0]  # both are [batch, queries, width]
            if any((q.dims(tensor) or [])[1:2] == [length] for tensor in tensors):
                yield node

    found = set(with_length(model.graph.all_nodes(), 1))
    for node in model.graph.all_nodes():
        if q.kind(node) == "If" and (axis := _axis_compared_with_one(q.operand(node, 0))):
            found.update(with_length(q.attr(node, "then_branch"), axis))
    return found


def _axis_compared_with_one(condition: ir.Value) -> q.Dim:
    """Return `n`, if the condition is `n == 1` for the size of some tensor's axis."""
    test = q.made_by(condition, "Equal")
    size = test and q.made_by(test.inputs[0], "Shape")
    if not test or not size or q.scalar(test.inputs[1]) != 1:
        return None
    axes = (q.dims(q.operand(size, 0)) or [])[q.attr(size, "start") : q.attr(size, "end")]
    return axes[0] if len(axes) == 1 else None


def updates_in_place(model: ir.Model) -> bool:
    """Whether a caller may pass one buffer, of any greater length, as both past and present."""

    def ignores_length(node: ir.Node) -> bool:
        if q.kind(node) == "Shape":
            return q.attr(node, "end") in (1, 2)
        if q.kind(node) == "Slice" and node.graph is not model.graph:  # the kernel's other branch
            return any(map(is_group_query_attention, q.operand(node, 0).consumers()))
        return is_group_query_attention(node)

    caches = cache_ports(model)
    return bool(caches) and all(ignores_length(node) for x in caches for node in x.consumers())
