"""Translating a captured program to an ONNX graph with our names, and with lazy weights."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Mapping

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnx_ir.tensor_adapters import TorchTensor
from onnxscript import version_converter

from export_model.exporters.capture.guards import rename_symbols, symbol_names
from export_model.exporters.capture.integer_types import upcast_integers
from export_model.exporters.capture.tracing import PREFIX
from export_model.exporters.mapped_weights import as_plain
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.torch_internals import translating
from export_model.exporters.translations.deferred import lower_deferred_ops
from export_model.graph import query as q
from export_model.graph.analysis.randomness import number_random_nodes
from export_model.graph.builder import Builder, begin_edit, end_edit, make_names_unique, replace
from export_model.graph.ops import OPSET
from export_model.inference.tensors import as_real

_WEIGHT_PATH = "weight"
"""Value metadata: the path at which the module holds this initializer."""
_LARGEST_COPIED_WEIGHT = 8192
"""A weight with more values than this is read only when it is needed."""


def to_onnx(spec: CaptureSpec, program: torch.export.ExportedProgram) -> ir.Model:
    """Translate the program. The module's tensors are left as references: see `attach_weights`."""
    model = translating.translate(program, spec.translations)
    _clean_metadata(model)
    common.InlinePass()(model)
    number_random_nodes(model)  # while those that no output needs are there, as in an eager call
    version_converter.convert_version(model, OPSET, fallback=False)
    detach_weights(model, spec)
    common.NameFixPass()(model)
    begin_edit(model)
    _name_ports(model, spec, program.call_spec.out_spec.context)
    _name_axes(model, spec)
    lower_deferred_ops(model)
    upcast_integers(model)
    end_edit(model)
    make_names_unique(model)
    model.producer_name, model.producer_version = "export-model", None
    return model


def detach_weights(model: ir.Model, spec: CaptureSpec) -> None:
    """Put a reference in place of each tensor that the module holds, and a copy of any other."""
    for name, value in model.graph.initializers.items():
        path, tensor = name.removeprefix(PREFIX), value.const_value
        if tensor is None:
            continue
        if name != path and _is_tensor_at(spec, path):
            value.metadata_props[_WEIGHT_PATH] = path
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                q.DETACHED, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
        else:
            value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype)


def attach_weights(model: ir.Model, spec: CaptureSpec) -> None:
    """Point the references at the module, which is loaded again if it has been released."""
    taken, stacks = {value.name for value in q.all_values(model)}, {}
    for value in list(model.graph.initializers.values()):
        path = value.metadata_props.pop(_WEIGHT_PATH, None)
        if path is None or value.const_value is None:
            continue
        fetch, tensor = functools.partial(_fetch, spec, path), value.const_value
        if tensor.size <= _LARGEST_COPIED_WEIGHT:
            value.const_value = ir.tensor(fetch().numpy().copy(), tensor.dtype)
        else:
            value.const_value = ir.LazyTensor(fetch, tensor.dtype, ir.Shape(tensor.shape.numpy()))
        if path not in taken:
            value.name = path
        if tensor.size > _LARGEST_COPIED_WEIGHT and _is_read_by_matrix(value):
            stacks[value] = path
    if stacks:
        _attach_matrices(model, spec, stacks)


def _is_read_by_matrix(value: ir.Value) -> bool:
    """Tell whether it is a stack, as of experts, from which only single matrices are taken."""

    def takes_one(node: ir.Node) -> bool:
        index = q.constant(node.inputs[1]) if q.kind(node) == "Gather" else None
        return index is not None and index.ndim == 0 and not q.attr(node, "axis")

    is_stack = q.rank(value) == 3 and not value.is_graph_output()
    return is_stack and all(map(takes_one, value.consumers()))


def _attach_matrices(model: ir.Model, spec: CaptureSpec, stacks: Mapping[ir.Value, str]) -> None:
    """Make each matrix a weight of its own, so that no step has to widen a whole stack."""
    begin_edit(model)
    for stack, path in stacks.items():
        matrices: dict[int, ir.Value] = {}
        dtype, shape = stack.dtype or q.FLOAT, (q.static_shape(stack) or ())[1:]
        for node in stack.consumers():
            index = int(q.scalar(node.inputs[1]) or 0)
            is_new = index not in matrices
            if is_new:
                fetch = functools.partial(_fetch, spec, path, index)
                tensor = ir.LazyTensor(fetch, dtype, ir.Shape(shape))
                matrices[index] = Builder.following(stack).weight(tensor)
            replace(node.outputs[0], matrices[index])
            if is_new:
                matrices[index].name = f"{stack.name}.{index}"
    end_edit(model)


def _is_tensor_at(spec: CaptureSpec, path: str) -> bool:
    try:
        return isinstance(operator.attrgetter(path)(spec.module.get()), torch.Tensor)
    except AttributeError:  # the tensor is in a list or a dict, or was made while tracing
        return False


def _fetch(spec: CaptureSpec, path: str, index: int | None = None) -> ir.TensorProtocol:
    tensor = operator.attrgetter(path)(spec.module.get())
    return TorchTensor(as_real(as_plain(tensor if index is None else tensor[index]).detach()))


def _clean_metadata(model: ir.Model) -> None:
    """Keep only each node's module path. Stack traces must go, since they hold local paths."""
    model.graph.metadata_props.clear()
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            text = node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")
            scopes = ast.literal_eval(text)[:-1]
            node.metadata_props.clear()
            node.meta.clear()
            node.doc_string = None
            if scopes and scopes[-1].startswith(PREFIX):
                node.metadata_props[q.MODULE] = scopes[-1].removeprefix(PREFIX)
    for value in q.all_values(model):
        value.metadata_props.clear()
        value.meta.clear()


def _name_ports(model: ir.Model, spec: CaptureSpec, outputs: list[str]) -> None:
    graph = model.graph
    b = Builder.at_end(graph, "output")
    for value in q.all_values(model):
        if value.name in outputs or value.name in spec.example:
            value.name = b.name()
    for value, name in zip(graph.inputs, spec.example, strict=True):
        value.name = name
    # Buffers that the model updates come after the outputs that it returns.
    results = [b.Identity(value) for value in graph.outputs[: len(outputs)]]
    graph.outputs.clear()
    for value, name in zip(results, outputs, strict=True):
        value.name = name
        graph.outputs.append(value)


def _name_axes(model: ir.Model, spec: CaptureSpec) -> None:
    """Replace torch's symbols by the axes' names, inside expressions too."""
    names = symbol_names(spec, {q.name_of(x): q.dims(x) or [] for x in model.graph.inputs})

    @functools.cache
    def renamed(dim: q.Dim) -> q.Dim:
        if not isinstance(dim, str):
            return dim
        return int(dim) if dim.isdecimal() else rename_symbols(dim, names)

    for value in q.all_values(model):
        if (dims := q.dims(value)) is not None and not value.is_initializer():
            value.shape = ir.Shape([renamed(dim) for dim in dims])
    declared = spec.dynamic | spec.output_axes
    for value in (*model.graph.inputs, *model.graph.outputs):
        for axis, label in declared.get(q.name_of(value), {}).items():
            shape = value.shape
            if isinstance(label, str) and shape is not None and not isinstance(shape[axis], int):
                shape[axis] = label
