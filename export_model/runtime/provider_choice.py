"""Choosing the provider that a loaded export runs on."""

from __future__ import annotations

import warnings

import onnx_ir as ir

from export_model.logs import ExportWarning
from export_model.providers.availability import require, why_not_by_default, why_wrong
from export_model.providers.lookup import host, provider_named, why_left_to_the_cpu
from export_model.providers.provider import Provider
from export_model.report import Report
from export_model.targets.lookup import default_provider, target_named


def choose_provider(
    asked: str | None, built_for: str, model: ir.Model | None = None, report: Report | None = None
) -> Provider:
    """The one that the user asked for, or else that of the export's target, or else the CPU."""
    if asked is not None:
        provider = provider_named(asked)
        require(provider)
        return provider
    target = target_named(built_for)
    provider = default_provider(built_for)
    reason = why_not_by_default(provider) or why_wrong(provider, model, report)
    if reason is None and model is not None and target.runs_anywhere:
        reason = why_left_to_the_cpu(provider, model)
    if reason is not None and not target.runs_anywhere:
        warnings.warn(
            f"This export was built for {target.name} but runs on the CPU: {reason}.",
            ExportWarning,
            stacklevel=4,
        )
    return provider if reason is None else host()
