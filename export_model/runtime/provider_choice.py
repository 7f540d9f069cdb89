"""Choosing the provider that a loaded export runs on."""

from __future__ import annotations

import logging
import warnings

import onnx_ir as ir

from export_model.errors import ProviderError
from export_model.logs import ExportWarning
from export_model.providers.availability import (
    require,
    why_not_by_default,
    why_unsuitable,
    why_wrong,
)
from export_model.providers.lookup import (
    host,
    provider_named,
    required_provider,
    why_left_to_the_cpu,
)
from export_model.providers.provider import Provider
from export_model.report import Report
from export_model.report.validation import BF16_KERNELS
from export_model.targets.lookup import default_provider, runs_anywhere

logger = logging.getLogger(__name__)


def choose_provider(
    requested: str | None, target: str, model: ir.Model | None = None, report: Report | None = None
) -> Provider:
    """Return the requested provider, or else that of the export's target, or else the CPU."""
    provider = default_provider(target) if requested is None else provider_named(requested)
    if requested is not None or provider.is_opt_in:
        require(provider)
        return provider
    reason = why_not_by_default(provider) or why_wrong(provider, model, report)
    if reason is None and model is not None and runs_anywhere(target):
        reason = why_left_to_the_cpu(provider, model)
    if reason is None:
        return provider
    logger.debug("Running on the CPU instead of %s: %s", provider.name, reason)
    if not runs_anywhere(target):
        text = f"This export was built for {target} but runs on the CPU: {reason}."
        warnings.warn(text, ExportWarning, stacklevel=4)
    return host()


def require_suitable(provider: Provider, model: ir.Model, report: Report | None, path: str) -> None:
    """Refuse a provider that cannot run the graph, or that would give wrong results."""
    if (reason := why_unsuitable(provider, required_provider(model))) is not None:
        raise ProviderError(
            f"Provider {provider.name} cannot run {path}: {reason}.",
            f"Export again for {provider.name}.",
        )
    if (reason := why_wrong(provider, model, report)) is not None:
        raise ProviderError(
            f"Provider {provider.name} would give wrong results for {path}: {reason}.",
            f"Export again with --optimize-for {provider.name}, or choose the cpu provider.",
        )


def warn_of_other_bf16(provider: Provider, here: str, report: Report | None, path: str) -> None:
    """Warn if validation did not run the bf16 layers as they run `here`, a `Check.bf16`."""
    if not here or report is None or report.validation is None:
        return
    if here not in {check.bf16 for check in report.validation.checks}:
        text = (
            f"{path} runs {'on' if here == BF16_KERNELS else 'without'} bf16 kernels here, which "
            "is not how it was validated. Export it again on this processor, with --provider "
            f"{provider.name}. ('export-model validate' checks it here, but changes no file.)"
        )
        warnings.warn(text, ExportWarning, stacklevel=4)  # the caller of `load`
