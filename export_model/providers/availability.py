"""Which providers run on this machine, and which of them to use."""

from __future__ import annotations

import functools

import numpy as np
import onnx
import onnx_ir as ir

from export_model.errors import ProviderError
from export_model.logs import quiet_drivers
from export_model.providers.provider import Provider
from export_model.providers.sessions import SessionError, open_session, run
from export_model.report import Report

_SMALLEST_REAL_WORK = """
    <ir_version: 10, opset_import: ["" : 20]>
    probe (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2}> { y = Conv(x, w) }
"""


@functools.cache
def why_unavailable(provider: Provider) -> str | None:
    """None if the provider runs a convolution here. Being compiled in is not enough."""
    if provider.is_host:
        return None
    if (reason := provider.why_missing()) is not None:
        return reason
    probe = ir.from_proto(onnx.parser.parse_model(_SMALLEST_REAL_WORK))
    try:
        with quiet_drivers():
            run(open_session(probe, provider), {"x": np.ones((1, 1, 2, 2), np.float32)})
    except SessionError as error:
        return error.cause.rstrip(".")
    return None


def why_not_by_default(provider: Provider) -> str | None:
    """None if the provider may be used without being asked for by name."""
    adapter = None if provider.why_missing() else provider.adapter()
    if adapter is not None and adapter.is_software:
        return f"its only adapter is software, which is used only with --provider {provider.name}"
    return why_unavailable(provider)


def require(provider: Provider) -> None:
    if (reason := why_unavailable(provider)) is not None:
        raise ProviderError(f"Provider {provider.name} cannot run here: {reason}.", provider.remedy)


def why_unsuitable(provider: Provider, tied_to: Provider | None) -> str | None:
    """For a graph that holds the own ops of `tied_to`. The CPU runs their expansions."""
    if tied_to is None or tied_to == provider or provider.is_host:
        return None
    return f"the graph has ops that only the {tied_to.title} provider runs"


def why_wrong(provider: Provider, model: ir.Model | None, report: Report | None) -> str | None:
    """Why the provider is known, or predicted, to give wrong results. None if it is not."""
    if model is not None and (fault := provider.known_fault(model)) is not None:
        return fault
    if report is None or report.validation is None:
        return None
    for check in report.validation.checks:  # a measurement counts for more than a forecast
        if check.provider == provider.name and check.status == "passed" and not check.emulated:
            return None
    for forecast in report.forecasts:
        if forecast.provider == provider.name and forecast.holds is False:
            return f"an emulation of its rounding fails validation ({forecast.reason})"
    return None
