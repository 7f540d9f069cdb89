"""An export as a function."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from export_model.catalog import DEFAULT_TARGET
from export_model.errors import InputError, ProviderError
from export_model.execution.reference_cpu import in_standard_ops
from export_model.folder.reports import locate, refuse_failed
from export_model.graph.analysis.shapes import ports
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.logs import ExportWarning
from export_model.precision.lookup import emulation_for, fp32_fallback
from export_model.providers import sessions
from export_model.providers.availability import why_unsuitable, why_wrong
from export_model.providers.lookup import emulated_provider, tied_to
from export_model.providers.placement import find_placement
from export_model.runtime.provider_choice import choose_provider
from export_model.runtime.weights import require_own_weights
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import ALL_LOGITS, ALL_POSITIONS, LOGITS
from export_model.shapes.input_checks import conform
from export_model.shapes.value_ranges import check_ranges, check_types
from export_model.targets.lookup import planned_for

_MOST_THREADS = 1024


class Model:
    """Named arrays in, named arrays out: `model(sample=x, timestep=t)["out_sample"]`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        provider: str | None = None,
        session_options: ort.SessionOptions | None = None,
        emulate: bool | str = False,
        threads: int | None = None,
        allow_failed: bool = False,
    ) -> None:
        """With `emulate`, the CPU rounds as in validation. It may name the provider to emulate."""
        if threads is not None:
            if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
                raise InputError(f"threads is {threads!r}.", f"Give 1 to {_MOST_THREADS:,}.")
            session_options = session_options or ort.SessionOptions()
            session_options.intra_op_num_threads = threads
        file, report = locate(Path(path).expanduser())
        if not allow_failed:
            refuse_failed(Path(path), report)
        graph = load_graph(file)
        require_own_weights(graph, file, report)
        self.inputs, self.outputs = ports(graph.graph.inputs), ports(graph.graph.outputs)
        self._last_only: Arrays = {}
        if self.outputs[-1].name == ALL_LOGITS:  # a call gives it as `logits`
            self._last_only, shape = {ALL_POSITIONS: np.array(False)}, self.outputs.pop().shape
            next(port for port in self.outputs if port.name == LOGITS).shape = shape
        self._axis_rules = report.axis_rules if report else None
        self._conditions = report.conditions if report else []
        self._ranges = report.value_ranges if report else {}
        built_for = report.optimize_for if report else DEFAULT_TARGET
        chosen = choose_provider(provider, built_for, graph, report)
        self.provider, self._device = chosen.name, chosen.device
        owner = tied_to(graph)
        if (reason := why_unsuitable(chosen, owner)) is not None:
            raise ProviderError(
                f"Provider {chosen.name} cannot run {path}: {reason}.",
                f"Export again for {chosen.name}.",
            )
        if (fault := why_wrong(chosen, graph, report)) is not None:
            raise ProviderError(
                f"Provider {chosen.name} would give wrong results for {path}: {fault}.",
                f"Export again with --optimize-for {chosen.name}, or choose the cpu provider.",
            )
        source: Path | ir.Model = file
        if emulate:
            like = planned_for(report) if emulate is True else emulated_provider(emulate)
            typed = with_known_types(graph)
            source = in_standard_ops(typed, emulation_for(typed, like.kernels))
        elif chosen.is_host and (fallback := fp32_fallback(graph, report)) is not None:
            warnings.warn(
                f"{path} runs in fp32 here, since this CPU sums fp16 in fp16 and the export is not "
                "known to hold with that. For fp16, export it with --fp16 --processor arm.",
                ExportWarning,
                stacklevel=3,
            )
            source = in_standard_ops(graph, fallback)
        elif owner is not None and owner != chosen:
            warnings.warn(
                f"On the CPU, the {owner.title}-only ops of {path} run as standard ops, slowly.",
                ExportWarning,
                stacklevel=3,
            )
            source = in_standard_ops(graph)
        self.session = sessions.open_session(
            source, chosen, as_written=bool(emulate), options=session_options
        )
        placement = find_placement(self.session, chosen)
        if placement.fault and not placement.work_taken:
            raise ProviderError(
                f"Provider {self.provider} cannot run {path}: it takes none of the real work.",
                f"Export again with --optimize-for {self.provider}, or choose the cpu provider.",
            )
        if placement.fault:
            text = f"On {self.provider}, {path} will be slow: {placement.fault}."
            warnings.warn(text, ExportWarning, stacklevel=3)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Arrays:
        if inputs is not None and not isinstance(inputs, Mapping):
            names = ", ".join(f"{port.name}=..." for port in self.inputs)
            raise InputError("Inputs are given by name.", f"Call model({names}), or pass one dict.")
        return sessions.run(
            self.session, self._conformed({**(inputs or {}), **named}), self._device
        )

    def step(self, inputs: Mapping[str, Any], /) -> Arrays:
        """Call a decoder for the last token's logits alone, which its graph may give faster."""
        arrays = self._conformed(inputs) | self._last_only
        outputs = sessions.run(self.session, arrays, self._device)
        return outputs | {LOGITS: outputs[LOGITS][:, -1:]}

    def _conformed(self, inputs: Mapping[str, Any]) -> Arrays:
        arrays = conform(inputs, self.inputs, rules=self._axis_rules, conditions=self._conditions)
        check_types(inputs, self._ranges, "The call")
        check_ranges(arrays, self._ranges, "The call")
        return arrays
