"""Choosing a graph's input shapes, and finding every tensor's shape at those."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from export_model.errors import InputError, unknown
from export_model.graph import query as q
from export_model.graph.inference import failures, infer, is_readable
from export_model.report import Port
from export_model.shapes.axes import Shapes, as_identifier, dynamic_axes
from export_model.shapes.limits import check_axis_sizes

USUAL_SIZES = {"batch": 1, "sequence": 64, "height": 64, "width": 64}


def axis_role(label: q.Dim) -> str | None:
    """Which of our axis names another exporter's name stands for."""
    text = str(label).lower()
    words = {"batch": "batch", "seq": "sequence", "height": "height", "width": "width"}
    return next((role for word, role in words.items() if word in text), None)


def meant_by(label: str, names: Collection[str], labels: Collection[str]) -> str | None:
    """Which of the user's `names` stands for this axis, among all the graph's `labels`.

    "sequence" stands for "sequence_length", but not if an axis has that very name, and not for
    "past_sequence_length".
    """
    for name in names:
        if as_identifier(name) == as_identifier(label):
            return name
    role = axis_role(label)
    if role not in names or role in labels or re.search("past|total|cache", label.lower()):
        return None
    return role


def input_shapes(
    inputs: Sequence[Port],
    sizes: Mapping[str, int],
    typical: Shapes | None = None,
    guess: bool = False,
) -> dict[str, tuple[int, ...]]:
    """Concrete shapes from the user's `sizes`, then the `typical` shapes, then usual sizes.

    An axis whose name says nothing is an error, or has size 1 if `guess`.
    """
    check_axis_sizes(sizes)
    labels = {(name, axis): label for name, axis, label in dynamic_axes(inputs)}
    named = {place: label for place, label in labels.items() if label.isidentifier()}
    known = {name for label in named.values() for name in (label, axis_role(label)) if name}
    for name in sizes:
        if as_identifier(name) not in known:
            raise unknown("dynamic axis", name, sorted(known))
    found: dict[str, int] = {}
    for (name, axis), label in named.items():
        role = axis_role(label) or ("" if axis else "batch")
        usual = USUAL_SIZES.get(role, 1 if guess else None)
        if typical and name in typical:
            usual = typical[name][axis]
        name_given = meant_by(label, sizes, named.values())
        if name_given is None and role == "batch" and axis_role(label) is None:
            name_given = role  # a first axis whose name says nothing
        size = sizes.get(name_given or "", found.get(label, usual))
        if size is None:
            raise InputError(
                f"The size of axis '{label}' of input '{name}' cannot be guessed.",
                f"Give it with --shape {label}=SIZE, or give a sample with --inputs.",
            )
        found[label] = size

    def size_of(name: str, axis: int, dim: q.Dim) -> int:
        if isinstance(dim, int) or labels[name, axis] in found:
            return dim if isinstance(dim, int) else found[labels[name, axis]]
        result = ir.SymbolicDim(dim).evaluate(found) if is_readable(dim) else None
        if isinstance(result, int):
            return result
        return typical[name][axis] if typical and name in typical else 1

    def shape_of(port: Port) -> tuple[int, ...]:
        if port.shape is None:
            return tuple((typical or {}).get(port.name, ()))
        return tuple(size_of(port.name, *each) for each in enumerate(port.shape))

    return {port.name: shape_of(port) for port in inputs}


def at_sizes(model: ir.Model, inputs: Shapes) -> ir.Model:
    """A copy in which every shape that the input shapes determine is a number.

    Unless `can_evaluate_shapes()`, those that symbolic inference cannot follow stay unknown.
    `inputs` may name inner tensors too, whose shapes depend on data and were measured.
    """
    copy = model.clone()
    if copy.functions:
        common.InlinePass()(copy)
    for value in list(copy.graph.inputs):
        if value.is_initializer() and value.name not in inputs:  # it has its default
            copy.graph.inputs.remove(value)
    for value in _carried_at_one_shape(copy):
        value.shape = None  # so that inference gives it the shape that it starts with
    for value in q.all_values(copy):
        is_given = value.graph is copy.graph and value.name in inputs
        if is_given and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape(inputs[q.name_of(value)])
        else:
            _forget_symbols(value)
    infer(copy)
    if not _is_static(copy) and can_evaluate_shapes():
        _evaluate_shape_arithmetic(copy)
    return copy


def require_fitting_sizes(model: ir.Model, inputs: Shapes) -> None:
    """Refuse input shapes at which a node's inputs do not fit together."""
    general = model.clone()
    infer(general)
    always = {node.outputs[0].name for node in failures(general)}
    for node, reason in failures(at_sizes(model, inputs)).items():
        if node.outputs[0].name not in always:
            raise InputError(f"The graph's shapes do not fit together: {reason}", "Check --shape.")


def can_evaluate_shapes() -> bool:
    """Tell whether onnxscript is installed. The runtime-only install lacks it."""
    return importlib.util.find_spec("onnxscript") is not None


def _carried_at_one_shape(model: ir.Model) -> list[ir.Value]:
    """Return the inputs of Loop bodies whose shape is the same in each iteration."""
    bodies = (q.attr(node, "body") for node in q.all_nodes(model.graph) if q.kind(node) == "Loop")
    pairs = (pair for x in bodies for pair in zip(x.inputs[2:], x.outputs[1:], strict=False))
    return [before for before, after in pairs if q.same_dims(q.dims(before), q.dims(after))]


def _evaluate_shape_arithmetic(model: ir.Model) -> None:
    """Symbolic inference follows only the common ops, so compute the rest on a scratch copy."""
    from onnxscript import optimizer

    scratch = model.clone()
    for _ in range(3):
        for value in q.all_values(scratch):
            _forget_symbols(value)
        optimizer.fold_constants(scratch, onnx_shape_inference=True, should_fold=_is_small)
        infer(scratch)
        if _is_static(scratch):
            break
    found = concrete_shapes(scratch)
    for value in q.all_values(model):
        if q.static_shape(value) is None and value.name in found:
            value.shape = ir.Shape(found[value.name])


def _forget_symbols(value: ir.Value) -> None:
    if value.shape is not None and not value.shape.is_static():
        value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])


def _is_static(model: ir.Model) -> bool:
    return all(q.static_shape(value) is not None for value in q.all_values(model) if value.name)


def _is_small(node: ir.Node) -> bool | None:
    return None if all(q.constant(value) is not None for value in q.operands(node)) else False


def concrete_shapes(model: ir.Model) -> dict[str, tuple[int, ...]]:
    found = ((q.name_of(value), q.static_shape(value)) for value in q.all_values(model))
    return {name: shape for name, shape in found if shape is not None}
