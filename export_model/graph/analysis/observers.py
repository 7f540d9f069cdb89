"""Copies of a graph that report on their own tensors.

Each tensor is reduced right after it is made, so activations are never all held in memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.bodies import CONTROL_FLOW, add_output
from export_model.graph.builder import Builder, begin_edit

LARGEST = "largest"
LARGEST_FINITE = "largest finite"
NOT_FINITE = "not finite"
"""1 if any element is, and otherwise 0."""
SMALLEST = "smallest"
"""Reported negated, so that every statistic merges by its maximum."""

StatisticKey = tuple[str, str]
"""A tensor's name, and a statistic of its magnitudes."""
Observer = Callable[[Builder, ir.Node], ir.Value | None]
"""Builds an fp32 tensor that tells something about a node; None for a node of no interest."""
_SAMPLE_SIZE = 4096


def add_observers(model: ir.Model, observer: Observer) -> dict[str, str]:
    """Add each node's observer, and map its name to the node's. A later pass would prune them."""
    begin_edit(model)
    found = {
        node: observer(Builder(node, after=True), node) for node in list(model.graph.all_nodes())
    }
    return {q.name_of(value): q.name_of(node) for node, value in found.items() if value is not None}


def with_statistics(
    model: ir.Model, wanted: Callable[[ir.Value], Collection[str]]
) -> tuple[ir.Model, list[StatisticKey]]:
    """A copy whose only output holds the statistics; -inf for a tensor that was never computed."""
    copy = model.clone()
    begin_edit(copy)
    probes, vector = _probe_graph(copy.graph, wanted)
    copy.graph.outputs.clear()
    copy.graph.outputs.append(vector)
    return copy, probes


def _probe_graph(
    graph: ir.Graph, wanted: Callable[[ir.Value], Collection[str]]
) -> tuple[list[StatisticKey], ir.Value]:
    nodes = list(graph)
    values = [*graph.inputs, *(value for node in nodes for value in node.outputs)]
    requests = [
        (value, stat) for value in values if q.is_tensor(value, q.FLOAT) for stat in wanted(value)
    ]
    probes = [(q.name_of(value), stat) for value, stat in requests]
    parts = [_statistic(value, stat) for value, stat in requests]
    for node in nodes:
        if q.kind(node) in CONTROL_FLOW:
            inner, vector = _probe_bodies(node, wanted)
            probes += inner
            parts.append(vector)
    b = Builder.at_end(graph, "statistics")
    # The leading element keeps the vector from being empty.
    vector = b.Concat(b.const([0], q.FLOAT), *parts, axis=0)
    vector.type, vector.shape = ir.TensorType(q.FLOAT), ir.Shape([len(probes) + 1])
    return [("", ""), *probes], vector


def _statistic(value: ir.Value, stat: str) -> ir.Value:
    b = Builder.following(value)
    flat = b.Reshape(value, [-1])
    if stat == SMALLEST:
        return b.Neg(b.ReduceMin(b.Abs(flat)))
    if stat == NOT_FINITE:
        return b.ReduceMax(b.cast(b.Not(b.Less(b.Abs(flat), math.inf)), q.FLOAT))
    if stat == LARGEST_FINITE:
        return b.ReduceMax(b.Where(b.Less(b.Abs(flat), math.inf), b.Abs(flat), 0.0))
    return b.Max(b.ReduceMax(flat), b.Neg(b.ReduceMin(flat)))


def _probe_bodies(
    node: ir.Node, wanted: Callable[[ir.Value], Collection[str]]
) -> tuple[list[StatisticKey], ir.Value]:
    """Carry the bodies' statistics out through one more output of the node."""
    found = {body: _probe_graph(body, wanted) for body in q.subgraphs(node)}
    probes = [probe for inner, _ in found.values() for probe in inner]
    joined = {}
    for body, (_, vector) in found.items():
        unseen = (np.full(len(inner), -np.inf, np.float32) for inner, _ in found.values())
        parts = [
            vector if other is body else filler for other, filler in zip(found, unseen, strict=True)
        ]
        joined[body] = Builder.at_end(body, "statistics").Concat(*parts, axis=0)
    return probes, add_output(node, joined, "ReduceMax")


def tensor_sample(array: np.ndarray) -> np.ndarray:
    """A few thousand evenly spaced elements."""
    return array.reshape(-1)[:: array.size // _SAMPLE_SIZE * 2 + 1].copy()


def with_tensor_samples(model: ir.Model, names: Collection[str]) -> tuple[ir.Model, list[str]]:
    """A copy that outputs each named tensor's `tensor_sample`, and their names in graph order."""
    copy = model.clone()
    begin_edit(copy)
    named = (value for node in copy.graph for value in node.outputs if value.name in names)
    values = list(filter(q.is_plain_tensor, named))
    copy.graph.outputs.clear()
    for value in values:
        b = Builder.following(value)
        flat = b.Reshape(value, [-1])
        size = b.Shape(flat)
        copy.graph.outputs.append(
            b.Slice(flat, [0], size, [0], b.Add(b.Mul(b.Div(size, _SAMPLE_SIZE), 2), 1))
        )
    return copy, [q.name_of(value) for value in values]
