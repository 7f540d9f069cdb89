"""Emitting the tests of a graph's input values as ONNX nodes."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.report import ValueRange

_DOUBLE = ir.DataType.DOUBLE


def value_tests(
    b: Builder, given: ir.Value, accepted: ValueRange, opset: int
) -> Iterator[tuple[str, ir.Value]]:
    """Emit the tests of `shapes/value_ranges.py`. An empty input passes them all."""
    name, is_float = given.name, given.dtype is not None and given.dtype.is_floating_point()

    @functools.cache
    def items() -> ir.Value:
        dtype = _DOUBLE if given.dtype == _DOUBLE else q.FLOAT
        return b.Flatten(b.cast(given, dtype), axis=int((q.rank(given) or 0) > is_float))

    def each_item(reduction: str, x: ir.Value) -> ir.Value:
        if opset < 18:
            return b.op(reduction, x, axes=[1])
        return b.op(reduction, x, b.const([1]))

    def nowhere(found: ir.Value) -> ir.Value:
        flat = b.Reshape(b.cast(found, q.FLOAT), b.const([-1]))
        return b.Less(b.ReduceSum(flat), b.const([0.5], q.FLOAT))

    def beyond(comparison: str, reduction: str, number: float) -> ir.Value:
        if is_float:
            return b.op(comparison, each_item(reduction, items()), limit(number))
        return b.op(comparison, b.cast(given, q.INT64), b.const(int(number)))

    def is_empty() -> ir.Value:
        return b.Equal(b.Size(given), b.const(0))

    def limit(number: float) -> ir.Value:
        return b.const(np.array(number), items().dtype)

    if not accepted.nan and is_float:
        yield f"{name} has no NaN", nowhere(b.IsNaN(items()))
    if not accepted.infinity and is_float:
        yield f"{name} has no infinity", nowhere(b.IsInf(items()))
    if not accepted.zeros:
        is_zero = b.Equal(each_item("ReduceL1", items()), limit(0))
        yield f"no item of {name} is all zeros", b.Or(nowhere(is_zero), is_empty())
    if accepted.minimum is not None:
        below = beyond("Less", "ReduceMin", accepted.minimum)
        yield f"{name} >= {accepted.minimum:.6g}", nowhere(below)
    if accepted.maximum is not None:
        above = beyond("Greater", "ReduceMax", accepted.maximum)
        yield f"{name} <= {accepted.maximum:.6g}", nowhere(above)
    if not accepted.constant:
        flat = b.Reshape(items(), b.const([1, -1]))
        least, most = each_item("ReduceMin", flat), each_item("ReduceMax", flat)
        is_same = b.And(b.Equal(least, most), b.Not(b.Equal(most, limit(0))))
        is_constant = b.And(is_same, b.Greater(b.Size(flat), b.const(1)))
        yield f"{name} is not one value throughout", nowhere(is_constant)
    if accepted.max_offset is not None:
        is_near = b.Not(b.Greater(b.Abs(items()), limit(accepted.max_offset)))
        holds = b.Or(b.Not(nowhere(is_near)), is_empty())
        yield f"some value of {name} is within {accepted.max_offset:.3g} of 0", holds
    if accepted.min_rms is None and accepted.max_rms is None:
        return
    rms = b.Sqrt(each_item("ReduceMean", b.Mul(items(), items())))
    if accepted.max_rms is not None:
        above = b.Greater(rms, limit(accepted.max_rms))
        yield f"the RMS of each item of {name} <= {accepted.max_rms:.3g}", nowhere(above)
    if accepted.min_rms is not None:
        below = b.And(b.Less(rms, limit(accepted.min_rms)), b.Greater(rms, limit(0)))
        yield f"the RMS of each item of {name} is 0 or >= {accepted.min_rms:.3g}", nowhere(below)
