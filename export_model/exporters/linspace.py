"""`torch.linspace` with exactly the asked number of steps, and exact end points.

torch.export would freeze a dynamic count, so `KeepLinspaceSymbolic` sends each call to an op of our
own while the count is still symbolic. The translation counts in integers, since a float Range can
give one value too many, and measures each half from its own end, as PyTorch does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op

_NAME = "export_model::linspace"
torch.library.define(
    _NAME,
    "(Tensor? start, Scalar first, Tensor? end, Scalar last, SymInt steps, ScalarType dtype) -> "
    "Tensor",
)


@torch.library.impl(_NAME, "CompositeExplicitAutograd")
def _eager(start: Any, first: Any, end: Any, last: Any, steps: int, dtype: Any) -> torch.Tensor:
    ends = (first if start is None else start, last if end is None else end)
    return torch.linspace(*ends, steps, dtype=dtype)


@torch.library.register_fake(_NAME)
def _fake(start: Any, first: Any, end: Any, last: Any, steps: Any, dtype: Any) -> torch.Tensor:
    return torch.empty(steps, dtype=dtype)


def _call(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Any:
    ends = [(x.reshape(()), 0) if isinstance(x, torch.Tensor) else (None, x) for x in (start, end)]
    count = steps.item() if isinstance(steps, torch.Tensor) else steps
    return torch.ops.export_model.linspace(
        *ends[0], *ends[1], count, dtype or torch.get_default_dtype()
    )


class KeepLinspaceSymbolic(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        ours = func is torch.linspace and kwargs.get("out") is None
        return (_call if ours else func)(*args, **kwargs)


def translate_ours(start: Any, first: Any, end: Any, last: Any, steps: Any, dtype: int) -> Any:
    return translate(first if start is None else start, last if end is None else end, steps, dtype)


def translate(start: Any, end: Any, steps: Any, dtype: int = -1, **_: Any) -> Any:
    result = ir.DataType.FLOAT if dtype == -1 else ir.DataType(dtype)
    short = result in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    work = ir.DataType.FLOAT if short or result == ir.DataType.FLOAT else ir.DataType.DOUBLE

    def rounded(x: Any) -> Any:
        # PyTorch rounds each step of a 16-bit linspace, and onnxruntime's CPU kernels would not.
        return op.Cast(op.Cast(x, to=result), to=work) if short else x

    start, end = (op.Cast(op.Cast(_tensor(x), to=result), to=work) for x in (start, end))
    steps = _tensor(steps)
    index, final = op.Range(0, steps, 1), op.Sub(steps, 1)
    step = rounded(op.Div(rounded(op.Sub(end, start)), rounded(op.Cast(op.Max(final, 1), to=work))))
    up, down = (
        rounded(op.Mul(step, rounded(op.Cast(i, to=work)))) for i in (index, op.Sub(final, index))
    )
    lower = op.Less(index, op.Max(op.Div(steps, 2), 1))
    return op.Cast(op.Where(lower, op.Add(start, up), op.Sub(end, down)), to=result)


def _tensor(x: Any) -> Any:
    return x if isinstance(x, ir.Value) else op.Constant(value=ir.tensor(np.asarray(x)))
