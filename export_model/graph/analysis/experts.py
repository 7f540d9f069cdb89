"""A mixture of experts in a graph: its layers, and the routers that choose among them."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.composite_ops import EXPERT_MATMUL


class ExpertLayer(NamedTuple):
    """The names of the tensors between which one layer's experts lie."""

    module: str
    rows: str
    """A row for each token and each expert that it chose, sorted by expert."""
    experts: str
    """Each row's expert."""
    results: str
    """What the experts give for those rows, before the router's weights apply."""


class LoweredExpert(NamedTuple):
    experts: ir.Value
    """Each row's expert, for all the rows of the layer."""
    parts: int
    """If each Split on its way divided them evenly, this one would get one of so many parts."""


def lowered_expert(matmul: ir.Node) -> LoweredExpert | None:
    """Recognize one of the MatMuls that an `ExpertMatMul` was lowered to."""
    rows, experts, parts = q.operand(matmul, 0), None, 1
    while split := q.made_by(q.behind(rows, "Cast", "Gather", "Reshape", "Transpose"), "Split"):
        counts = q.made_by(q.behind(q.operands(split)[-1], "Slice", "Split"), "ScatterElements")
        if counts is None:
            break
        rows, experts, parts = q.operand(split, 0), counts.inputs[1], parts * len(split.outputs)
    return None if experts is None else LoweredExpert(experts, parts)


def _expert_matmuls(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in q.all_nodes(graph) if q.kind(node) == EXPERT_MATMUL]


def has_experts(graph: ir.Graph) -> bool:
    """Tell whether a graph that is not lowered yet has a mixture of experts."""
    return bool(_expert_matmuls(graph))


def reads_own_neurons(matmul: ir.Node) -> bool:
    """Tell whether an `ExpertMatMul` is a second projection, whose rows the first one gave."""

    def sources(node: ir.Node) -> list[ir.Node]:
        return [] if q.kind(node) in ("Gather", EXPERT_MATMUL) else list(node.predecessors())

    earlier = q.reachable(filter(None, [q.operand(matmul, 0).producer()]), sources)
    return any(q.kind(node) == EXPERT_MATMUL for node in earlier)


def expert_modules(graph: ir.Graph) -> set[str]:
    return set(map(q.module_of, _expert_matmuls(graph)))


def expert_layers(graph: ir.Graph) -> list[ExpertLayer]:
    """Return each module's first call, in a graph that is not lowered yet, outside subgraphs."""
    layers: dict[str, ExpertLayer] = {}
    for node in graph:
        if q.kind(node) == EXPERT_MATMUL and (module := q.module_of(node)) not in layers:
            tensors = (*q.operands(node)[:2], _results_after(node))
            layers[module] = ExpertLayer(module, *map(q.name_of, tensors))
    return list(layers.values())


def _results_after(first: ir.Node) -> ir.Value:
    """Follow the rows to the Gather that puts them back in the order of the tokens."""
    later = q.reachable([first], lambda node: (y for x in node.outputs for y in q.readers(x)))
    gather = next(x for x in later if q.kind(x) == "Gather" and q.stored(x.inputs[1]) is None)
    return q.operand(gather, 0)


def router_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes that choose the experts, back to the MatMuls that give their scores."""

    def sources(node: ir.Node) -> list[ir.Node]:
        if q.kind(node) in ops.HEAVY or q.kind(node) in ("Shape", "Size"):
            return []
        return list(node.predecessors())

    lowered = (lowered_expert(node) for node in q.all_nodes(graph) if q.kind(node) == "MatMul")
    choices = [q.operand(node, 1) for node in _expert_matmuls(graph)]
    choices += [expert.experts for expert in lowered if expert is not None]
    return list(q.reachable(filter(None, (value.producer() for value in choices)), sources))


def inactive_weights(graph: ir.Graph) -> int:
    """Count the weights of the experts that one token does not choose."""
    count = 0
    for node in _expert_matmuls(graph):
        weights = q.operands(node)[2:]
        count += math.prod(q.static_shape(weights[0]) or [0]) * (len(weights) - q.attr(node, "k"))
    return count
