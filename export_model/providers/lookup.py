"""Finding providers by name, and by the ops that a graph holds."""

from __future__ import annotations

import pkgutil

import onnx_ir as ir

from export_model.catalog import EMULATED, PROVIDERS
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.decoder import is_group_query_attention
from export_model.options import choice
from export_model.providers.provider import Provider


def provider_named(name: str) -> Provider:
    name = choice("provider", name, PROVIDERS)
    return pkgutil.resolve_name(PROVIDERS[name])(name)


def emulated_provider(name: str) -> Provider:
    """Return a provider whose rounding is to be emulated. The name may also be "arm"."""
    name = choice("provider", name, EMULATED)
    return pkgutil.resolve_name(EMULATED[name])(name)


def all_providers() -> list[Provider]:
    return [provider_named(name) for name in PROVIDERS]


def host() -> Provider:
    """Return the CPU provider."""
    return provider_named("cpu")


def why_left_to_the_cpu(provider: Provider, model: ir.Model) -> str | None:
    """Return why the provider would leave the graph's main arithmetic to the CPU, or None."""
    for node in model.graph.all_nodes():
        if q.kind(node) in ops.INTEGER_LINEAR_OPS and provider.why_no_int8:
            return provider.why_no_int8
        if q.kind(node) == ops.MATMUL_NBITS and provider.why_no_int4:
            return provider.why_no_int4
        is_fp32_gqa = is_group_query_attention(node) and node.outputs[0].dtype == q.FLOAT
        if is_fp32_gqa and not (provider.is_host or provider.has_fp32_group_query_attention):
            return "it has no fp32 kernel for the graph's fused attention"
    return None


def required_provider(model: ir.Model) -> Provider | None:
    """Return the provider that some op in the graph requires, or None if the CPU runs them all."""
    nodes = list(model.graph.all_nodes())
    required = (
        provider for provider in all_providers() if any(map(provider.is_exclusive_op, nodes))
    )
    return next(required, None)
