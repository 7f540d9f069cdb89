"""Bringing another exporter's graph into the state that the passes expect."""

from __future__ import annotations

import ast
import contextlib

import onnx_ir as ir
import onnx_shape_inference
from onnx_ir.passes import common

from export_model.graph import inference
from export_model.graph import query as q
from export_model.graph.analysis.randomness import number_random_nodes
from export_model.graph.builder import make_names_unique
from export_model.graph.inference.shape_rules import is_left_out
from export_model.graph.ops import MICROSOFT, OPSET
from export_model.passes.cleanup.expand_targets import SimplifyExpandTargets
from export_model.passes.opsets.converting import to_working_opset


def normalize(model: ir.Model) -> list[str]:
    """Inline functions, freeze weights, make names unique and upgrade the opset. Returns notes."""
    notes = []
    number_random_nodes(model)
    if model.functions:
        for function in model.functions.values():  # onnxruntime inlines them at the model's opsets
            shared = function.opset_imports.keys() & model.opset_imports.keys()
            function.opset_imports.update({name: model.opset_imports[name] for name in shared})
        common.InlinePass()(model)
    if any(value.is_initializer() for value in model.graph.inputs):
        common.RemoveInitializersFromInputsPass()(model)
        notes.append("Inputs that had a stored default are now constants.")
    make_names_unique(model)
    model.graph.sort()
    for node in model.graph.all_nodes():
        if node.domain == MICROSOFT:  # onnxruntime does not insist on the import
            model.opset_imports.setdefault(MICROSOFT, 1)
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # it holds local paths
        if module := _module_of(node):
            node.metadata_props[q.MODULE] = module
    if (version := model.opset_imports.setdefault("", OPSET)) < OPSET:
        _forget_shapes(model)
        to_working_opset(model)
        notes.append(f"The opset went from {version} to {OPSET}.")
    SimplifyExpandTargets()(model)
    return notes


def derive_shapes(model: ir.Model, trusts_formulas: bool = True) -> None:
    """Declared shapes are often stale, anonymous or false, so derive them afresh."""
    _forget_shapes(model)
    inference.infer(model, trusts_formulas)
    # Inference gives a Loop's body the sizes of its first iteration. Forget those that change.
    forgotten: set[tuple[ir.Value, int]] = set()
    while changing := _changing_axes(model) - forgotten:
        for value, axis in changing:
            dims = enumerate(q.dims(value) or [])
            value.shape = ir.Shape([None if index == axis else dim for index, dim in dims])
        forgotten |= changing
        _forget_shapes(model)
        inference.infer(model, trusts_formulas)
    for value in q.all_values(model):
        value.metadata_props.pop(onnx_shape_inference.SYM_DATA_KEY, None)


def _forget_shapes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if not node.domain and not is_left_out(node):
            for value in node.outputs:
                value.shape = value.const_value = None


def _changing_axes(model: ir.Model) -> set[tuple[ir.Value, int]]:
    """The axes of tensors that a Loop carries, whose size may differ between iterations."""
    bodies = (q.attr(node, "body") for node in model.graph.all_nodes() if q.kind(node) == "Loop")
    return {
        (before, axis)
        for body in bodies
        for before, after in zip(body.inputs[2:], body.outputs[1:], strict=False)
        for axis, size in enumerate(q.dims(before) or [])
        if (q.dims(after) or [])[axis : axis + 1] != [size]
    }


def _module_of(node: ir.Node) -> str:
    """Read a node's module path from dynamo's metadata, or from TorchScript's node names."""
    with contextlib.suppress(KeyError, IndexError, ValueError, SyntaxError):
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    return q.module_of(node) or ".".join(q.name_of(node).split("/")[1:-1])
