"""Convert a graph to mixed precision, as a `PrecisionPlan` says.

    Sin(fp32) -> Gemm(W)   =>   Sin(fp32) -> Cast -> Gemm(W in fp16)

A tensor is cast at most once, however many nodes read it. A weight that fits is stored in the
smaller type even where an fp32 node reads it. Nothing is ever clamped.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, retype
from export_model.passes.base import Pass
from export_model.passes.cleanup.fold_weights import lazy
from export_model.precision.mixed.float_type import FloatType
from export_model.precision.plan import PrecisionPlan
from export_model.providers.kernels import USE_TF32
from export_model.shapes.decoder import DecoderSpec


class ConvertFloats(Pass):
    name = "mixed-precision"
    required = True

    def __init__(self, float_type: FloatType, plan: PrecisionPlan, convert_io: bool) -> None:
        """With `convert_io`, the graph's inputs and outputs are converted too, if the plan lets."""
        super().__init__()
        self._type, self._plan, self._convert_io = float_type, plan, convert_io
        self._made: dict[tuple[ir.Value, ir.DataType, int], ir.Value] = {}

    def run(self, model: ir.Model) -> bool:
        self._made, plan, dtype = {}, self._plan, self._type.dtype
        floats = {value for value in q.all_values(model) if q.is_tensor(value, q.FLOAT)}
        converted_inputs = {
            node: [] if node.name in plan.fp32_nodes else self._type.convertible_inputs(node, model)
            for node in model.graph.all_nodes()
            if q.kind(node) not in ("Shape", "Size")
        }
        io = floats & {*model.graph.inputs, *model.graph.outputs} if self._convert_io else set()
        kept = _with_alike_states(model, plan.fp32_tensors) if io else set()
        converted_io = {x for x in io if x.name not in kept and not x.is_initializer()}
        for value in converted_io.intersection(model.graph.inputs):
            retype(value, dtype)
        for node, indices in converted_inputs.items():
            for index, operand in enumerate(node.inputs):
                if operand is not None and operand in floats:
                    wanted = dtype if index in indices else q.FLOAT
                    node.replace_input_with(index, self._as_type(operand, wanted, node))
            for value in floats.intersection(node.outputs) if indices else ():
                retype(value, dtype)
        for graph in model.graphs():
            for value in dict.fromkeys(x for x in graph.outputs if x in floats):
                _cast_output(value, dtype if value in converted_io else q.FLOAT)
        self._pass_on_weight_names()
        if not plan.allows_tf32:
            model.metadata_props[USE_TF32] = "0"
        return any(value.dtype == dtype for value in q.all_values(model))

    def _as_type(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
        tensor, plan = q.stored(value), self._plan
        if tensor is not None:
            is_exact = value.name in plan.fp32_tensors or reader.name in plan.exact_weight_readers
            if dtype == q.FLOAT and (is_exact or tensor.size <= q.SMALL_CONSTANT):
                return value
            value = self._converted_weight(value, tensor)
        if value.dtype == dtype:
            return value
        key = (value, dtype, id(reader.graph))
        if key not in self._made:
            self._made[key] = Builder(reader).cast(value, dtype)
        return self._made[key]

    def _converted_weight(self, value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        dtype = self._type.dtype
        key = (value, dtype, 0)
        if key not in self._made:
            stored = lazy(lambda data: data, [tensor], dtype, tuple(tensor.shape.numpy()))
            self._made[key] = Builder.following(value).weight(stored)
        return self._made[key]

    def _pass_on_weight_names(self) -> None:
        for (old, _, _), new in self._made.items():
            is_unused = not old.uses() and not old.is_graph_output()
            if new.is_initializer() and old.is_initializer() and is_unused:
                assert old.graph is not None
                new.name = old.graph.initializers.pop(q.name_of(old)).name


def _with_alike_states(model: ir.Model, fp32_tensors: Iterable[str]) -> set[str]:
    """Add a decoder's whole cache if any of it needs fp32, and likewise its other states.

    Each output is the next step's input, and onnxruntime-genai has one type for all layers.
    """
    kept, decoder = set(fp32_tensors), DecoderSpec.of(model.graph)
    if decoder is None:
        return kept
    kinds: dict[str, set[str]] = {}
    for past, present in decoder.state.items():
        kind = past.rpartition(".")[2] if past in decoder.fixed else "cache"
        kinds.setdefault(kind, set()).update((past, present))
    return kept.union(*(names for names in kinds.values() if names & kept))


def _cast_output(value: ir.Value, dtype: ir.DataType) -> None:
    """Give a graph output its declared type, under its old name."""
    if value.dtype == dtype:
        return
    b = Builder.following(value)
    cast = b.cast(value, dtype)
    if value.producer() is not None:
        value.name, cast.name = b.name(), value.name
    swap_output(value, cast)


def swap_output(old: ir.Value, new: ir.Value) -> None:
    """Put `new` wherever `old` is an output of its graph."""
    assert old.graph is not None
    outputs = old.graph.outputs
    for index in [index for index, value in enumerate(outputs) if value is old]:
        outputs[index] = new
