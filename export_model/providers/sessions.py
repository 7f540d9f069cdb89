"""Opening and running a session, with every silent fallback turned off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from export_model.errors import ExportError, first_line
from export_model.graph.files import data_folder, load_graph, serialize
from export_model.logs import is_verbose
from export_model.providers.lookup import host
from export_model.providers.provider import Provider
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import ALL_LOGITS, ALL_POSITIONS, LOGITS

Session = Any


class SessionError(ExportError):
    """onnxruntime could not load or run a graph."""


@contextmanager
def runtime_errors(doing: str) -> Iterator[None]:
    """onnxruntime's exceptions share no base class of their own."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise SessionError(f"onnxruntime could not {doing}: {first_line(error)}") from error


class Serialized(NamedTuple):
    graph: bytes
    folder: str | None
    """Where its external weights are."""

    @classmethod
    def of(cls, model: ir.Model) -> Serialized:
        return cls(serialize(model), data_folder(model))


def open_session(
    model: Path | ir.Model | Serialized,
    provider: Provider | None = None,
    *,
    as_written: bool = False,
    options: ort.SessionOptions | None = None,
) -> Session:
    """Open a session on `provider`, or else on the CPU.

    `as_written` runs the nodes unoptimized and in order, on weights that stay mapped.
    """
    provider = provider or host()
    options = options or ort.SessionOptions()
    options.log_severity_level = 2 if is_verbose() else 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    source = Serialized.of(model) if isinstance(model, ir.Model) else model
    if isinstance(source, Serialized) and source.folder is not None:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", source.folder
        )
    settings = {} if provider.is_host else provider.settings(_graph_of(model))
    with runtime_errors(f"load the graph on {provider.name}"):
        session = ort.InferenceSession(
            source.graph if isinstance(source, Serialized) else str(source),
            options,
            providers=provider.attach(options, settings),
            enable_fallback=False,
            disabled_optimizers=list(provider.disabled_optimizers) or None,
        )
    if provider.onnxruntime_name not in session.get_providers():
        raise SessionError(
            f"{provider.onnxruntime_name} did not start: a library or the driver is missing."
        )
    return session


def _graph_of(model: Path | ir.Model | Serialized) -> ir.Model:
    if isinstance(model, Serialized):
        return ir.from_proto(onnx.load_model_from_string(model.graph))
    return load_graph(model) if isinstance(model, Path) else model


def run(session: Session, inputs: Arrays, device: str | None = None) -> Arrays:
    """`logits` has every position, unless the inputs say that `all_positions` is false."""
    if all(output.name != ALL_LOGITS for output in session.get_outputs()):
        return _run(session, inputs, device)
    inputs = {ALL_POSITIONS: np.array(True), **inputs}
    outputs = _run(session, inputs, device)
    every = outputs.pop(ALL_LOGITS)
    return outputs | {LOGITS: every} if inputs[ALL_POSITIONS] else outputs


def _run(session: Session, inputs: Arrays, device: str | None) -> Arrays:
    if device is not None:
        return _run_bound(session, inputs, device)
    names = [output.name for output in session.get_outputs()]
    with runtime_errors("run the graph"):
        return dict(zip(names, session.run(names, inputs), strict=True))


def _run_bound(session: Session, inputs: Arrays, device: str) -> Arrays:
    """Run with IO binding, so that each input and output crosses to or from the device once."""
    names = [output.name for output in session.get_outputs()]
    with runtime_errors("run the graph"):
        binding = session.io_binding()
        # onnxruntime copies each to where it is read, so a mask that the CPU handles stays there.
        arrays = {name: np.asarray(array, order="C") for name, array in inputs.items()}
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        for name in names:
            binding.bind_output(name, device, 0)
        session.run_with_iobinding(binding)
        return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
