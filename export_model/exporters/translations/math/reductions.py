"""Reductions that onnxruntime's kernels get wrong on long axes, empty axes, NaN or large integers.

They sum float32 sequentially, give 0 as the mean of an empty axis, skip NaN in a maximum, and sum
and multiply int64 in float64.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import ml_dtypes
import onnx_ir as ir
import torch
from onnxscript import opset20 as onnx_op
from torch import Tensor

from export_model.exporters.translations.deferred import (
    constant_scalar,
    depends_on_input_values,
    input_type,
    lowers,
    reapply,
)
from export_model.exporters.translations.shapes import at_least_1d, known
from export_model.exporters.translations.tables import aten, decomposes, define_op, translates
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.raising.non_finite import may_make_nan, upstream

_LONGEST_CUMULATIVE_SUM = 256
_LONGEST_SHORT_SUM = 4096
LONGEST_PLAIN_SUM = 1 << 16
_LONGEST_VECTORIZED_SUM = 1 << 20
"""The most elements that are summed in one pass."""
_EXTREMES = (aten.amax.default, aten.amin.default)
_NEVER_EMPTY = ops.names("AveragePool Conv ConvTranspose MaxPool")


def axes_of(x: Tensor, dim: int | list[int] | None) -> list[int]:
    """Return the axes that `dim` names. None and an empty list both mean every axis."""
    return ([dim] if isinstance(dim, int) else list(dim or ())) or list(range(x.ndim))


def _reduction(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Handle a scalar, which has an axis 0 in PyTorch alone, and `amax` or `amin` of all axes."""
    if not x.ndim:
        return op(x.unsqueeze(0), *args, **kwargs).reshape(())
    if op in _EXTREMES and not (args and args[0]):
        return op(x, axes_of(x, None), *args[1:])
    return NotImplemented


for _op in (*_EXTREMES, aten.all.dim, aten.all.dims, aten.any.dim, aten.any.dims):
    decomposes(_op)(functools.partial(_reduction, _op))


def _may_lose_precision(x: Tensor, dim: list[int] | None, dtype: torch.dtype | None) -> bool:
    """Tell whether a float32 sum may be long enough to lose precision.

    Along the last axes, onnxruntime keeps several partial sums, and so stays accurate for longer.
    Pooling is such a sum, and stays one pass at a dynamic size. The strides show a Transpose before
    the sum, which an optimizer may move after it.
    """
    if x.dtype != torch.float32 or dtype not in (None, torch.float32) or not x.ndim:
        return False
    axes = {axis % x.ndim for axis in axes_of(x, dim)}
    count = math.prod(x.shape[axis] for axis in axes)
    kept = [axis for axis in range(x.ndim) if axis not in axes and not known(x.shape[axis] == 1)]
    if all(axis < min(axes) and not known(x.stride(axis) == 1) for axis in kept):
        return known(count > _LONGEST_VECTORIZED_SUM)
    return not known(count <= LONGEST_PLAIN_SUM)


_plain_sum = define_op(
    "plain_sum(Tensor x, int[] axes) -> Tensor",
    lambda x, axes: x.sum(axes, keepdim=True),
    lambda x, axes: x.new_empty([1 if axis in axes else n for axis, n in enumerate(x.shape)]),
)


@translates(_plain_sum)
def _translate_plain_sum(x: ir.Value, axes: list[int]) -> ir.Value:
    return onnx_op.ReduceSum(x, list(axes), keepdims=1)


