"""Checking the output shapes that an ONNX file declares. A runtime plans its memory by them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.data.cases import Case
from export_model.graph import query as q
from export_model.graph.analysis.workload import size_at
from export_model.report import Port
from export_model.report.notes import add_note
from export_model.shapes.axes import dynamic_axes, sizes_of

_HUGE_SIZE = 1 << 24
"""A size beyond any constant that a Slice is likely to have."""


def verified_shape(
    output: ir.Value, declared: ir.Shape | None, inputs: Sequence[Port], cases: Sequence[Case]
) -> ir.Shape | None:
    """Return the declared shape, with each axis unknown that a run or shape inference disproves."""
    actual = [case.expected[q.name_of(output)].shape for case in cases]
    if declared is None or any(len(shape) != len(declared) for shape in actual):
        return output.shape
    case_sizes = [
        sizes_of({name: array.shape for name, array in case.sample.inputs.items()}, inputs)
        for case in cases
    ]
    huge_sizes = {label: _HUGE_SIZE for *_, label in dynamic_axes(inputs)}
    dims = [dim if isinstance(dim, int) else dim.value for dim in declared]
    inferred = q.dims(output) or []
    for axis, dim in enumerate(dims):
        observed = [(sizes, shape[axis]) for sizes, shape in zip(case_sizes, actual, strict=True)]
        if len(inferred) == len(dims) and (size := size_at(inferred[axis], huge_sizes)):
            observed.append((huge_sizes, size))
        if any(size_at(dim, sizes) not in (None, size) for sizes, size in observed):
            dims[axis] = None
            add_note(f"Axis {axis} of output '{output.name}' is not always {dim}, as declared.")
    return ir.Shape(dims)
