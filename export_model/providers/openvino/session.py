"""A graph that OpenVINO has compiled, behind the methods of onnxruntime's session."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.files import external_tensors, serialize
from export_model.graph.ports import describe_ports
from export_model.providers.openvino import bf16, float64, integers, semantics
from export_model.providers.openvino.package import openvino
from export_model.providers.openvino.precomputed import Precomputed
from export_model.providers.sessions import SessionError, runtime_errors
from export_model.report import Port

_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")
_LONGEST_ERROR = 400


def _cause(error: Exception) -> str:
    """Its messages have several lines, of which the first only names a source file."""
    return " ".join(_SOURCE_LOCATION.sub("", str(error)).split())[:_LONGEST_ERROR]


class OpenVinoSession:
    """Implements `Session`. Several threads may run it at once."""

    def __init__(self, model: ir.Model, path: Path | None, settings: Mapping[str, str]) -> None:
        graph, core = model.graph, openvino.Core()
        self._inputs, self._outputs = describe_ports(graph.inputs), describe_ports(graph.outputs)
        self._local = threading.local()
        plan = float64.plan(model)
        self._precomputed = Precomputed(model, plan.precomputed) if plan.precomputed else None
        self.left_on_cpu = self._precomputed.nodes if self._precomputed else []
        with runtime_errors("load the graph", "OpenVINO", _cause):
            is_plain_file = path is not None and not _has_links(model)
            converted = core.read_model(path if is_plain_file else _with_weights(model))
            if self._precomputed is not None:
                self._precomputed.replace_by_inputs(converted)
            bf16.compute_in_bf16(converted, graph)
            self._faults = semantics.make_exact(converted, plan.limits)
            self.compiled = core.compile_model(converted, "CPU", dict(settings))
            self.bf16 = bf16.how_it_runs(self.compiled, graph)
        # A tensor has several names if it is an output too. An input that nothing reads has none.
        ports = {name: i for i, port in enumerate(self.compiled.inputs) for name in port.names}
        names = map(q.name_of, (*graph.inputs, *plan.precomputed))
        self._positions = {name: ports[name] for name in names if name in ports}

    def get_inputs(self) -> list[Port]:
        return self._inputs

    def get_outputs(self) -> list[Port]:
        return self._outputs

    def run(
        self,
        output_names: Sequence[str] | None,
        inputs: Mapping[str, np.ndarray],
        shared: bool = False,
    ) -> list[np.ndarray]:
        if self._precomputed is not None:
            inputs = {**inputs, **self._precomputed.run(inputs)}
        with runtime_errors("run the graph", "OpenVINO", _cause):
            if not hasattr(self._local, "request"):
                self._local.request = self.compiled.create_infer_request()
            arrays = {position: inputs[name] for name, position in self._positions.items()}
            if not shared:  # its own copy would go to the memory that a shared run last gave it
                arrays = {position: np.array(x, order="C") for position, x in arrays.items()}
            # A request's next run would overwrite the outputs that it shares.
            request = self.compiled.create_infer_request() if shared else self._local.request
            results = request.infer(arrays, share_inputs=True, share_outputs=shared).to_tuple()
        marks = zip(self._faults, results[len(self._outputs) :], strict=True)
        faults = [fault for fault, found in marks if found.any()]
        if any(map(integers.is_too_large, arrays.values())):
            faults.append(integers.FAULT)
        if faults:
            raise SessionError(f"OpenVINO could not run the graph: {faults[0]}.")
        outputs = {port.name: x for port, x in zip(self._outputs, results, strict=False)}
        return [outputs[name] for name in output_names or outputs]

    def profile(self) -> list[tuple[str, float]]:
        """Return the op and the seconds of each kernel, as the mean of this thread's runs."""
        kernels = self._local.request.profiling_info
        return [(x.node_type, x.real_time.total_seconds()) for x in kernels if x.real_time]


def _has_links(model: ir.Model) -> bool:
    return any(Path(tensor.path).is_symlink() for tensor in external_tensors(model))


def _with_weights(model: ir.Model) -> bytes:
    """Serialize a graph whole. OpenVINO reads weights only beside a file, and follows no link."""
    copy = model.clone()
    for value in q.all_values(copy):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            data = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
            array = data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
            value.const_value = ir.tensor(array, name=tensor.name)
    return serialize(copy)
