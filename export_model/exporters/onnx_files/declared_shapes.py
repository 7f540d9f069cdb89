"""Completing and correcting the shapes that a file declares for its inputs and outputs.

onnxruntime checks only an input's rank and its static sizes. All else may be false in a file that
runs, so a declaration stands only until a run disproves it.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.data.cases import Case
from export_model.graph import query as q
from export_model.graph.analysis.implied_shapes import implied_shape
from export_model.graph.analysis.workload import size_at
from export_model.graph.inference import set_dim
from export_model.graph.ports import describe_ports
from export_model.report import Port
from export_model.report.notes import add_note
from export_model.shapes.arrays import Sample
from export_model.shapes.axes import dynamic_axes, shapes_at, sizes_of

_HUGE_SIZE = 1 << 24
"""A size beyond any constant that a Slice is likely to have."""


def add_implied_ranks(graph: ir.Graph) -> None:
    """Give an input that has no shape the one rank that the ops on it allow."""
    for value in graph.inputs:
        if value.shape is None and (dims := implied_shape(value)) is not None:
            value.shape = ir.Shape([None] * len(dims))


def as_onnxruntime_checks(inputs: Sequence[Port]) -> list[Port]:
    """Return the inputs without their axes' names. onnxruntime takes any shape for a scalar."""
    return [
        Port(x.name, x.dtype, [dim if isinstance(dim, int) else None for dim in x.shape])
        if x.shape
        else Port(x.name, x.dtype, None)
        for x in inputs
    ]


def drop_disproved(graph: ir.Graph, samples: Sequence[Sample]) -> None:
    """Forget each axis's name, and each scalar's rank, that a sample which runs does not fit."""
    inputs = {value.name: value for value in graph.inputs}
    for sample in samples:
        ports = describe_ports(graph.inputs)
        shapes = {name: array.shape for name, array in sample.inputs.items()}
        declared = shapes_at(sizes_of(shapes, ports), ports, shapes)
        for name, axis, label in dynamic_axes(ports):
            if declared[name][axis] != shapes[name][axis]:
                set_dim(inputs[name], axis, None)
                add_note(f"Axis {axis} of input '{name}' is not always {label}, as declared.")
        for port in ports:
            if port.shape == [] and sample.inputs[port.name].size != 1:
                inputs[port.name].shape = None
                add_note(f"Input '{port.name}' is not always a scalar, as declared.")


def verified_shape(
    output: ir.Value, declared: ir.Shape | None, inputs: Sequence[Port], cases: Sequence[Case]
) -> ir.Shape | None:
    """Return the declared shape, with each axis unknown that a run or shape inference disproves.

    A runtime plans its memory by the declared shapes, so a wrong one must not be kept.
    """
    actual = [case.expected[q.name_of(output)].shape for case in cases]
    is_tensor = isinstance(output.type, ir.TensorType)
    if declared is None or not is_tensor or any(len(shape) != len(declared) for shape in actual):
        return output.shape
    case_sizes = [
        sizes_of({name: array.shape for name, array in case.sample.inputs.items()}, inputs)
        for case in cases
    ]
    labels = {(port.name, axis): x for port in inputs for axis, x in enumerate(port.shape or [])}
    names = {labels[name, axis]: label for name, axis, label in dynamic_axes(inputs)}
    huge_sizes = {label: _HUGE_SIZE for *_, label in dynamic_axes(inputs)}
    dims = [dim if isinstance(dim, int) else dim.value for dim in declared]
    inferred = q.dims(output) or []
    for axis, dim in enumerate(dims):
        observed = [(sizes, shape[axis]) for sizes, shape in zip(case_sizes, actual, strict=True)]
        if len(inferred) == len(dims) and (size := size_at(inferred[axis], huge_sizes)):
            observed.append((huge_sizes, size))
        claim = dim and names.get(dim, dim)
        if any(size_at(claim, sizes) not in (None, size) for sizes, size in observed):
            dims[axis] = None
            add_note(f"Axis {axis} of output '{output.name}' is not always {dim}, as declared.")
    return ir.Shape(dims)
