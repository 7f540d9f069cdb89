"""An export as a function from named arrays to named arrays.

Loading must stay light. Passes and emulation are imported only for a graph that needs them.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
import onnxruntime as ort

from export_model.catalog import DEFAULT_TARGET
from export_model.errors import InputError, ProviderError
from export_model.folder.reports import locate, refuse_failed
from export_model.graph import query as q
from export_model.graph.files import load_graph
from export_model.graph.ports import describe_ports
from export_model.logs import ExportWarning
from export_model.providers import processors, sessions
from export_model.providers.lookup import emulated_provider, required_provider
from export_model.providers.placement import Placement, find_placement
from export_model.providers.provider import Provider
from export_model.report import Port, Report
from export_model.runtime.provider_choice import (
    choose_provider,
    require_suitable,
    warn_of_other_bf16,
)
from export_model.runtime.weights import require_own_weights
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import ALL_LOGITS, DecoderSpec
from export_model.shapes.input_checks import conform
from export_model.shapes.value_ranges import check_ranges, check_types
from export_model.targets.lookup import planned_for

if TYPE_CHECKING:
    from export_model.passes.base import Pass

_MAX_THREADS = 1024


class Model:
    """A loaded export, which is called as in `model(sample=x, timestep=t)["out_sample"]`.

    With `emulate`, the CPU rounds as it did in validation. It may name the provider to emulate.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        provider: str | None = None,
        session_options: ort.SessionOptions | None = None,
        emulate: bool | str = False,
        threads: int | None = None,
        allow_failed: bool = False,
    ) -> None:
        options = _with_threads(session_options, threads)
        file, report = locate(Path(path).expanduser())
        if not allow_failed:
            refuse_failed(Path(path), report)
        model = load_graph(file)
        require_own_weights(model, file, report)
        self._read_interface(model.graph, report)

        target = report.optimize_for if report else DEFAULT_TARGET
        chosen = choose_provider(provider, target, model, report)
        require_suitable(chosen, model, report, str(path))
        self.provider, self._device = chosen.name, chosen.device
        if emulate:
            rewritten: ir.Model | None = _with_emulation(model, report, emulate)
        else:
            rewritten = _rewritten_for(chosen, model, report, str(path))
        self.session = sessions.open_session(
            rewritten or file, chosen, as_written=bool(emulate), options=options
        )
        placement = find_placement(self.session, chosen)
        _check_placement(placement, chosen.name, str(path))
        warn_of_other_bf16(chosen, placement.bf16, report, str(path))
        self.updates_in_place = sessions.runs_in_place(chosen, model, rewritten)
        """Whether it is a decoder whose past and present may share one buffer."""

    def __call__(self, inputs: Mapping[str, object] | None = None, /, **named: object) -> Arrays:
        if inputs is not None and not isinstance(inputs, Mapping):
            names = ", ".join(f"{port.name}=..." for port in self.inputs)
            raise InputError("Inputs are given by name.", f"Call model({names}), or pass one dict.")
        return sessions.run(self.session, self.checked({**(inputs or {}), **named}), self._device)

    def checked(self, inputs: Mapping[str, object], ports: Sequence[Port] | None = None) -> Arrays:
        """Convert the inputs to the graph's types, and refuse any that are not supported.

        With `ports`, only those inputs are expected.
        """
        ports = self.inputs if ports is None else ports
        arrays = conform(inputs, ports, rules=self._axis_rules, conditions=self._guards)
        ranges = {name: accepted for name, accepted in self._ranges.items() if name in arrays}
        check_types(inputs, ranges, "The call")
        check_ranges(arrays, ranges, "The call")
        return arrays

    def _read_interface(self, graph: ir.Graph, report: Report | None) -> None:
        """Record the inputs and outputs as a caller sees them, and the supported inputs."""
        outputs = {port.name: port for port in describe_ports(graph.outputs)}
        decoder = DecoderSpec.of(graph)
        if decoder is not None and decoder.has_last_token_logits:
            outputs[decoder.logits].shape = outputs.pop(ALL_LOGITS).shape  # see `sessions.run`
        self.inputs, self.outputs = describe_ports(graph.inputs), list(outputs.values())
        self._axis_rules = report.axis_rules if report else None
        self._guards = report.conditions if report else []
        self._ranges = report.value_ranges if report else {}


def _with_threads(options: ort.SessionOptions | None, threads: int | None) -> ort.SessionOptions:
    options = options or ort.SessionOptions()
    if threads is not None:
        if not isinstance(threads, int) or not 1 <= threads <= _MAX_THREADS:
            raise InputError(f"threads is {threads!r}.", f"Give 1 to {_MAX_THREADS:,}.")
        options.intra_op_num_threads = threads
    return options


def _with_emulation(model: ir.Model, report: Report | None, emulate: bool | str) -> ir.Model:
    """Return a copy that rounds on the CPU as the emulated provider's kernels do."""
    from export_model.execution.reference_cpu import in_standard_ops
    from export_model.graph.inference import with_known_types
    from export_model.precision.lookup import emulation_for

    provider = emulated_provider(emulate) if isinstance(emulate, str) else planned_for(report)
    typed = with_known_types(model)
    return in_standard_ops(typed, emulation_for(typed, provider.kernels))


def _rewritten_for(
    provider: Provider, model: ir.Model, report: Report | None, path: str
) -> ir.Model | None:
    """Return a copy that the CPU runs correctly, with a warning. None if the file will do."""
    if not provider.is_host:
        return None
    fallback = _fp32_fallback(model, report)
    if fallback is not None:
        _warn(
            f"{path} runs in fp32 here, since this CPU sums fp16 in fp16 and the export is not "
            "known to be accurate with that. For fp16, export it with --fp16 --processor arm."
        )
    elif (required := required_provider(model)) is not None and required != provider:
        _warn(f"On the CPU, the {required.title}-only ops of {path} run as standard ops, slowly.")
    else:
        return None
    from export_model.execution.reference_cpu import in_standard_ops

    return in_standard_ops(model, fallback)


def runs_as_saved(provider: Provider, model: ir.Model, report: Report | None) -> bool:
    """Tell whether the file itself is right on this provider, with no rewriting by `load`."""
    if not provider.is_host:
        return True
    return required_provider(model) in (None, provider) and _fp32_fallback(model, report) is None


def _fp32_fallback(model: ir.Model, report: Report | None) -> Pass | None:
    if not (_may_use_fp16(model) and processors.sums_in_fp16()):
        return None
    from export_model.precision.lookup import fp32_fallback

    return fp32_fallback(model, report)


def _may_use_fp16(model: ir.Model) -> bool:
    dtypes = {value.dtype for value in q.all_values(model) if value.name}
    return bool(model.functions) or q.FLOAT16 in dtypes or None in dtypes


def _check_placement(placement: Placement, provider: str, path: str) -> None:
    """Refuse a provider that left all the computation to the CPU, and warn if it left most."""
    if placement.fault and not placement.compute_nodes_taken:
        raise ProviderError(
            f"Provider {provider} cannot run {path}: it takes none of the real work.",
            f"Export again with --optimize-for {provider}, or choose the cpu provider.",
        )
    if placement.fault:
        _warn(f"On {provider}, {path} will be slow: {placement.fault}.")


def _warn(text: str) -> None:
    warnings.warn(text, ExportWarning, stacklevel=5)  # the caller of `load`
