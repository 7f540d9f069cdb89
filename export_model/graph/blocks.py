"""Cutting a graph into blocks of consecutive nodes, at places where little data crosses.

In a transformer that is the residual stream between two layers. In a UNet the skip connections
cross too. Nothing here knows an architecture.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from export_model.graph import query as q

_BLOCKS = 32
"""About how many blocks a graph is cut into, within the next limits on the weights of each."""
FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 19, 1 << 27
_CUT_RANGE = 0.5, 3
"""A cut is looked for between these multiples of a block's intended size."""
_NEARLY_AS_GOOD = 1.25
"""The first place is taken where at most this multiple of the least amount of data crosses."""
_DYNAMIC_SIZE, _UNKNOWN_SIZE = 64, 1 << 20
"""The assumed size of a dynamic axis, and of a tensor whose rank is unknown."""
_CANNOT_CROSS = 1 << 128
"""The size given to what a session cannot hand to the next, such as a sequence."""


@dataclass(frozen=True)
class Block:
    """A part of a graph. It shares that graph's nodes, so it can be serialized but not edited."""

    model: ir.Model
    inputs: list[str]
    """Inputs of the whole graph, and outputs of earlier blocks."""
    outputs: list[str]
    """Outputs of the whole graph, and what later blocks read."""


def cut_into_blocks(model: ir.Model) -> list[Block]:
    """Return blocks that give the graph's outputs when they are run in order.

    The graph must not be random, since a node may be repeated in several blocks.
    """
    graph = model.graph
    reads = {node: list(dict.fromkeys(_reads(node, graph))) for node in graph}
    constants = {value for value in graph.initializers.values() if not value.is_graph_input()}
    nodes = []
    for node in graph:  # one that reads only constants is repeated in each block that needs it
        if constants.issuperset(reads[node]):
            constants.update(node.outputs)
        else:
            nodes.append(node)

    def constant_sources(values: Sequence[ir.Value]) -> list[ir.Value]:
        def sources(value: ir.Value) -> list[ir.Value]:
            producer = value.producer()
            return [] if producer is None else reads[producer]

        return list(q.reachable((value for value in values if value in constants), sources))

    weights = [sum(map(_stored_size, constant_sources(reads[node]))) for node in nodes]
    last_read = {value: index for index, node in enumerate(nodes) for value in reads[node]}
    cuts = _choose_cuts(weights, _crossing_sizes(nodes, last_read))
    if not cuts:
        return [Block(model, _names(graph.inputs), _names(graph.outputs))]
    positions = {node: index for index, node in enumerate(graph)}
    computed = {value for node in nodes for value in node.outputs}
    blocks = []
    for start, end in itertools.pairwise([0, *cuts, len(nodes)]):
        made = dict.fromkeys(value for node in nodes[start:end] for value in node.outputs)
        outputs = [x for x in made if x.is_graph_output() or last_read.get(x, -1) >= end]
        needed = [value for node in nodes[start:end] for value in reads[node] if value not in made]
        if end == len(nodes):
            passed_through = [value for value in graph.outputs if value not in computed]
            outputs, needed = outputs + passed_through, needed + passed_through
        inputs = [value for value in dict.fromkeys(needed) if value not in constants]
        sources = constant_sources(needed)
        producers = filter(None, (value.producer() for value in sources))
        view = ir.GraphView(
            inputs,
            outputs,
            nodes=sorted({*nodes[start:end], *producers}, key=positions.__getitem__),
            initializers=[value for value in (*inputs, *sources) if value.is_initializer()],
            opset_imports=dict(model.opset_imports),
            name=graph.name,
        )
        if outputs:
            functions = list(model.functions.values())
            part = ir.Model(view, ir_version=model.ir_version, functions=functions)  # type: ignore[arg-type]
            blocks.append(Block(part, _names(inputs), _names(outputs)))
    return blocks


def _names(values: Sequence[ir.Value]) -> list[str]:
    return list(map(q.name_of, values))


def _reads(node: ir.Node, graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the values of `graph` that a node or its subgraphs read."""
    yield from q.operands(node)
    for body in q.subgraphs(node):
        for inner in body.all_nodes():
            yield from (value for value in q.operands(inner) if value.graph is graph)


def _stored_size(value: ir.Value) -> int:
    return value.const_value.size if value.is_initializer() and value.const_value else 0


def _crossing_sizes(nodes: Sequence[ir.Node], last_read: Mapping[ir.Value, int]) -> list[int]:
    """Return how many values cross a cut before each node."""
    changes = [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        for value in filter(last_read.__contains__, node.outputs):
            size = _typical_size(value)
            changes[index + 1] += size
            changes[last_read[value] + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


def _typical_size(value: ir.Value) -> int:
    if not q.is_plain_tensor(value):
        return _CANNOT_CROSS
    dims = q.dims(value)
    if dims is None:
        return _UNKNOWN_SIZE
    return math.prod(dim if isinstance(dim, int) else _DYNAMIC_SIZE for dim in dims)


def _choose_cuts(weights: Sequence[int], crossing: Sequence[int]) -> list[int]:
    """Return the index of each later block's first node."""
    before = list(itertools.accumulate(weights, initial=0))
    size = min(max(before[-1] // _BLOCKS, FEWEST_WEIGHTS), _MOST_WEIGHTS)
    least, most = (size * factor for factor in _CUT_RANGE)
    places = [
        index
        for index, values in enumerate(crossing)
        if values < _CANNOT_CROSS and before[-1] - before[index] >= least
    ]
    cuts = [0]
    while True:
        first = bisect.bisect_left(places, before[cuts[-1]] + least, key=before.__getitem__)
        if first == len(places) or before[-1] - before[cuts[-1]] <= most:
            return cuts[1:]
        limit = max(before[cuts[-1]] + most, before[places[first]])
        window = places[first : bisect.bisect_right(places, limit, key=before.__getitem__)]
        smallest = min(crossing[index] for index in window)
        cuts.append(next(i for i in window if crossing[i] <= _NEARLY_AS_GOOD * smallest))
