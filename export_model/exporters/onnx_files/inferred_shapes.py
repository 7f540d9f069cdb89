"""Checking the types and shapes that we inferred for a file, with onnxruntime.

Inference has rules for hundreds of ops, and some are wrong for an attribute or a contrib op. A pass
that believed such a shape would break a right file.
"""

from __future__ import annotations

import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from export_model.execution.isolation import IsolatedSession
from export_model.graph import query as q
from export_model.graph.analysis.workload import size_at
from export_model.graph.builder import retype
from export_model.graph.files import data_folder, save_external_data
from export_model.graph.inference import failures, set_dim
from export_model.graph.inference.shape_rules import is_left_out, leave_out
from export_model.graph.ports import describe_ports
from export_model.passes.normalizing import derive_shapes
from export_model.providers.sessions import Serialized, SessionError
from export_model.report.notes import add_note
from export_model.shapes.arrays import Sample
from export_model.shapes.axes import sizes_of

logger = logging.getLogger(__name__)
_Observed = Mapping[str, list[int]]
"""The shape of each tensor of the main graph, in one run."""


def check_inferred(model: ir.Model, sample: Sample | None, scratch: Path) -> None:
    """Take onnxruntime's types, and forget the shapes that a run on the sample contradicts."""
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            bare = _without_annotations(model)
            if data_folder(bare) is None:  # or the weights would be copied several times
                save_external_data(bare, Path(folder, "weights"))
            if _correct_types(model, bare):
                derive_shapes(model, trusts_formulas=False)
            if sample is not None:
                _correct_shapes(model, _observe(model, bare, sample), sample)
    except SessionError as error:  # it has custom ops, or the reference will fail too
        logger.debug("The inferred shapes are not checked: %s", error.cause)
    unknown = {x.op_type for x in model.graph if is_left_out(x)}
    unknown |= {x.op_type for x in failures(model)}
    if unknown:
        add_note(
            f"We could not infer the shapes after {', '.join(sorted(unknown))}, so fewer passes "
            "apply there."
        )


def _computed(model: ir.Model) -> Iterator[ir.Value]:
    nodes = (node for node in model.graph if q.kind(node) != "Constant")
    return (value for node in nodes for value in node.outputs if value.name)


def _without_annotations(model: ir.Model) -> ir.Model:
    bare = model.clone()
    for node in q.all_nodes(bare.graph):
        for value in node.outputs:
            value.type = value.shape = None
    return bare


def _correct_types(model: ir.Model, bare: ir.Model) -> bool:
    """Return whether any type changed. Those of standard ops alone need no check."""
    values = list(_computed(model))
    if all(x.type is not None for x in values) and not any(x.domain for x in model.graph):
        return False
    bare.graph.outputs[:] = list(_computed(bare))
    with IsolatedSession(Serialized.of(bare), as_written=True) as session:
        types = session.output_types()
    changed = False
    for value in values:
        if match := re.fullmatch(r"tensor\((\w+)\)", types[q.name_of(value)]):
            dtype = ir.DataType(onnx.TensorProto.DataType.Value(match[1].upper()))
            if not q.is_tensor(value, dtype):
                retype(value, dtype)
                changed = True
        elif isinstance(value.type, ir.TensorType):
            value.type, value.shape, changed = None, None, True
    return changed


def _observe(model: ir.Model, bare: ir.Model, sample: Sample) -> _Observed:
    tensors = {x.name for x in _computed(model) if isinstance(x.type, ir.TensorType)}
    shapes = {
        q.name_of(value): ir.node("Shape", [value], outputs=[ir.Value(name=f"{value.name} shape")])
        for value in _computed(bare)
        if value.name in tensors
    }
    if not shapes:
        return {}
    bare.graph.extend(shapes.values())
    bare.graph.outputs[:] = [node.outputs[0] for node in shapes.values()]
    with IsolatedSession(Serialized.of(bare), as_written=True) as session:
        found = session.run(sample.inputs)
    return {name: found[q.name_of(node.outputs[0])].tolist() for name, node in shapes.items()}


def _correct_shapes(model: ir.Model, observed: _Observed, sample: Sample) -> None:
    """Leave out of inference each node that turns right shapes into a wrong one."""
    shapes = {name: array.shape for name, array in sample.inputs.items()}
    sizes = sizes_of(shapes, describe_ports(model.graph.inputs))
    while wrong := _first_wrong(model, observed, dict(sizes)):
        for node in wrong:
            logger.debug("The inferred shape of %s is wrong on %s", node.name, sample.label)
            leave_out(node)
            for value in node.outputs:
                value.const_value = None
                if q.rank(value) != len(observed.get(q.name_of(value), [])):
                    value.shape = None
                for axis in range(q.rank(value) or 0):
                    set_dim(value, axis, None)
        derive_shapes(model, trusts_formulas=False)


def _first_wrong(model: ir.Model, observed: _Observed, sizes: dict[str, int]) -> list[ir.Node]:
    """Return the nodes with a wrong shape that follow no other such node."""

    def is_right(value: ir.Value) -> bool:
        dims, shape = q.dims(value), observed.get(q.name_of(value))
        if dims is None or shape is None:
            return True
        for dim, size in zip(dims, shape, strict=False):
            if isinstance(dim, str) and size_at(dim, sizes) is None:
                sizes[dim] = size  # so that it must be the same wherever else it stands
        pairs = zip(dims, shape, strict=False)
        return len(dims) == len(shape) and all(size_at(x, sizes) in (None, y) for x, y in pairs)

    wrong, suspect = [], set[ir.Node]()
    for node in model.graph:
        if not suspect.isdisjoint(node.predecessors()):
            suspect.add(node)
        elif not is_left_out(node) and not all(map(is_right, node.outputs)):
            suspect.add(node)
            wrong.append(node)
    return wrong
