"""Small changes to a traced program, for ops that would need a second trace or mistranslate."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch

from export_model.errors import InputError
from export_model.exporters import failures
from export_model.exporters.translations.tables import aten, is_from_sizes, known

_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_FROM_VALUES = re.compile(r"\bu\d+\b")
"""torch's symbol for a size that is known only at run time."""
_ARITHMETIC = (aten.add, aten.sub, aten.mul)


def respell(program: torch.export.ExportedProgram) -> None:
    graph = program.graph
    for node in list(graph.nodes):
        _refuse_rank_from_values(node)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            # Whether a view after attention is legal depends on the kernel that ran it.
            node.target = aten.reshape.default
        elif node.target == aten.__and__.Tensor:
            node.target = aten.bitwise_and.Tensor
        elif node.target in (aten.squeeze.dim, aten.squeeze_copy.dim) and _keeps_rank(node):
            node.target, node.args = aten.alias.default, node.args[:1]
        elif node.target == aten.chunk.default:
            _cut_as_pytorch_does(node)
        elif node.target in _INDEXING:
            _widen_indices(node)
        elif node.target == aten.rsub.Scalar or _is_arithmetic_with_a_size(node):
            _promote(node)
    if any(_mutates(node) for node in graph.nodes):
        return  # `to` may return an alias, which only decomposition can follow
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) is aten.to:
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif node.target is operator.getitem and not node.users:
            graph.erase_node(node)


def _refuse_rank_from_values(node: Any) -> None:
    """Tracing takes a count such as that of `nonzero` never to be 1, and notes no condition."""
    if getattr(node.target, "overloadpacket", None) not in (aten.squeeze, aten.squeeze_):
        return
    shape, axes = node.args[0].meta["val"].shape, node.args[1] if node.args[1:] else None
    axes = range(len(shape)) if axes is None else [axes] if isinstance(axes, int) else axes
    for size in (shape[axis] for axis in axes if shape):
        if _FROM_VALUES.search(str(size)) and not known(size != 1):
            raise InputError(
                "squeeze() meets an axis whose size depends on the inputs' values. Where that is "
                f"1, PyTorch drops the axis, which a graph cannot.{failures.traced_place(node)}",
                "Name only the axes that are always 1, as in `nonzero().squeeze(1)`.",
            )


def _keeps_rank(node: Any) -> bool:
    """PyTorch's squeeze leaves an axis that is not 1, and ONNX's fails on it."""
    return node.meta["val"].ndim == node.args[0].meta["val"].ndim


def _cut_as_pytorch_does(node: Any) -> None:
    """The translation is wrong for one chunk, and where PyTorch gives fewer than were asked for."""
    (source, count, *axis), parts = node.args, node.meta["val"]
    if len(parts) == 1:
        for user in list(node.users):
            user.target, user.args = aten.alias.default, (source,)
        node.graph.erase_node(node)
    elif len(parts) < count and isinstance(size := parts[0].shape[axis[0] if axis else 0], int):
        node.target, node.args = aten.split.Tensor, (source, size, *axis)


def _cast_for(node: Any, source: Any, dtype: torch.dtype) -> Any:
    with node.graph.inserting_before(node):
        cast = node.graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
    cast.meta = node.meta | {"val": source.meta["val"].to(dtype)}
    return cast


def _widen_indices(node: Any) -> None:
    """ONNX's GatherND and ScatterND take only int64."""

    def wide(index: Any) -> Any:
        is_narrow = index is not None and index.meta["val"].dtype == torch.int32
        return _cast_for(node, index, torch.int64) if is_narrow else index

    node.update_arg(1, [wide(index) for index in node.args[1]])


def _is_arithmetic_with_a_size(node: Any) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _ARITHMETIC:
        return False
    first, second = (getattr(x, "meta", {}).get("val") for x in node.args[:2])
    return isinstance(first, torch.Tensor) and is_from_sizes(second)


def _promote(node: Any) -> None:
    """torch's own promotion fails on `1.0 - integers`, and on `integers * (height / 3)`."""
    source, dtype = node.args[0], node.meta["val"].dtype
    if source.meta["val"].dtype != dtype:
        node.update_arg(0, _cast_for(node, source, dtype))


def _mutates(node: torch.fx.Node) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return name.endswith("_") and not name.endswith("__")
