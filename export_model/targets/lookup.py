"""Targets and providers by name."""

from __future__ import annotations

import pkgutil

import onnx_ir as ir

from export_model.catalog import DEFAULT_TARGET, EMULATED, PROVIDERS, TARGETS
from export_model.graph import ops
from export_model.graph import query as q
from export_model.options import choice
from export_model.report import Report
from export_model.targets.provider import Provider
from export_model.targets.target import Target


def target_named(name: str) -> Target:
    name = choice("target", name, TARGETS)
    return pkgutil.resolve_name(TARGETS[name])(name)


def provider_named(name: str) -> Provider:
    name = choice("provider", name, PROVIDERS)
    return pkgutil.resolve_name(PROVIDERS[name])(name)


def emulated_provider(name: str) -> Provider:
    """A provider whose rounding is to be emulated. Unlike `provider_named`, it knows "arm"."""
    name = choice("provider", name, EMULATED)
    return pkgutil.resolve_name(EMULATED[name])(name)


def planned_for(report: Report | None) -> Provider:
    """The provider whose rounding was emulated when the export was validated."""
    if report is None:
        return default_provider(DEFAULT_TARGET)
    validations = (part.validation for part in (report, *report.components.values()))
    names = (check.kernels_of for each in validations if each for check in each.checks)
    name = next(filter(None, names), None)
    return default_provider(report.optimize_for) if name is None else emulated_provider(name)


def default_provider(target: str) -> Provider:
    """Where an export for that target runs, unless the user chooses."""
    return provider_named(target_named(target).provider)


def all_targets() -> list[Target]:
    return [target_named(name) for name in TARGETS]


def all_providers() -> list[Provider]:
    return [provider_named(name) for name in PROVIDERS]


def host() -> Provider:
    """The CPU provider."""
    return provider_named("cpu")


def why_left_to_the_cpu(provider: Provider, model: ir.Model) -> str | None:
    """Why it would leave the graph's main arithmetic to the CPU. None if it would not."""
    for node in model.graph.all_nodes():
        if q.kind(node) in ops.INTEGER_PRODUCTS and provider.why_no_int8:
            return provider.why_no_int8
        if q.kind(node) == ops.BLOCK_PRODUCT and provider.why_no_int4:
            return provider.why_no_int4
        is_cached = node.op_type == "GroupQueryAttention" and node.outputs[0].dtype == q.FLOAT
        if is_cached and not provider.is_host:
            return "the graph's attention is in a form that was made for the CPU's kernel"
    return None


def tied_to(model: ir.Model) -> Provider | None:
    """The provider whose own ops the graph holds. None if the CPU runs it as it is."""
    nodes = list(model.graph.all_nodes())
    return next((each for each in all_providers() if any(map(each.is_own_op, nodes))), None)
