"""Convert a graph to mixed precision, as a `PrecisionPlan` says.

    Sin(fp32) -> Gemm(W)   =>   Sin(fp32) -> Cast -> Gemm(W in fp16)

A tensor is cast at most once, however many nodes read it. A weight that fits is stored in fp16 even
where an fp32 node reads it. Nothing is ever clamped.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, retype
from export_model.passes.base import Pass
from export_model.passes.cleanup.fold_weights import lazy
from export_model.precision.mixed import limits
from export_model.precision.plan import PrecisionPlan


class ConvertToFp16(Pass):
    name = "fp16"
    required = True

    def __init__(self, plan: PrecisionPlan, narrow_ports: bool = False) -> None:
        """With `narrow_ports`, the inputs and outputs that can be fp16 become so."""
        super().__init__()
        self._plan, self._narrow_ports = plan, narrow_ports
        self._made: dict[tuple[ir.Value, ir.DataType, int], ir.Value] = {}

    def run(self, model: ir.Model) -> bool:
        self._made = {}
        floats = {value for value in q.all_values(model) if q.is_tensor(value, q.FLOAT)}
        slots = {
            node: []
            if node.name in self._plan.fp32_nodes
            else limits.convertible_inputs(node, model)
            for node in model.graph.all_nodes()
            if q.kind(node) not in ("Shape", "Size")
        }
        ports = [*model.graph.inputs, *model.graph.outputs] if self._narrow_ports else []
        narrow = {
            v
            for v in ports
            if v in floats and v.name not in self._plan.fp32_tensors and not v.is_initializer()
        }
        for value in narrow.intersection(model.graph.inputs):
            retype(value, q.FLOAT16)
        for node, converted in slots.items():
            for index, given in enumerate(node.inputs):
                if given is not None and given in floats:
                    wanted = q.FLOAT16 if index in converted else q.FLOAT
                    node.replace_input_with(index, self._version(given, wanted, node))
            for value in floats.intersection(node.outputs) if converted else ():
                retype(value, q.FLOAT16)
        for graph in model.graphs():
            for value in dict.fromkeys(v for v in graph.outputs if v in floats):
                _deliver(graph, value, q.FLOAT16 if value in narrow else q.FLOAT)
        self._pass_on_weight_names()
        return any(value.dtype == q.FLOAT16 for value in q.all_values(model))

    def _version(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
        tensor = q.stored(value)
        if tensor is not None:
            coefficient = tensor.size <= q.SMALL_CONSTANT
            if dtype == q.FLOAT and (
                coefficient
                or value.name in self._plan.fp32_tensors
                or reader.name in self._plan.exact_weight_readers
            ):
                return value
            value = self._stored_in_fp16(value, tensor)
        if value.dtype == dtype:
            return value
        key = (value, dtype, id(reader.graph))
        if key not in self._made:
            self._made[key] = Builder(reader).cast(value, dtype)
        return self._made[key]

    def _stored_in_fp16(self, value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        key = (value, q.FLOAT16, 0)
        if key not in self._made:
            narrowed = lazy(lambda data: data, [tensor], q.FLOAT16, tuple(tensor.shape.numpy()))
            self._made[key] = Builder.following(value).weight(narrowed)
        return self._made[key]

    def _pass_on_weight_names(self) -> None:
        for (old, _, _), new in self._made.items():
            if (
                new.is_initializer()
                and old.is_initializer()
                and not old.uses()
                and not old.is_graph_output()
            ):
                assert old.graph is not None
                new.name = old.graph.initializers.pop(q.name_of(old)).name


def _deliver(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    """Give a graph output its promised type, under its old name."""
    if value.dtype == dtype:
        return
    b = Builder.following(value)
    cast = b.cast(value, dtype)
    if value.producer() is not None:
        value.name, cast.name = b.name(), value.name
    for index, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[index] = cast
