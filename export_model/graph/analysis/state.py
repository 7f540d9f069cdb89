"""Finding the state that a graph takes and gives at each step, and the nodes that update it.

A decoder's ports name its convolution and recurrent states. In other graphs `state_pairs` guesses.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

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


def state_pairs(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Each float input that a caller could feed from an output, with that output.

    The output has the input's shape and depends on it. State usually comes last on both sides, and
    in the same order, so they are paired from the end. At least one input is left for the data.
    """
    pairs: dict[ir.Value, ir.Value] = {}
    for given in reversed(graph.inputs):
        if given.dtype is None or not given.dtype.is_floating_point():
            continue
        uses = q.uses_downstream(given, lambda node: q.kind(node) not in ("Shape", "Size"))
        reached = {x for node, _ in uses for x in node.outputs} - set(pairs.values())
        for result in reversed(graph.outputs):
            if result in reached and result.dtype == given.dtype and _may_fit(result, given):
                pairs[given] = result
                break
    unnamed = [x for x in graph.inputs if not _is_named_as_state(x)]
    if pairs and len(pairs) == len(graph.inputs):
        del pairs[(unnamed or list(graph.inputs))[0]]
    if len(graph.outputs) == 1 and unnamed and unnamed[0] is graph.inputs[0]:
        pairs.pop(unnamed[0], None)  # the data of a layer or a denoiser, as in f(x, t)
    return pairs


def _is_named_as_state(value: ir.Value) -> bool:
    words = q.name_of(value).lower().split("_")
    return not {"c", "cache", "carry", "h", "hx", "memory", "state"}.isdisjoint(words)


def _may_fit(result: ir.Value, given: ir.Value) -> bool:
    ours, theirs = q.dims(result), q.dims(given)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    both_static = (pair for pair in zip(ours, theirs, strict=True) if set(map(type, pair)) == {int})
    return all(a == b for a, b in both_static)


def carrying_nodes(given: ir.Value, result: ir.Value) -> list[ir.Node]:
    """The nodes on paths from a state input to its output that pass no layer with weights.

    Their rounding adds up from step to step. Empty if those paths only move values, as to a cache.
    """
    light = ops.MOVEMENT | ops.BROADCASTING | ops.names("Cast Clip Neg ScatterElements ScatterND")
    after = {node for node, _ in q.uses_downstream(given, lambda node: q.kind(node) in light)}

    def on_path(nodes: Iterable[ir.Node | None]) -> list[ir.Node]:
        return [node for node in nodes if node in after and q.kind(node) in light]

    found = list(q.reachable(on_path([result.producer()]), lambda x: on_path(x.predecessors())))
    return found if any(q.kind(node) in ops.ARITHMETIC for node in found) else []
