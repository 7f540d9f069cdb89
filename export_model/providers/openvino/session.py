"""A graph that OpenVINO has compiled, behind the methods of onnxruntime's session."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from export_model.graph.files import load_graph
from export_model.graph.ports import describe_ports
from export_model.providers.sessions import SessionError
from export_model.report import Port

_TELEMETRY = "openvino_telemetry"
_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")
_LONGEST_ERROR = 400


@functools.cache
def _core() -> Any:
    """Import openvino with its telemetry package hidden, or the import would be reported."""
    sys.modules.setdefault(_TELEMETRY, None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if sys.modules[_TELEMETRY] is None:
            del sys.modules[_TELEMETRY]
    return openvino.Core()


@contextlib.contextmanager
def _errors(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions share no base class
        cause = " ".join(_SOURCE_LOCATION.sub("", str(error)).split())
        raise SessionError(f"OpenVINO could not {doing}: {cause[:_LONGEST_ERROR]}") from error


class OpenVinoSession:
    """Implements `Session`. Several threads may run it at once."""

    def __init__(self, model: Path | ir.Model, settings: Mapping[str, str]) -> None:
        graph = (load_graph(model) if isinstance(model, Path) else model).graph
        self._inputs, self._outputs = describe_ports(graph.inputs), describe_ports(graph.outputs)
        self._local = threading.local()
        with _errors("load the graph"):
            source = model if isinstance(model, Path) else _with_weights(model)
            self.compiled = _core().compile_model(_core().read_model(source), "CPU", dict(settings))
        # A tensor has several names if it is an output too. An input that nothing reads has none.
        ports = {name: i for i, port in enumerate(self.compiled.inputs) for name in port.names}
        self._positions = {x.name: ports[x.name] for x in self._inputs if x.name in ports}

    def get_inputs(self) -> list[Port]:
        return self._inputs

    def get_outputs(self) -> list[Port]:
        return self._outputs

    def run(
        self, output_names: Sequence[str] | None, inputs: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        with _errors("run the graph"):
            if not hasattr(self._local, "request"):
                self._local.request = self.compiled.create_infer_request()
            arrays = {position: inputs[name] for name, position in self._positions.items()}
            results = self._local.request.infer(arrays).to_tuple()
        outputs = {port.name: x for port, x in zip(self._outputs, results, strict=True)}
        return [outputs[name] for name in output_names or outputs]

    def profile(self) -> list[tuple[str, float]]:
        """Return the op and the seconds of each kernel, as the mean of this thread's runs."""
        kernels = self._local.request.profiling_info
        return [(x.node_type, x.real_time.total_seconds()) for x in kernels if x.real_time]


def _with_weights(model: ir.Model) -> bytes:
    """Serialize a graph whole. OpenVINO finds external weights only beside a file."""
    return bytes(ir.to_proto(ir.external_data.load_to_model(model.clone())).SerializeToString())
