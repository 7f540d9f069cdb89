"""Predicting which nodes a provider leaves on the CPU, and how that splits the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.flops import folds_at_load
from export_model.providers.lookup import provider_named
from export_model.providers.provider import Provider
from export_model.report import Fallback, Fit

SHAPE_ARITHMETIC = "shape arithmetic, kept on the CPU on purpose"
IsConstant = Callable[[ir.Value], bool]


def predict(model: ir.Model, providers: Iterable[str]) -> list[Fit]:
    """Predict the partitions and the CPU fallbacks on each of the named providers."""
    return [predict_for(model, provider_named(name)) for name in providers]


def predict_for(model: ir.Model, provider: Provider) -> Fit:
    fallbacks: list[Fallback] = []
    taken: set[ir.Value] = set()
    first_use: dict[ir.Value, int] = {}  # the first partition that may read each value
    partitions: dict[int, list[ir.Node]] = {}
    for node, reason in provider.obstacles(model):
        is_shape_arithmetic = reason == SHAPE_ARITHMETIC
        if reason:
            fallbacks.append(Fallback(q.name_of(node), node.op_type, reason, is_shape_arithmetic))
        if is_shape_arithmetic:
            continue
        waits = (first_use.get(x, 0) + bool(reason and x in taken) for x in q.operands(node))
        earliest = max(waits, default=0)
        first_use |= dict.fromkeys(node.outputs, earliest)
        if not reason:
            partitions.setdefault(earliest, []).append(node)
            taken.update(node.outputs)
    kept = 0
    for nodes in partitions.values():
        if reason := provider.partition_obstacle(nodes):
            fallbacks += [Fallback(q.name_of(node), node.op_type, reason) for node in nodes]
        else:
            kept += 1
    return Fit(provider.name, kept, fallbacks)


def running_nodes(model: ir.Model) -> tuple[list[ir.Node], IsConstant]:
    """Return the nodes left after onnxruntime folds constants, and a test for those constants."""
    folded: set[ir.Value] = set()
    nodes = []
    for node in model.graph.all_nodes():
        if folds_at_load(node, folded):
            folded.update(node.outputs)
        else:
            nodes.append(node)
    return nodes, lambda value: value in folded or q.stored(value) is not None
