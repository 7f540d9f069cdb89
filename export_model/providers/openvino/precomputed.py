"""Computing some of a graph's tensors in onnxruntime, and giving them to OpenVINO as inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from export_model.graph import query as q
from export_model.providers import sessions
from export_model.providers.openvino.package import op


class Precomputed:
    """The part of a graph that leads from its inputs to `values`."""

    def __init__(self, model: ir.Model, values: Sequence[ir.Value]) -> None:
        needed = set(q.reachable(values, _operands_of_producer))
        inputs = [value for value in model.graph.inputs if value in needed]
        graph = ir.convenience.extract(model.graph, inputs, values)
        for value in graph.initializers.values():  # their file may be a link
            assert value.const_value is not None
            value.const_value = ir.tensor(q.read(value.const_value).copy(), name=value.name)
        self.nodes = [f"{node.name} ({node.op_type})" for node in graph]
        self._inputs = [q.name_of(value) for value in inputs]
        self._names = [q.name_of(value) for value in values]
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # the cores are for OpenVINO's threads
        part = ir.Model(graph, ir_version=model.ir_version)
        self._session = sessions.open_session(part, options=options)

    def replace_by_inputs(self, converted: Any) -> None:
        """Edit the model that OpenVINO has made of the whole graph."""
        outputs = (output for node in converted.get_ordered_ops() for output in node.outputs())
        by_name = {name: output for output in outputs for name in output.get_names()}
        for name in self._names:
            old = by_name[name]
            parameter = op.parameter(old.get_partial_shape(), old.get_element_type())
            parameter.output(0).set_names(old.get_names())
            old.replace(parameter.output(0))
            converted.add_parameters([parameter])

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return sessions.run(self._session, {name: inputs[name] for name in self._inputs})


def _operands_of_producer(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [] if node is None else q.operands(node)