def _sum(
    op: Any, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Sum in two passes: the second sums the deviations from the first one's mean.

    It stays in float32, since browsers have no float64. A first sum that is short or nearly right
    is kept, so that counts stay exact.
    """
    if not _may_lose_precision(x, dim, dtype):
        return NotImplemented
    axes = sorted({axis % x.ndim for axis in axes_of(x, dim)})
    count, first = x.new_full((), math.prod(x.shape[axis] for axis in axes)), _plain_sum(x, axes)
    mean = first / count
    second = mean * count + _plain_sum(x - mean, axes)
    is_off = ((second - first).abs() > 1e-6 * second.abs()) & (count > _LONGEST_SHORT_SUM)
    total = torch.where(is_off, second, first)
    total = total if keepdim else total.squeeze(axes)
    return total / count if op.overloadpacket is aten.mean else total


for _op in (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim):
    decomposes(_op)(functools.partial(_sum, _op))


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    op = aten.linalg_vector_norm.default
    if ord in (1, 2) and _may_lose_precision(x, dim, dtype):
        total = (x.abs() if ord == 1 else x * x).sum(axes_of(x, dim), keepdim)
        return total if ord == 1 else total.sqrt()
    return _reduction(op, x, ord, dim, keepdim, dtype=dtype)


@lowers("CumSum")
def _compensated_cumsum(b: Builder, node: ir.Node) -> ir.Value | None:
    """Add each step's rounding error back, since PyTorch keeps the running sum in float64."""
    x, axis = q.operands(node)
    shape, index = q.dims(x), constant_scalar(axis)
    length = shape[int(index)] if shape and index is not None else None
    is_short = isinstance(length, int) and length <= _LONGEST_CUMULATIVE_SUM
    if input_type(node) != q.FLOAT or is_short or any(q.attrs(node).values()):
        return None
    running = b.CumSum(x, axis)
    rounding_error = b.CumSum(b.Sub(x, b.Sub(running, b.CumSum(x, axis, exclusive=1))), axis)
    return b.Where(b.IsNaN(rounding_error), running, b.Add(running, rounding_error))


@decomposes(aten.prod.dim_int, aten.prod.default)
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Multiply integers through `cumprod`, which is exact."""
    if x.is_floating_point() or x.is_complex() or dtype not in (None, torch.int64):
        if dim is None:
            return NotImplemented
        return _reduction(aten.prod.dim_int, x, dim, keepdim, dtype=dtype)
    rows = x.reshape(x.numel()) if dim is None else at_least_1d(x).movedim(dim, -1)
    result = torch.nn.functional.pad(rows.long(), (1, 0), value=1).cumprod(-1).select(-1, -1)
    return result.unsqueeze(dim) if dim is not None and keepdim and x.ndim else result


@lowers("ReduceSum")
def _exact_integer_sum(b: Builder, node: ir.Node) -> ir.Value | None:
    """Sum the high and the low 32 bits apart, so that each sum is exact in float64."""
    x = q.operand(node, 0)
    if x.dtype != q.INT64 or q.behind(x, "Cast").dtype != q.INT64:
        return None
    high = b.Div(x, 1 << 32)
    low = b.Sub(x, b.Mul(high, 1 << 32))
    return b.Add(b.Mul(reapply(b, node, high), b.const(1 << 32)), reapply(b, node, low))


@lowers("ReduceMean")
def _mean_with_empty_axis(b: Builder, node: ir.Node) -> ir.Value | None:
    """Make the mean of an empty axis NaN."""
    x, dtype = q.operand(node, 0), input_type(node)
    if dtype is None or not dtype.is_floating_point() or not _may_be_empty(node):
        return None
    has_items = b.cast(b.ReduceMin(b.Shape(x), keepdims=0), q.BOOL)
    mean = reapply(b, node, x)
    return b.Mul(mean, b.Where(has_items, b.const(1, dtype), b.const(math.nan, dtype)))


def _may_be_empty(reduction: ir.Node) -> bool:
    x, axes_input = q.operand(reduction, 0), q.optional(reduction, 1)
    if q.made_by(q.behind(x, *ops.UNARY, *ops.NORMS, "Add", "BatchNormalization"), *_NEVER_EMPTY):
        return False
    while x.shape is None and (step := q.made_by(x, *ops.UNARY, *ops.BROADCASTING)):
        x = q.operand(step, 0)
    if (shape := q.dims(x)) is None:
        return True
    axes = q.integers(axes_input and q.behind(axes_input, "Reshape")) or range(len(shape))
    return any(shape[axis] == 0 or not isinstance(shape[axis], int) for axis in axes)


@lowers("ReduceMax", "ReduceMin")
def _extreme_with_nan(b: Builder, node: ir.Node) -> ir.Value | None:
    """Propagate NaN. Clipping to 0 finds it without a comparison, which CoreML lacks."""
    x, dtype = q.operand(node, 0), input_type(node)
    if dtype is None or not dtype.is_floating_point():
        return None
    zero = b.const(0, dtype)
    nan_or_zero = b.ReduceSum(b.Clip(x, zero, zero), *node.inputs[1:], **q.attrs(node))
    return b.Sub(reapply(b, node, x), nan_or_zero)


@lowers("MaxPool")
def _pool_with_nan(b: Builder, node: ir.Node) -> ir.Value | None:
    """Propagate NaN. That takes a second pooling, so it is done only if the model may make one."""
    x, dtype = q.operand(node, 0), input_type(node)
    if dtype is None or not dtype.is_floating_point() or not _may_hold_nan(x):
        return None
    has_nan = b.cast(reapply(b, node, b.cast(b.IsNaN(x), dtype)), q.BOOL)
    return b.Where(has_nan, b.const(math.nan, dtype), reapply(b, node, x))


@lowers("ScatterElements")
def _scattered_extreme_with_nan(b: Builder, node: ir.Node) -> ir.Value | None:
    """Propagate NaN through a scattered maximum or minimum, if the model may make one."""
    (x, index, source), dtype = q.operands(node), input_type(node)
    if q.attr(node, "reduction") not in ("max", "min") or dtype is None:
        return None
    if not dtype.is_floating_point() or not _may_hold_nan(node.outputs[0]):
        return None
    start, added = (b.Clip(value, b.const(0, dtype), b.const(0, dtype)) for value in (x, source))
    nan_or_zero = b.ScatterElements(start, index, added, **q.attrs(node) | {"reduction": "add"})
    return b.Sub(reapply(b, node, x), nan_or_zero)


def _may_hold_nan(x: ir.Value) -> bool:
    """Tell whether the value may hold NaN although the graph's inputs are finite."""
    sources = (value for value in upstream(x, ends=["Shape"]) if may_make_nan(value.producer()))
    return any(map(depends_on_input_values, sources))


@lowers("ArgMax", "ArgMin")
def _index_of_nan(b: Builder, node: ir.Node) -> ir.Value | None:
    """Return the index of the first NaN if there is one, even beside an infinity."""
    x, dtype = q.operand(node, 0), input_type(node)
    if dtype is None or not dtype.is_floating_point():
        return None
    limit = float(ml_dtypes.finfo(dtype.numpy()).max)
    finite = b.Clip(x, b.const(-limit, dtype), b.const(limit, dtype))
    winning = b.const(math.inf if node.op_type == "ArgMax" else -math.inf, dtype)
    return reapply(b, node, b.Where(b.IsNaN(x), winning, finite))
