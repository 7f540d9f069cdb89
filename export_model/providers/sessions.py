"""Opening and running a session, with every silent fallback turned off."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from export_model.errors import ExportError, first_line
from export_model.graph.decoder import updates_in_place
from export_model.graph.files import data_folder, load_graph, serialize
from export_model.graph.half_weights import with_casts
from export_model.graph.protos import from_proto
from export_model.logs import is_verbose
from export_model.providers.lookup import host
from export_model.providers.provider import ONNXRUNTIME, Provider
from export_model.report import Port
from export_model.shapes import containers
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import ALL_LOGITS, ALL_POSITIONS, DecoderSpec

logger = logging.getLogger(__name__)
_DEVICE_LOCKS = {"webgpu": threading.RLock()}
"""WebGPU's sessions share one command encoder, and two threads in it crash the process."""


class SessionError(ExportError):
    """A runtime could not load or run a graph."""


@contextmanager
def runtime_errors(
    doing: str, runtime: str = ONNXRUNTIME, quote: Callable[[Exception], str] = first_line
) -> Iterator[None]:
    """Raise a runtime's exceptions, which share no base class, as SessionError."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise SessionError(f"{runtime} could not {doing}: {quote(error)}") from error


def device_lock(device: str | None) -> AbstractContextManager[object]:
    """Return what to hold while running on a device, or copying or freeing its memory."""
    return _DEVICE_LOCKS.get(device or "") or nullcontext()


class Serialized(NamedTuple):
    """A graph as bytes, which can be sent to another process."""

    graph: bytes
    folder: str | None
    """Where its external weights are."""

    @classmethod
    def of(cls, model: ir.Model) -> Serialized:
        model = with_casts(model)
        return cls(serialize(model), data_folder(model))


def open_session(
    model: Path | ir.Model | Serialized,
    provider: Provider | None = None,
    *,
    as_written: bool = False,
    options: ort.SessionOptions | None = None,
) -> ort.InferenceSession:
    """Open a session on `provider`, or else on the CPU.

    A provider with another runtime gives a `Session`. `as_written` runs onnxruntime's nodes
    unoptimized and in order, on weights that stay mapped.
    """
    provider = provider or host()
    options = options or ort.SessionOptions()
    if provider.runtime != ONNXRUNTIME:
        logger.debug("Opening a session in %s", provider.runtime)
        return provider.open(_graph_of(model), model if isinstance(model, Path) else None, options)
    options.log_severity_level = 2 if is_verbose() else 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # Both keep a dead tensor's buffer for a later one, which doubled an emulated UNet's memory.
        options.enable_mem_pattern = options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    source = Serialized.of(model) if isinstance(model, ir.Model) else model
    if isinstance(source, Serialized) and source.folder is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, source.folder)
    settings = {} if provider.is_host else provider.settings(_graph_of(model))
    logger.debug("Opening a session on %s with the options %s", provider.name, settings)
    with runtime_errors(f"load the graph on {provider.name}"), device_lock(provider.device):
        session = ort.InferenceSession(
            source.graph if isinstance(source, Serialized) else str(source),
            options,
            providers=provider.attach(options, settings),
            enable_fallback=False,
            disabled_optimizers=list(provider.disabled_optimizers) or None,
        )
    if provider.onnxruntime_name not in session.get_providers():
        name = provider.onnxruntime_name
        raise SessionError(f"{name} did not start: a library or the driver is missing.")
    return session


def _graph_of(model: Path | ir.Model | Serialized) -> ir.Model:
    if isinstance(model, Serialized):
        graph = from_proto(onnx.load_model_from_string(model.graph))
        ir.external_data.set_base_dir(graph.graph, model.folder or "")
        return graph
    return load_graph(model) if isinstance(model, Path) else model


def runs_in_place(provider: Provider, model: ir.Model, rewritten: ir.Model | None) -> bool:
    """Tell whether a session may get one buffer as a decoder's past and present.

    `rewritten` is the copy of `model` that the session runs, if it does not run the saved graph.
    """
    return rewritten is None and provider.runtime == ONNXRUNTIME and updates_in_place(model)


def decoder_spec(session: ort.InferenceSession) -> DecoderSpec | None:
    interface = SimpleNamespace(inputs=session.get_inputs(), outputs=session.get_outputs())
    return DecoderSpec.of(interface)


def output_types(session: ort.InferenceSession) -> dict[str, str]:
    """Name each output's type, as in "tensor(float)" or "seq(map(int64,tensor(float)))"."""
    return {output.name: _type_of(output) for output in session.get_outputs()}


def _type_of(port: ort.NodeArg | Port) -> str:
    return port.dtype if isinstance(port, Port) else str(port.type)


def run(session: ort.InferenceSession, inputs: Arrays, device: str | None = None) -> Arrays:
    """Run the graph. A decoder gives all logits, unless the input `all_positions` is false."""
    decoder = decoder_spec(session)
    if decoder is None or not decoder.has_last_token_logits:
        return _run(session, inputs, device)
    inputs = {ALL_POSITIONS: np.array(True), **inputs}
    outputs = _run(session, inputs, device)
    all_logits = outputs.pop(ALL_LOGITS)
    return outputs | {decoder.logits: all_logits} if inputs[ALL_POSITIONS] else outputs


def _run(session: ort.InferenceSession, inputs: Arrays, device: str | None) -> Arrays:
    """Run the graph. With a `device`, IO binding copies each input and output only once."""
    names = [output.name for output in session.get_outputs()]
    with runtime_errors("run the graph"), device_lock(device):
        ports = [*session.get_inputs(), *session.get_outputs()]
        types = {x.name: kind for x in ports if containers.is_container(kind := _type_of(x))}
        for name in types.keys() & inputs.keys():
            if containers.is_packed(inputs[name]):
                inputs = inputs | {name: containers.unpack(inputs[name], types[name])}
        if device is None or types:
            return dict(zip(names, session.run(names, inputs), strict=True))
        with io_binding(session) as binding:
            # onnxruntime copies each to where it is read, so a mask for the CPU stays there.
            for name, array in inputs.items():
                binding.bind_ortvalue_input(name, as_value(array))
            for name in names:
                binding.bind_output(name, device, 0)
            session.run_with_iobinding(binding)
            return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))


def as_value(array: np.ndarray) -> ort.OrtValue:
    """Wrap an array for IO binding, whose own method for arrays refuses an optional input."""
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))


@contextmanager
def io_binding(session: ort.InferenceSession) -> Iterator[ort.IOBinding]:
    """Yield a binding, and then release its tensors, since any one output would keep them all."""
    binding = session.io_binding()
    try:
        yield binding
    finally:
        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
