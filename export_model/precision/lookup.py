"""Precision schemes by name, and by the arithmetic that a graph holds."""

from __future__ import annotations

import pkgutil

import onnx_ir as ir

from export_model.catalog import SCHEMES
from export_model.passes.base import Pass
from export_model.precision.scheme import Scheme


def scheme_named(name: str) -> Scheme:
    return pkgutil.resolve_name(SCHEMES[name].location)(name)


def emulated_scheme(model: ir.Model) -> Scheme | None:
    """The scheme whose rounding the CPU would hide in this graph, whoever wrote it."""
    schemes = map(scheme_named, SCHEMES)
    return next((scheme for scheme in schemes if scheme.emulation(model) is not None), None)


def emulation_for(model: ir.Model, rounding: bool = True) -> Pass | None:
    scheme = emulated_scheme(model)
    return None if scheme is None else scheme.emulation(model, rounding)
