"""Filling in the types and shapes of a graph's tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir
import onnx_shape_inference
from onnx_ir.passes import common

from export_model.errors import InputError, first_line
from export_model.graph import query as q
from export_model.graph import shape_rules
from export_model.graph.builder import absent_outputs_kept
from export_model.shapes.decoder import LOGITS, DecoderSpec

_INFERENCE_ERRORS = (onnx_shape_inference.ShapeInferenceError, onnx_shape_inference.OpUsageError)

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


def infer(model: ir.Model) -> None:
    """Fill in missing types and shapes."""
    for value in q.all_values(model):
        if not all(map(is_readable, dims := q.dims(value) or [])):
            value.shape = ir.Shape([dim if is_readable(dim) else None for dim in dims])
    with absent_outputs_kept(model):
        try:
            _infer_even_with_dead_branches(model)
        except _INFERENCE_ERRORS as error:
            raise InputError(
                f"The graph's shapes do not fit together: {first_line(error)}",
                "Check the model and --shape.",
            ) from error


def _infer_even_with_dead_branches(model: ir.Model) -> None:
    """The branch of an If that is not taken at these sizes need not make sense at them."""
    try:
        onnx_shape_inference.infer_symbolic_shapes(model, warn_on_missing=False)
    except onnx_shape_inference.ShapeInferenceError as error:
        if any(node.name == error.node_name for node in model.graph):
            raise
        onnx_shape_inference.infer_symbolic_shapes(model, policy="skip", warn_on_missing=False)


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
