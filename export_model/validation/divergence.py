"""Finding the first tensor at which a graph goes wrong."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import observers
from export_model.passes.base import Pass
from export_model.report import Diagnosis
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria


def tensor_names(model: ir.Model) -> set[str]:
    return {q.name_of(value) for node in model.graph for value in node.outputs}


def tensor_samples(
    model: ir.Model, inputs: Arrays, names: Collection[str], emulation: Pass | None = None
) -> Arrays:
    """Run the graph, and return a part of each named tensor, in graph order."""
    observed, order = observers.with_tensor_samples(in_standard_ops(model, emulation), names)
    return dict(zip(order, evaluate(observed, [inputs])[0].values(), strict=True)) if order else {}


def tensor_diagnosis(model: ir.Model, stage: str, name: str, fault: str) -> Diagnosis:
    """Describe a fault in the tensor `name`, with the op and the module that compute it."""
    node = next((value.producer() for value in q.all_values(model) if value.name == name), None)
    module = q.module_of(node)
    where = filter(None, ["" if node is None else node.op_type, module and f"in module {module}"])
    return Diagnosis(stage, f"Tensor '{name}' ({' '.join(where)}) {fault}.", name, module)


def first_divergence(
    model: ir.Model, stage: str, actual: Arrays, expected: Arrays, criteria: Criteria
) -> Diagnosis | None:
    for name, array in actual.items():
        if name in expected and not (result := criteria.compare(array, expected[name])).passed:
            fault = f"is the first to diverge: it {result.shortfall}"
            return tensor_diagnosis(model, stage, name, fault)
    return None
