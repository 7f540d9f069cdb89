"""Finding a decoder's tensors in its graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.shapes.decoder import RECURRENT, DecoderSpec, token_input

_STATE_KERNELS = ops.contrib("CausalConvWithState LinearAttention")
"""They allow one buffer as both their past and their present state."""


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


def _fixed_states(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Each convolution or recurrent state, as its input and its output."""
    decoder = DecoderSpec.of(model.graph)
    ports = {x.name: x for x in (*model.graph.inputs, *model.graph.outputs)}
    return [(ports[x], ports[y]) for x, y in (decoder.fixed if decoder else {}).items()]


def recurrent_states(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    return [pair for pair in _fixed_states(model) if RECURRENT in q.name_of(pair[0])]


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
        safe = _ancestors(writer) | ({writer} if q.kind(writer) in _STATE_KERNELS else set())
        if not safe.issuperset(readers(past)):
            return False
    return True


def state_updates(past: ir.Value, present: ir.Value) -> list[ir.Node]:
    """The nodes that a state passes through, on its way from one step to the next."""
    writer = present.producer()
    if writer is None or writer.graph is None:
        return []
    before, reached, nodes = _ancestors(writer) | {writer}, {past}, []
    for node in writer.graph:
        if node in before and q.kind(node) != "Shape" and reached.intersection(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _ancestors(node: ir.Node) -> set[ir.Node]:
    found, pending = set[ir.Node](), [node]
    while pending:
        new = set(pending.pop().predecessors()) - found
        found |= new
        pending += new
    return found
