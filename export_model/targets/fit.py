"""Predicting which nodes a provider leaves on the CPU, and how that splits the graph."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from export_model.analysis.flops import folds_at_load
from export_model.graph import ops
from export_model.graph import query as q
from export_model.report import Fallback, Fit
from export_model.targets.coreml import fit_rules as fit_coreml
from export_model.targets.cuda import fit_rules as fit_cuda

_SHAPES = "shape arithmetic, kept on the CPU on purpose"
_IDLE = "its partition would only move data"


def predict(model: ir.Model, target: str) -> list[Fit]:
    """A prediction for each provider that a graph built for `target` is meant for."""
    providers = {"portable": ["cuda", "coreml"], "cpu": []}.get(target, [target])
    return [predict_for(model, provider) for provider in providers]


def predict_for(model: ir.Model, provider: str) -> Fit:
    fallbacks: list[Fallback] = []
    taken: set[ir.Value] = set()
    first_use: dict[ir.Value, int] = {}  # the first partition that may read each value
    partitions: dict[int, list[ir.Node]] = {}
    for node, reason in (_on_cuda if provider == "cuda" else _on_coreml)(model):
        if reason:
            fallbacks.append(Fallback(q.name_of(node), node.op_type, reason, reason == _SHAPES))
        if reason == _SHAPES:
            continue
        waits = (first_use.get(x, 0) + bool(reason and x in taken) for x in q.operands(node))
        earliest = max(waits, default=0)
        first_use |= dict.fromkeys(node.outputs, earliest)
        if not reason:
            partitions.setdefault(earliest, []).append(node)
            taken.update(node.outputs)
    idle = [
        nodes
        for nodes in partitions.values()
        if provider == "coreml" and all(node.op_type in fit_coreml.TRIVIAL for node in nodes)
    ]
    fallbacks += [Fallback(q.name_of(n), n.op_type, _IDLE) for nodes in idle for n in nodes]
    return Fit(provider, len(partitions) - len(idle), fallbacks)


def _running(model: ir.Model) -> tuple[list[ir.Node], fit_coreml.IsConstant]:
    """The nodes that are left after onnxruntime has folded constants, and a test for those."""
    folded: set[ir.Value] = set()
    nodes = []
    for node in model.graph.all_nodes():
        if folds_at_load(node, folded):
            folded.update(node.outputs)
        else:
            nodes.append(node)
    return nodes, lambda value: value in folded or q.stored(value) is not None


def _on_coreml(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Each node, with the reason that it stays on the CPU, if any."""
    nodes, is_constant = _running(model)
    for node in nodes:
        outer = node.graph is model.graph
        yield node, fit_coreml.obstacle(node, is_constant) if outer else "it is in a subgraph"


def _on_cuda(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    nodes, is_constant = _running(model)
    sizes: set[ir.Value] = set()
    for node in nodes:
        if q.kind(node) in ("Shape", "Size"):
            sizes.update(node.outputs)
        elif _is_shape_arithmetic(node, [x for x in q.operands(node) if not is_constant(x)], sizes):
            sizes.update(node.outputs)
            yield node, _SHAPES
        else:
            yield node, fit_cuda.obstacle(node, model.opset_imports.get("", ops.OPSET))


def _is_shape_arithmetic(node: ir.Node, inputs: list[ir.Value], sizes: set[ir.Value]) -> bool:
    if q.kind(node) in ("ConstantOfShape", "Expand", "Range", "Tile") or any(q.subgraphs(node)):
        return False
    return bool(inputs) and sizes.issuperset(inputs)
