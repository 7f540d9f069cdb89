"""`linspace`, `arange` and what is made from them, with exactly as many values as in PyTorch.

They count in integers, since a float Range can give one value too many. `linspace` measures each
half from its own end, as PyTorch does, so its end points are exact.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor

from export_model.exporters.translations.shapes import is_symbolic
from export_model.exporters.translations.tables import (
    aten,
    decomposes,
    define_op,
    replaces,
    translates,
)


def _may_have_a_fraction(number: object) -> bool:
    return isinstance(number, torch.SymFloat) or (isinstance(number, float) and number % 1 != 0)


@decomposes(aten.arange.start, aten.arange.start_step)
def arange(start: float, end: float, step: float = 1, *, dtype: Any = None, **_: object) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if not (dtype.is_floating_point and any(map(_may_have_a_fraction, (start, end, step)))):
        return NotImplemented
    return torch.arange(math.ceil((end - start) / step), dtype=dtype) * step + start


def _eager(start: Any, first: Any, end: Any, last: Any, steps: int, dtype: Any) -> Tensor:
    ends = (first if start is None else start, last if end is None else end)
    return torch.linspace(*ends, steps, dtype=dtype)


_linspace = define_op(
    "linspace(Tensor? start, Scalar first, Tensor? end, Scalar last, SymInt steps, "
    "ScalarType dtype) -> Tensor",
    _eager,
    lambda start, first, end, last, steps, dtype: torch.empty(steps, dtype=dtype),
)
"""Each end is a tensor (`start`, `end`) or, where that is None, a number (`first`, `last`)."""


@replaces(torch.linspace)
def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **_: object) -> Tensor:
    ends = [(x.reshape(()), 0) if isinstance(x, Tensor) else (None, x) for x in (start, end)]
    count = steps.item() if isinstance(steps, Tensor) else steps
    return _linspace(*ends[0], *ends[1], count, dtype or torch.get_default_dtype())


@translates(_linspace)
def _translate(start: Any, first: Any, end: Any, last: Any, steps: Any, dtype: int) -> ir.Value:
    start, end = first if start is None else start, last if end is None else end
    return translate_linspace(start, end, steps, dtype)


@translates(
    aten.linspace.default,
    aten.linspace.Tensor_Tensor,
    aten.linspace.Tensor_Scalar,
    aten.linspace.Scalar_Tensor,
)
def translate_linspace(start: Any, end: Any, steps: Any, dtype: int = -1, **_: object) -> ir.Value:
    result = ir.DataType.FLOAT if dtype == -1 else ir.DataType(dtype)
    is_16_bit = result in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    work = ir.DataType.FLOAT if is_16_bit or result == ir.DataType.FLOAT else ir.DataType.DOUBLE

    def rounded(x: Any) -> Any:
        # PyTorch rounds each step of a 16-bit linspace, and onnxruntime's CPU kernels would not.
        return op.Cast(op.Cast(x, to=result), to=work) if is_16_bit else x

    start, end = (op.Cast(op.Cast(_tensor(x), to=result), to=work) for x in (start, end))
    steps = _tensor(steps)
    index, final = op.Range(0, steps, 1), op.Sub(steps, 1)
    step = rounded(op.Div(rounded(op.Sub(end, start)), rounded(op.Cast(op.Max(final, 1), to=work))))
    up, down = (
        rounded(op.Mul(step, rounded(op.Cast(i, to=work)))) for i in (index, op.Sub(final, index))
    )
    lower = op.Less(index, op.Max(op.Div(steps, 2), 1))
    return op.Cast(op.Where(lower, op.Add(start, up), op.Sub(end, down)), to=result)


def _tensor(x: object) -> ir.Value:
    return x if isinstance(x, ir.Value) else op.Constant(value=ir.tensor(np.asarray(x)))


@replaces(torch.logspace)
def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, **_: object
) -> Tensor:
    if not is_symbolic(steps) or (dtype and not dtype.is_floating_point):
        return NotImplemented
    return base ** linspace(start, end, steps, dtype=dtype)


@replaces(torch.fft.fftfreq)
def fftfreq(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    if not (is_symbolic(n) or is_symbolic(d)):
        return NotImplemented
    cycles = (torch.arange(n) + n // 2) % n - n // 2
    return cycles.to(dtype or torch.get_default_dtype()) / (n * d)


@replaces(torch.fft.rfftfreq)
def rfftfreq(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    if not (is_symbolic(n) or is_symbolic(d)):
        return NotImplemented
    return torch.arange(n // 2 + 1).to(dtype or torch.get_default_dtype()) / (n * d)


@replaces(torch.hamming_window)
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: torch.dtype | None = None,
    **_: object,
) -> Tensor:
    if not is_symbolic(window_length):
        return NotImplemented
    positions = torch.arange(window_length).to(dtype or torch.get_default_dtype())
    period = torch.sym_max(window_length - int(not periodic), 1)
    window = alpha - beta * (positions * (2 * math.pi) / period).cos()
    return window.masked_fill(torch.scalar_tensor(window_length, dtype=torch.int64) == 1, 1)


replaces(torch.hann_window)(functools.partial(hamming_window, alpha=0.5, beta=0.5))
