"""Which providers run on this machine, and which of them to use."""

from __future__ import annotations

import functools
import logging

import numpy as np
import onnx
import onnx_ir as ir

from export_model.errors import ProviderError
from export_model.logs import quiet_drivers
from export_model.providers.provider import Provider
from export_model.providers.sessions import SessionError, open_session, run
from export_model.report import Report

logger = logging.getLogger(__name__)
_PROBE = """
    <ir_version: 10, opset_import: ["" : 20]>
    probe (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2}> { y = Conv(x, w) }
"""


@functools.cache
def why_unavailable(provider: Provider) -> str | None:
    """Return why the provider cannot run here, or None. A real convolution is tried on it."""
    if provider.is_host:
        return None
    if (reason := provider.why_missing()) is not None:
        return reason
    probe = ir.from_proto(onnx.parser.parse_model(_PROBE))
    try:
        with quiet_drivers():
            run(open_session(probe, provider), {"x": np.ones((1, 1, 2, 2), np.float32)})
    except SessionError as error:
        logger.debug("Provider %s failed its probe: %s", provider.name, error.cause)
        return error.cause.rstrip(".")
    return None


def why_not_by_default(provider: Provider) -> str | None:
    """Return why the provider is used only if it is requested by name, or None."""
    adapter = None if provider.why_missing() else provider.adapter()
    if adapter is not None and adapter.is_software:
        return f"its only adapter is software, which is used only with --provider {provider.name}"
    return why_unavailable(provider)


def require(provider: Provider) -> None:
    """Raise ProviderError unless the provider runs here."""
    if (reason := why_unavailable(provider)) is not None:
        raise ProviderError(f"Provider {provider.name} cannot run here: {reason}.", provider.remedy)


def why_unsuitable(provider: Provider, required: Provider | None) -> str | None:
    """Return why it cannot run a graph with ops of `required`, or None. The CPU expands those."""
    if required is None or required == provider or provider.is_host:
        return None
    return f"the graph has ops that only the {required.title} provider runs"


def why_wrong(provider: Provider, model: ir.Model | None, report: Report | None) -> str | None:
    """Return why the provider is known or predicted to give wrong results, or None."""
    if model is not None and (fault := provider.known_fault(model)) is not None:
        return fault
    if report is None or report.validation is None:
        return None
    for check in report.validation.checks:  # a measurement counts for more than a prediction
        if check.provider == provider.name and check.status == "passed" and not check.emulated:
            return None
    for forecast in report.forecasts:
        if forecast.provider == provider.name and forecast.holds is False:
            return f"an emulation of its rounding fails validation ({forecast.reason})"
    return None
