"""Finding a precision scheme by its name, or by the arithmetic that a graph holds."""

from __future__ import annotations

import pkgutil

import onnx_ir as ir

from export_model.catalog import SCHEMES
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.precision.scheme import Scheme
from export_model.providers.kernels import Kernels
from export_model.providers.lookup import host
from export_model.report import Report


def scheme_named(name: str, kernels: Kernels | None = None) -> Scheme:
    return pkgutil.resolve_name(SCHEMES[name].location)(name, kernels or Kernels())


def emulated_scheme(model: ir.Model, kernels: Kernels) -> Scheme | None:
    """Return the scheme whose rounding the CPU would hide in this graph, whoever exported it."""
    schemes = (scheme_named(name, kernels) for name in SCHEMES)
    return next((scheme for scheme in schemes if scheme.emulation(model) is not None), None)


def emulation_for(model: ir.Model, kernels: Kernels, rounding: bool = True) -> Pass | None:
    scheme = emulated_scheme(model, kernels)
    return None if scheme is None else scheme.emulation(model, rounding)


def fp32_fallback(model: ir.Model, report: Report | None = None) -> Pass | None:
    """Return a pass that makes the graph compute in fp32, if this CPU's kernels are too coarse."""
    kernels = host().kernels
    if not kernels.sums_in_fp16:
        return None
    typed = with_known_types(model)
    scheme = emulated_scheme(typed, kernels)
    return None if scheme is None else scheme.fp32_fallback(typed, report)
