"""Rewrites of a traced program, for ops that would need a second trace or be mistranslated."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch.fx import Node

from export_model.errors import InputError
from export_model.exporters import failures
from export_model.exporters.translations.shapes import is_symbolic, known
from export_model.exporters.translations.tables import ACTIVATIONS, aten

_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_UNBACKED_SYMBOL = re.compile(r"\bu\d+\b")
"""torch's symbol for a size that is known only at run time."""
_ARITHMETIC = (aten.add, aten.sub, aten.mul)
_ELEMENTWISE = (aten.add, aten.mul, *(getattr(aten, name) for name in ACTIVATIONS))
_MAKING_NEW_TENSORS = (
    *_ELEMENTWISE,
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.linear, aten.matmul, aten.cat),
    *(aten._native_batch_norm_legit_no_training, aten.group_norm, aten.layer_norm),
)


def rewrite_program(program: torch.export.ExportedProgram) -> None:
    """Apply the rewrites in place."""
    graph = program.graph
    for node in list(graph.nodes):
        if _op_of(node) in (aten.squeeze, aten.squeeze_):
            _refuse_data_dependent_squeeze(node)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            # Whether a view after attention is legal depends on the kernel that ran it.
            node.target = aten.reshape.default
        elif node.target == aten.__and__.Tensor:
            node.target = aten.bitwise_and.Tensor
        elif node.target in (aten.squeeze.dim, aten.squeeze_copy.dim) and _keeps_rank(node):
            node.target, node.args = aten.alias.default, node.args[:1]
        elif node.target == aten.chunk.default:
            _rewrite_chunk(node)
        elif node.target in _INDEXING:
            node.update_arg(1, [_as_int64(node, index) for index in node.args[1]])
        elif node.target == aten.rsub.Scalar or _is_arithmetic_with_a_size(node):
            _promote(node)
        if _mutates(node):
            _make_out_of_place(node)
    if any(_mutates(node) for node in graph.nodes):
        return  # `to` may return an alias, which only decomposition can follow
    for node in list(graph.nodes):
        if _op_of(node) is aten.to:
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif node.target is operator.getitem and not node.users:
            graph.erase_node(node)


def _op_of(node: Node) -> object:
    """Return the node's op without its overload, such as `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", None)


def _refuse_data_dependent_squeeze(node: Any) -> None:
    """Refuse to squeeze a size like `nonzero`'s. Tracing takes it not to be 1, with no guard."""
    shape, axes = node.args[0].meta["val"].shape, node.args[1] if node.args[1:] else None
    axes = range(len(shape)) if axes is None else [axes] if isinstance(axes, int) else axes
    for size in (shape[axis] for axis in axes if shape):
        if _UNBACKED_SYMBOL.search(str(size)) and not known(size != 1):
            raise InputError(
                "squeeze() meets an axis whose size depends on the inputs' values. Where that is "
                f"1, PyTorch drops the axis, which a graph cannot.{failures.node_location(node)}",
                "Name only the axes that are always 1, as in `nonzero().squeeze(1)`.",
            )


def _keeps_rank(node: Any) -> bool:
    """Tell whether a squeeze leaves its axis, which is not 1. ONNX's Squeeze would fail on it."""
    return node.meta["val"].ndim == node.args[0].meta["val"].ndim


def _rewrite_chunk(node: Any) -> None:
    """Rewrite a `chunk` that gives one part, or fewer than asked for. Both are mistranslated."""
    (source, count, *axis), parts = node.args, node.meta["val"]
    if len(parts) == 1:
        for user in list(node.users):
            user.target, user.args = aten.alias.default, (source,)
        node.graph.erase_node(node)
    elif len(parts) < count and isinstance(size := parts[0].shape[axis[0] if axis else 0], int):
        node.target, node.args = aten.split.Tensor, (source, size, *axis)


def _cast_before(node: Node, source: Node, dtype: torch.dtype) -> Node:
    with node.graph.inserting_before(node):
        cast = node.graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
    cast.meta = node.meta | {"val": source.meta["val"].to(dtype)}
    return cast


def _as_int64(node: Node, index: Node | None) -> Node | None:
    """Upcast an int32 index of the node, since GatherND and ScatterND take only int64."""
    if index is None or index.meta["val"].dtype != torch.int32:
        return index
    return _cast_before(node, index, torch.int64)


def _is_arithmetic_with_a_size(node: Node) -> bool:
    if _op_of(node) not in _ARITHMETIC:
        return False
    first, second = (getattr(x, "meta", {}).get("val") for x in node.args[:2])
    return isinstance(first, torch.Tensor) and is_symbolic(second)


def _promote(node: Any) -> None:
    """Cast to the result's type, as torch fails to in `1.0 - ints` and `ints * (height / 3)`."""
    source, dtype = node.args[0], node.meta["val"].dtype
    if source.meta["val"].dtype != dtype:
        node.update_arg(0, _cast_before(node, source, dtype))


def _make_out_of_place(node: Any) -> None:
    """Replace an op like `relu_` by `relu`, if nothing else can see the tensor that it writes.

    It keeps to float32, in which we decompose none of these ops.
    """
    name, _, overload = node.target.__name__.partition(".")
    op = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    is_plain = getattr(op, "overloadpacket", None) in _ELEMENTWISE and not node.kwargs
    if not is_plain or node.target.namespace != "aten":
        return
    source = node.args[0]
    readers = [user for user in source.users if user.target != aten.sym_size.int]
    producer = source.args[0] if source.target is operator.getitem else source
    types = {getattr(x.meta["val"], "dtype", None) for x in node.all_input_nodes}
    if _op_of(producer) in _MAKING_NEW_TENSORS and readers == [node] and types == {torch.float32}:
        node.target = op


def _mutates(node: Node) -> bool:
    name = getattr(_op_of(node), "__name__", "")
    return name.endswith("_") and not name.endswith("__")
