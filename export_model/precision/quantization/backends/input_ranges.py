"""The range of a layer's input: what the graph proves about it, and the rest found at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.composite_ops import GROUP_NORM
from export_model.precision.quantization.observers import ChannelStatistics

_TINY = 1e-30
_LOWEST_SILU = -0.2785
_SAME_VALUES = ops.VIEWS | {"Cast", "Transpose"}


class InputRange(NamedTuple):
    """What the graph proves about an input's values."""

    zero_point: int = 128
    lowest: float | None = None
    """A lower bound, which saves a ReduceMin."""
    keeps_nan: bool = False
    """Whether a NaN may stand among numbers, and must reach the output."""


def known_range(value: ir.Value, factors: np.ndarray, statistics: ChannelStatistics) -> InputRange:
    """Bound `value * factors` from below, if it follows a ReLU or a SiLU."""
    value = q.behind(value, "MaxPool", *_SAME_VALUES)
    if q.made_by(value, "Relu") is not None:
        return InputRange(0, 0.0)
    if not _is_silu_of_group_norm(value):  # without the norm, the bound would swamp a small item
        return InputRange()
    lowest = _LOWEST_SILU * float(factors.max())
    highest = max(np.median((statistics.max * factors).max(1)), 0)
    return InputRange(int(np.clip(np.ceil(255 * lowest / (lowest - highest)), 8, 128)), lowest)


def _is_silu_of_group_norm(value: ir.Value) -> bool:
    mul = q.made_by(value, "Mul")
    if mul is None:
        return False
    for x in q.operands(mul):
        gate = q.made_by(q.other_operand(mul, x), "Sigmoid")
        if gate is not None and gate.inputs[0] is x:
            return q.made_by(x, GROUP_NORM) is not None
    return False


def range_top(b: Builder, reduce: Callable[[str], ir.Value], known: InputRange) -> ir.Value:
    """Emit the value that 255 stands for. `reduce` applies a reduction, given its op's name."""
    extremes, minimum = [reduce("ReduceMax")], _TINY
    if known.lowest is None:
        extremes.append(b.Neg(reduce("ReduceMin")))
    elif known.lowest:
        minimum = -known.lowest * (255 - known.zero_point) / known.zero_point
    if known.keeps_nan:  # ReduceMax may skip a NaN, which the mean keeps and Max hands on
        extremes.append(reduce("ReduceMean"))
    return b.Max(*extremes, minimum)
