"""Precision schemes by name, and by the arithmetic that a graph holds."""

from __future__ import annotations

import pkgutil

import onnx_ir as ir

from export_model.catalog import ARM, SCHEMES
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.precision.scheme import Scheme
from export_model.providers.kernels import Kernels
from export_model.providers.lookup import host
from export_model.report import Report
from export_model.targets.lookup import planned_for


def scheme_named(name: str, kernels: Kernels | None = None) -> Scheme:
    return pkgutil.resolve_name(SCHEMES[name].location)(name, kernels or Kernels())


def emulated_scheme(model: ir.Model, kernels: Kernels) -> Scheme | None:
    """The scheme whose rounding the CPU would hide in this graph, whoever wrote it."""
    schemes = (scheme_named(name, kernels) for name in SCHEMES)
    return next((scheme for scheme in schemes if scheme.emulation(model) is not None), None)


def emulation_for(model: ir.Model, kernels: Kernels, rounding: bool = True) -> Pass | None:
    scheme = emulated_scheme(model, kernels)
    return None if scheme is None else scheme.emulation(model, rounding)


def fp32_fallback(model: ir.Model, report: Report | None = None) -> Pass | None:
    """The pass that a graph needs on this CPU, if that sums in fp16 and the graph may not bear it.

    It needs none if it was validated for that. A forecast will do if no node is unsafe there.
    """
    if not (kernels := host().kernels).sums_in_fp16:
        return None
    nodes = with_known_types(model).graph.all_nodes()
    halves = [node for node in nodes if node.outputs[0].dtype == q.FLOAT16]
    has_hazard = any(map(kernels.hazard, halves))
    if not has_hazard and not any(map(kernels.rounds_inside, halves)):
        return None
    holds = report is not None and any(x.provider == ARM and x.holds for x in report.forecasts)
    if holds and (not has_hazard or planned_for(report).name == ARM):
        return None
    return ComputeInFp32()


class ComputeInFp32(Pass):
    """Make an fp16 graph compute in fp32. Its inputs and outputs keep their types."""

    name = "compute-in-fp32"

    def run(self, model: ir.Model) -> bool:
        if (widening := emulation_for(model, Kernels(), rounding=False)) is None:
            return False
        outputs = model.graph.outputs
        narrow = [index for index, value in enumerate(outputs) if q.is_tensor(value, q.FLOAT16)]
        widening.run(model)
        for index in narrow:
            if (value := outputs[index]).dtype == q.FLOAT:
                b = Builder.following(value)
                outputs[index] = result = b.cast(value, q.FLOAT16)
                value.name, result.name = b.name(), value.name
                result.type, result.shape = ir.TensorType(q.FLOAT16), value.shape
        return True
