"""Precision schemes by name, and by the arithmetic that a graph holds."""

from __future__ import annotations

import pkgutil

import onnx_ir as ir

from export_model.catalog import SCHEMES
from export_model.passes.base import Pass
from export_model.precision.scheme import Scheme
from export_model.targets.kernels import Kernels


def scheme_named(name: str, kernels: Kernels | None = None) -> Scheme:
    return pkgutil.resolve_name(SCHEMES[name].location)(name, kernels or Kernels())


def emulated_scheme(model: ir.Model, kernels: Kernels) -> Scheme | None:
    """The scheme whose rounding the CPU would hide in this graph, whoever wrote it."""
    schemes = (scheme_named(name, kernels) for name in SCHEMES)
    return next((scheme for scheme in schemes if scheme.emulation(model) is not None), None)


def emulation_for(model: ir.Model, kernels: Kernels, rounding: bool = True) -> Pass | None:
    scheme = emulated_scheme(model, kernels)
    return None if scheme is None else scheme.emulation(model, rounding)
