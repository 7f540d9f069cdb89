"""Finding the first tensor at which a graph goes wrong."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from export_model.analysis import probes
from export_model.graph import query as q
from export_model.precision.calibration import measure
from export_model.precision.fp16 import limits
from export_model.precision.fp16.emulation import EmulateFp16
from export_model.report import Diagnosis
from export_model.samples.arrays import Arrays
from export_model.sessions.reference_cpu import evaluate, in_standard_ops
from export_model.validation.criteria import compare, shortfall

_ROUNDS_TO_INFINITY = 65520.0


def tensor_names(model: ir.Model) -> list[str]:
    return [q.name_of(value) for node in model.graph for value in node.outputs]


def excerpts(
    model: ir.Model, inputs: Arrays, names: Collection[str], rounding: bool = True
) -> Arrays:
    """Excerpts of the named tensors, in graph order."""
    probed, found = probes.with_excerpts(in_standard_ops(model, EmulateFp16(rounding)), names)
    return dict(zip(found, evaluate(probed, [inputs])[0].values(), strict=True)) if found else {}


def _blame(model: ir.Model, stage: str, name: str, fault: str) -> Diagnosis:
    node = next((v.producer() for v in q.all_values(model) if v.name == name), None)
    module = q.module_of(node)
    where = [node.op_type] if node is not None else []
    where += [f"in module {module}"] if module else []
    return Diagnosis(stage, f"Tensor '{name}' ({' '.join(where)}) {fault}.", name, module)


def first_divergence(
    model: ir.Model, stage: str, actual: Arrays, expected: Arrays, floor: float
) -> Diagnosis | None:
    for name, array in actual.items():
        if name in expected and not (found := compare(array, expected[name], floor)).passed:
            return _blame(
                model, stage, name, f"is the first to diverge: it {shortfall(found, floor)}"
            )
    return None


def first_overflow(model: ir.Model, inputs: Arrays) -> Diagnosis | None:
    emulation = EmulateFp16()
    emulated = in_standard_ops(model, emulation)
    found = measure(
        emulated, lambda v: [probes.LARGEST_FINITE] * (v.name in emulation.unrounded), [inputs]
    )
    for (name, _), largest in found.items():
        if largest >= _ROUNDS_TO_INFINITY:
            fault = (
                f"overflows fp16: it reaches {largest:,.6g}, and the limit is {limits.LARGEST:,.0f}"
            )
            return _blame(model, "precision", emulation.unrounded[name], fault)
    return None


def rounding_fault(model: ir.Model, inputs: Arrays, floor: float) -> Diagnosis | None:
    """Where an fp16 graph parts from itself computed in fp32."""
    names = set(tensor_names(model))
    return first_overflow(model, inputs) or first_divergence(
        model,
        "precision",
        excerpts(model, inputs, names),
        excerpts(model, inputs, names, False),
        floor,
    )
