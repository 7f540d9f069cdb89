"""Checking the output shapes that an ONNX file declares. A runtime plans its memory by them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.data.cases import Case
from export_model.graph import query as q
from export_model.graph.analysis.workload import size_at
from export_model.report import Port
from export_model.shapes.axes import dynamic_axes, sizes_of

_FAR = 1 << 24
"""A size beyond any constant that a Slice is likely to have."""


def checked_claims(
    model: ir.Model,
    claims: Sequence[ir.Shape | None],
    inputs: Sequence[Port],
    cases: Sequence[Case],
) -> tuple[list[ir.Shape | None], list[str]]:
    """The claims, but for axes that a run or shape inference disproves, and a note on each."""
    sizes = [
        sizes_of({k: x.shape for k, x in case.sample.inputs.items()}, inputs) for case in cases
    ]
    far = {label: _FAR for *_, label in dynamic_axes(inputs)}
    shapes: list[ir.Shape | None] = []
    notes = []
    for value, claim in zip(model.graph.outputs, claims, strict=True):
        seen = [case.expected[q.name_of(value)].shape for case in cases]
        if claim is None or any(len(shape) != len(claim) for shape in seen):
            shapes.append(value.shape)
            continue
        dims, derived = [x if isinstance(x, int) else x.value for x in claim], q.dims(value) or []
        for axis, dim in enumerate(dims):
            facts = [(at, shape[axis]) for at, shape in zip(sizes, seen, strict=True)]
            if len(derived) == len(dims) and (size := size_at(derived[axis], far)):
                facts.append((far, size))
            if any(size_at(dim, at) not in (None, size) for at, size in facts):
                dims[axis] = None
                notes.append(
                    f"Axis {axis} of output '{value.name}' is not always {dim}, as declared."
                )
        shapes.append(ir.Shape(dims))
    return shapes, notes
