"""An export as a function."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from export_model.analysis.shapes import ports
from export_model.errors import InputError, ProviderError
from export_model.folder.reports import locate, warn_if_failed
from export_model.graph.files import load_graph
from export_model.logs import ExportWarning
from export_model.options import PROVIDERS, choice
from export_model.precision.fp16.emulation import EmulateFp16
from export_model.report import Check
from export_model.samples.arrays import Arrays
from export_model.samples.conforming import conform
from export_model.sessions import opening
from export_model.sessions.reference_cpu import in_standard_ops
from export_model.targets.cuda.expansion import needs_cuda
from export_model.validation.checks import CUDA_GRAPH, record_placement


class Model:
    """Named arrays in, named arrays out: `model(sample=x, timestep=t)["out_sample"]`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        provider: str | None = None,
        session_options: ort.SessionOptions | None = None,
        emulate: bool = False,
    ) -> None:
        """With `emulate`, the CPU rounds every fp16 tensor, as in validation."""
        file, report = locate(Path(path).expanduser())
        graph = load_graph(file)
        self.inputs, self.outputs = ports(graph.graph.inputs), ports(graph.graph.outputs)
        self._axis_rules = report.get("axis_rules", {})
        self.provider = choose_provider(provider, report.get("optimize_for", "portable"))
        warn_if_failed(Path(path), report)
        expand = self.provider != "cuda" and any(map(needs_cuda, graph.graph.all_nodes()))
        if expand and self.provider == "coreml":
            raise ProviderError(
                f"Provider coreml cannot run {path}: {CUDA_GRAPH}.", "Export again for coreml."
            )
        if expand and not emulate:
            warnings.warn(
                f"On the CPU, the CUDA-only ops of {path} run as standard ops, slowly.",
                ExportWarning,
                stacklevel=3,
            )
        source = (
            in_standard_ops(graph, EmulateFp16() if emulate else None)
            if expand or emulate
            else file
        )
        self.session = opening.open_session(
            source, self.provider, as_written=emulate, options=session_options
        )
        placed = Check(self.provider, "not run")
        record_placement(placed, opening.placement(self.session))
        if placed.reason:
            raise ProviderError(
                f"Provider {self.provider} cannot run {path}: it takes none of the real work.",
                f"Export again with --optimize-for {self.provider}, or choose the cpu provider.",
            )

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Arrays:
        if inputs is not None and not isinstance(inputs, Mapping):
            names = ", ".join(f"{port.name}=..." for port in self.inputs)
            raise InputError("Inputs are given by name.", f"Call model({names}), or pass one dict.")
        arrays = conform({**(inputs or {}), **named}, self.inputs, rules=self._axis_rules)
        if self.provider == "cuda":
            return opening.run_bound(self.session, arrays, "cuda")
        return opening.run(self.session, arrays)


def choose_provider(asked: str | None, target: str) -> str:
    if asked is not None:
        provider = choice("provider", asked, PROVIDERS)
        opening.require(provider)
        return provider
    wanted = "cuda" if target == "portable" else target
    reason = opening.why_unavailable(wanted)
    if reason is not None and target != "portable":
        warnings.warn(
            f"This export was built for {target} but runs on the CPU: {reason}.",
            ExportWarning,
            stacklevel=4,
        )
    return wanted if reason is None else "cpu"
