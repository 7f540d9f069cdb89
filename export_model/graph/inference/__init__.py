"""Filling in the types and shapes of a graph's tensors."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence

import onnx_ir as ir
import onnx_shape_inference
from onnx_ir.passes import common

from export_model.graph import query as q
from export_model.graph.builder import absent_outputs_kept
from export_model.graph.inference import shape_rules
from export_model.graph.ports import describe_ports
from export_model.shapes.axes import as_identifier, dynamic_axes
from export_model.shapes.decoder import LOGITS, DecoderSpec

logger = logging.getLogger(__name__)

shape_rules.register()


@functools.cache
def is_readable(dim: q.Dim) -> bool:
    """torch writes some sizes with functions, such as CeilToInt, that onnx-ir cannot parse."""
    try:
        if isinstance(dim, str):
            ir.SymbolicDim(dim).free_symbols()
    except ValueError:
        return False
    return True


def infer(model: ir.Model, trusts_formulas: bool = True) -> None:
    """Fill in missing types and shapes. Those that no rule can give stay unknown: see `failures`.

    Without `trusts_formulas`, an input's axis such as "past + 1" may have any size.
    """
    with _plain_axis_names(model.graph, trusts_formulas), absent_outputs_kept(model):
        for value in q.all_values(model):
            if not all(map(is_readable, dims := q.dims(value) or [])):
                value.shape = ir.Shape([dim if is_readable(dim) else None for dim in dims])
        try:
            onnx_shape_inference.infer_symbolic_shapes(model, warn_on_missing=False)
        except (ValueError, TypeError, ArithmeticError):  # the library's own, or sympy's
            logger.debug("Shape inference stopped early", exc_info=True)


@contextlib.contextmanager
def _plain_axis_names(graph: ir.Graph, trusts_formulas: bool) -> Iterator[None]:
    """Give the inputs' axes names that formulas can hold. Only an unnamed axis keeps it."""
    inputs, symbols = {value.name: value for value in graph.inputs}, dict[str, str]()
    declared = []
    for name, axis, label in dynamic_axes(describe_ports(graph.inputs)):
        value = inputs[name]
        if not label.isidentifier() and not (trusts_formulas and is_readable(label)):
            label = symbols.setdefault(label, as_identifier(f"{name}_{axis}"))
        if (dim := (q.dims(value) or [])[axis]) != label:
            declared.append((value, axis, dim or label))
            set_dim(value, axis, label)
    yield
    for value, axis, dim in declared:
        set_dim(value, axis, dim)


def set_dim(value: ir.Value, axis: int, dim: q.Dim) -> None:
    dims = q.dims(value) or []
    value.shape = ir.Shape([*dims[:axis], dim, *dims[axis + 1 :]])


def failures(model: ir.Model) -> dict[ir.Node, str]:
    """Return the nodes whose rule failed in the last inference, each with the reason.

    Those of subgraphs are left out: a branch that is not taken need not fit the inputs' sizes.
    """
    return {x: x.meta[shape_rules.FAILURE] for x in model.graph if x.meta.get(shape_rules.FAILURE)}


def restore_outputs(model: ir.Model, promised: Sequence[ir.Shape | None]) -> None:
    """Give dynamic outputs their promised shapes, whose axis names inference would lose."""
    decoder = DecoderSpec.of(model.graph)
    last_only = decoder is not None and decoder.has_last_token_logits
    for value, shape in zip(model.graph.outputs, promised, strict=not last_only):
        if last_only and value.name == LOGITS:
            continue
        if shape is not None and q.static_shape(value) is None:
            value.shape = shape


def with_known_types(model: ir.Model) -> ir.Model:
    """A copy in which every tensor's type is known, whoever wrote the graph."""
    copy = model.clone()
    if copy.functions:
        common.InlinePass()(copy)
    if any(value.type is None and value.name for value in q.all_values(copy)):
        infer(copy)
    return copy
