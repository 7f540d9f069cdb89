"""From a captured program to an ONNX graph with our names, and lazy weights."""

from __future__ import annotations

import ast
import functools
import operator
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnx_ir.tensor_adapters import TorchTensor
from onnxscript import version_converter

from export_model.exporters import torch_internals
from export_model.exporters.capture.guards import SYMBOL, symbol_names
from export_model.exporters.capture.integer_types import widen_integers
from export_model.exporters.capture.tracing import PREFIX
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.tensors import as_real
from export_model.exporters.translations.deferred import settle_calls
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, make_names_unique
from export_model.graph.ops import OPSET

WEIGHT = "weight"
"""Value metadata: the path at which the module holds this initializer."""
_READ_AT_ONCE = 8192


def to_onnx(spec: CaptureSpec, program: torch.export.ExportedProgram) -> ir.Model:
    """Translate. The module's tensors are left as references: see `attach_weights`."""
    model = torch_internals.translate(program, spec.translations)
    _clean_metadata(model)
    common.InlinePass()(model)
    version_converter.convert_version(model, OPSET, fallback=False)
    detach_weights(model, spec)
    common.NameFixPass()(model)
    begin_edit(model)
    _name_ports(model, spec, program.call_spec.out_spec.context)
    _name_axes(model, spec)
    settle_calls(model)
    widen_integers(model)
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
        if name != path and isinstance(_lookup(spec, path), torch.Tensor):
            value.metadata_props[WEIGHT] = path
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                "module", 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
        else:
            value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype)


def attach_weights(model: ir.Model, spec: CaptureSpec) -> None:
    """Point the references at the module, which is loaded again if it has been released."""
    taken = {value.name for value in q.all_values(model)}
    for value in list(model.graph.initializers.values()):
        path = value.metadata_props.pop(WEIGHT, None)
        if path is None or value.const_value is None:
            continue
        fetch, tensor = functools.partial(_fetch, spec, path), value.const_value
        if tensor.size <= _READ_AT_ONCE:
            value.const_value = ir.tensor(fetch().numpy().copy(), tensor.dtype)
        else:
            value.const_value = ir.LazyTensor(fetch, tensor.dtype, ir.Shape(tensor.shape.numpy()))
        if path not in taken:
            value.name = path


def _lookup(spec: CaptureSpec, path: str) -> Any:
    try:
        return operator.attrgetter(path)(spec.module.get())
    except AttributeError:
        return None


def _fetch(spec: CaptureSpec, path: str) -> ir.TensorProtocol:
    return TorchTensor(as_real(_lookup(spec, path).detach()))


def _clean_metadata(model: ir.Model) -> None:
    """Keep each node's module path. Stack traces go, since they hold local paths."""
    model.graph.metadata_props.clear()
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            listed = node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")
            scopes = ast.literal_eval(listed)[:-1]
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
    """Rename torch's symbols, inside expressions too."""
    names = symbol_names(spec, {q.name_of(x): q.dims(x) or [] for x in model.graph.inputs})

    @functools.cache
    def renamed(dim: q.Dim) -> q.Dim:
        if not isinstance(dim, str):
            return dim
        return int(dim) if dim.isdecimal() else SYMBOL.sub(lambda m: names.get(m[0], m[0]), dim)

    for value in q.all_values(model):
        if (dims := q.dims(value)) is not None and not value.is_initializer():
            value.shape = ir.Shape([renamed(dim) for dim in dims])
    declared = spec.dynamic | spec.output_axes
    for value in (*model.graph.inputs, *model.graph.outputs):
        for axis, label in declared.get(q.name_of(value), {}).items():
            if (
                isinstance(label, str)
                and value.shape is not None
                and not isinstance(value.shape[axis], int)
            ):
                value.shape[axis] = label
