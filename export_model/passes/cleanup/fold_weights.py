"""Fold ops on weights into lazy weights, which are computed as they are written out.

    MatMul(x, Transpose(W))  ->  MatMul(x, Wt)

It does not fire where the file would grow: on a large weight with other users, a Cast that widens
one, or a broadcast that spreads small tensors into a large one. onnxruntime folds those when it
loads the model.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.ops import VIEWS
from export_model.passes.base import NodePass
from export_model.passes.cleanup.fold_constants import LARGEST_INPUT, LARGEST_RESULT, widens_weight


def _function(node: ir.Node, shape: tuple[int, ...]) -> Callable[..., Any] | None:
    kind, axis, perm = q.kind(node), q.attr(node, "axis"), q.attr(node, "perm")
    if kind in VIEWS:
        return lambda data, *_: data.reshape(shape)
    if kind == "Transpose":
        return lambda data: data.transpose(perm)
    if kind == "Concat":
        return lambda *parts: np.concatenate(parts, axis)
    if kind == "Slice":
        return _slice
    if kind == "Cast" and not widens_weight(node):
        return lambda data: data
    return {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "MatMul": np.matmul}.get(kind)


def _slice(data: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * data.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[i], ends[i], 1 if steps is None else steps[i])
    return data[tuple(index)]


def lazy(
    function: Callable[..., Any],
    tensors: list[ir.TensorProtocol | None],
    dtype: ir.DataType,
    shape: tuple[int, ...],
) -> ir.TensorProtocol:
    """Return `function` of the tensors' data, as a tensor that is computed whenever it is read."""

    def compute() -> ir.TensorProtocol:
        data = function(*(None if tensor is None else q.read(tensor) for tensor in tensors))
        return ir.tensor(np.asarray(data, dtype.numpy()))

    return ir.LazyTensor(compute, dtype, ir.Shape(shape))


class FoldWeights(NodePass):
    name = "fold-weights"

    def rewrite(self, node: ir.Node) -> bool:
        if any(value.dtype == ir.DataType.STRING for value in (*q.operands(node), *node.outputs)):
            return False
        if q.kind(node) == "Split":
            return _fold_split(node)
        result = node.outputs[0]
        shape, inputs = q.static_shape(result), q.operands(node)
        if shape is None or result.dtype is None or any(q.stored(x) is None for x in inputs):
            return False
        function = _function(node, shape)
        if function is None or any(_is_shared(value, node) for value in inputs):
            return False
        tensors = [q.stored(value) for value in node.inputs]
        held = sum(tensor.size for tensor in tensors if tensor is not None)
        if node.op_type in ("Add", "Sub", "Mul") and math.prod(shape) > max(held, LARGEST_RESULT):
            return False
        replace(result, Builder(node).weight(lazy(function, tensors, result.dtype, shape)))
        return True


def _fold_split(node: ir.Node) -> bool:
    """Fold the parts of a weight, as of a recurrent layer whose gates are put in another order."""
    weight, parts, axis = q.operand(node, 0), list(node.outputs), q.attr(node, "axis", 0)
    tensor, shapes = q.stored(weight), [q.static_shape(part) for part in parts]
    if tensor is None or None in shapes or _is_shared(weight, node):
        return False
    b, start = Builder(node), 0
    for part, shape in zip(parts, filter(None, shapes), strict=True):
        stop = start + shape[axis]
        take = functools.partial(_slice, starts=[start], ends=[stop], axes=[axis])
        if part.uses() or part.is_graph_output():
            replace(part, b.weight(lazy(take, [tensor], tensor.dtype, shape)))
        start = stop
    return True


def _is_shared(value: ir.Value, node: ir.Node) -> bool:
    tensor = q.stored(value)
    assert tensor is not None
    if tensor.size <= LARGEST_INPUT or all(user.op_type == "Slice" for user in value.consumers()):
        return False
    return value.is_graph_output() or any(user is not node for user in value.consumers())
