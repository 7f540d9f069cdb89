"""Predicting, with no hardware, which nodes a provider leaves on the CPU and how that splits the
graph.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.analysis import fit_coreml, fit_cuda
from export_model.graph import ops
from export_model.graph import query as q
from export_model.report import Fallback, Fit


def predict(model: ir.Model, target: str) -> list[Fit]:
    """A prediction for each provider that a graph built for `target` is meant for."""
    providers = {"portable": ["cuda", "coreml"], "cpu": []}.get(target, [target])
    return [predict_for(model, provider) for provider in providers]


def predict_for(model: ir.Model, provider: str) -> Fit:
    constants: set[ir.Value] = set()
    sizes: set[ir.Value] = set()
    taken: set[ir.Value] = set()
    fallbacks: list[Fallback] = []
    waits: dict[ir.Value, int] = {}
    """For each value, the first partition that may use it."""
    partitions: dict[int, list[ir.Node]] = {}

    def is_constant(value: ir.Value) -> bool:
        return value in constants or q.stored(value) is not None

    for node in model.graph.all_nodes():
        inputs = q.operands(node)
        if (
            all(map(is_constant, inputs))
            and q.kind(node) not in ops.RANDOM
            and not any(q.subgraphs(node))
        ):
            constants.update(node.outputs)  # folded before the graph is partitioned
            continue
        if provider == "cuda" and q.kind(node) in ("Shape", "Size"):
            sizes.update(node.outputs)
            continue
        if provider == "cuda" and _is_shape_arithmetic(
            node, [x for x in inputs if not is_constant(x)], sizes
        ):
            sizes.update(node.outputs)
            fallbacks.append(
                Fallback(
                    q.name_of(node),
                    node.op_type,
                    "shape arithmetic, kept on the CPU on purpose",
                    True,
                )
            )
            continue
        if provider == "cuda":
            reason = fit_cuda.obstacle(node, model.opset_imports.get("", ops.OPSET))
        else:
            reason = (
                fit_coreml.obstacle(node, is_constant)
                if node.graph is model.graph
                else "it is in a subgraph"
            )
        earliest = max((waits.get(x, 0) + bool(reason and x in taken) for x in inputs), default=0)
        waits |= dict.fromkeys(node.outputs, earliest)
        if reason:
            fallbacks.append(Fallback(q.name_of(node), node.op_type, reason))
        else:
            partitions.setdefault(earliest, []).append(node)
            taken.update(node.outputs)
    kept = len(partitions)
    for nodes in partitions.values():
        if provider == "coreml" and all(node.op_type in fit_coreml.TRIVIAL for node in nodes):
            fallbacks += [
                Fallback(q.name_of(n), n.op_type, "its partition would only move data")
                for n in nodes
            ]
            kept -= 1
    return Fit(provider, kept, fallbacks)


def _is_shape_arithmetic(node: ir.Node, inputs: list[ir.Value], sizes: set[ir.Value]) -> bool:
    makes_data = q.kind(node) in ("ConstantOfShape", "Expand", "Range", "Tile") or any(
        q.subgraphs(node)
    )
    return bool(inputs) and sizes.issuperset(inputs) and not makes_data
