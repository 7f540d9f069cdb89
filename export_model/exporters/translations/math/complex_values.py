"""Complex tensors, as real ones with a last axis of 2.

ONNX computes on no complex type. onnxscript translates a few complex ops, and these are the others
that Fourier layers and rotary embeddings use.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor

from export_model.exporters.translations.tables import (
    Function,
    aten,
    decomposes_complex,
    define_op,
    translates,
    translates_complex,
)

# These are view_as_real and view_as_complex, without their demands on strides.
pairs = define_op(
    "pairs(Tensor x) -> Tensor",
    lambda x: torch.view_as_real(x.resolve_conj()).clone(),
    lambda x: x.new_empty((*x.shape, 2), dtype=x.dtype.to_real()),
)
from_pairs = define_op(
    "from_pairs(Tensor x) -> Tensor",
    lambda x: torch.complex(*x.unbind(-1)),
    lambda x: x.new_empty(x.shape[:-1], dtype=x.dtype.to_complex()),
)


@translates_complex(pairs)
@translates(from_pairs)
def _identity(x: ir.Value) -> ir.Value:
    return op.Identity(x)


def parts(x: object) -> tuple[Any, Any]:
    """Return the real and imaginary parts of any tensor or number."""
    if isinstance(x, Tensor):
        return pairs(x).unbind(-1) if x.is_complex() else (x, torch.zeros_like(x))
    return (x.real, x.imag) if isinstance(x, complex) else (x, 0)


def _is_real(x: Tensor | complex) -> bool:
    return not x.is_complex() if isinstance(x, Tensor) else not isinstance(x, complex)


@decomposes_complex(aten.complex.default)
def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    return from_pairs(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _on_pairs(target: Function, axis_arguments: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """Run a data movement op on the real view. A negative axis must skip its last axis."""

    def real(x: object) -> object:
        if isinstance(x, Tensor) and x.is_complex():
            return pairs(x)
        return [real(item) for item in x] if isinstance(x, list | tuple) else x

    def shifted(axis: int | list[int]) -> object:
        return [shifted(item) for item in axis] if isinstance(axis, list) else axis - (axis < 0)

    arguments = [shifted(x) if index in axis_arguments else real(x) for index, x in enumerate(args)]
    result = target(*arguments, **kwargs)
    return from_pairs(result) if isinstance(result, Tensor) else list(map(from_pairs, result))


for _axis_arguments, _names in {
    (): "index.Tensor alias",
    (1,): "select.int slice.Tensor unsqueeze squeeze.dim squeeze.dims index_select flip",
    (2,): "split.Tensor split_with_sizes slice_scatter select_scatter",
    (1, 2): "transpose.int",
}.items():
    for _name in _names.split():
        _op = operator.attrgetter(_name if "." in _name else f"{_name}.default")(aten)
        decomposes_complex(_op)(functools.partial(_on_pairs, _op, _axis_arguments))


@decomposes_complex(aten.reshape.default, aten.view.default, aten._unsafe_view.default)
def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return from_pairs(pairs(x).reshape(*shape, 2))


@decomposes_complex(aten.expand.default)
def expand(x: Tensor, shape: Sequence[int], **_: object) -> Tensor:
    return from_pairs(pairs(x).expand(*shape, 2))


@decomposes_complex(aten.repeat.default)
def repeat(x: Tensor, times: Sequence[int]) -> Tensor:
    return from_pairs(pairs(x).repeat(*times, 1))


@decomposes_complex(aten.constant_pad_nd.default, aten.pad.default)
def pad(x: Tensor, widths: Sequence[int], *how: Any) -> Tensor:
    mode, value = (*how, None)[:2] if how and isinstance(how[0], str) else ("constant", *how, 0)[:2]
    fills = parts(value or 0) if mode == "constant" else (None, None)
    return from_parts(
        *(aten.pad(part, widths, mode, fill) for part, fill in zip(parts(x), fills, strict=True))
    )


@decomposes_complex(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    real = [pairs(x if x.is_complex() else from_parts(*parts(x))) for x in tensors]
    return from_pairs(torch.cat(real, dim - (dim < 0)))


@decomposes_complex(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return to_copy(source, dtype=x.dtype).expand(x.shape)


@decomposes_complex(aten._to_copy.default)
def to_copy(x: Tensor, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    dtype = dtype or x.dtype
    real, imaginary = (part.to(dtype.to_real()) for part in parts(x))
    return from_parts(real, imaginary) if dtype.is_complex else real


@decomposes_complex(aten.zeros.default)
def zeros(shape: Sequence[int], *, dtype: torch.dtype, **_: object) -> Tensor:
    return from_pairs(torch.zeros(*shape, 2, dtype=dtype.to_real()))


@decomposes_complex(aten.zeros_like.default, aten.new_zeros.default)
def zeros_like(x: Tensor, shape: Any = None, *, dtype: Any = None, **_: object) -> Tensor:
    return torch.zeros(x.shape if shape is None else shape, dtype=dtype or x.dtype)


@decomposes_complex(aten.full.default)
def full(shape: Sequence[int], value: complex, *, dtype: Any = None, **_: object) -> Tensor:
    dtype = (dtype or torch.complex64).to_real()
    return from_parts(*(torch.full(shape, part, dtype=dtype) for part in parts(value)))


@decomposes_complex(aten.new_full.default)
def new_full(
    x: Tensor, shape: Sequence[int], value: Any, *, dtype: torch.dtype | None = None, **_: object
) -> Tensor:
    return torch.full(shape, value, dtype=dtype or x.dtype)


@decomposes_complex(aten._conj.default, aten.conj_physical.default, aten._conj_physical.default)
def conjugate(x: Tensor) -> Tensor:
    real, imaginary = parts(x)
    return from_parts(real, -imaginary)


@decomposes_complex(aten.add.Tensor, aten.add.Scalar)
def add(x: Tensor | complex, y: Tensor | complex, alpha: float = 1) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y if alpha == 1 else y * alpha)
    return from_parts(a + c, b + d)


@decomposes_complex(aten.sub.Tensor, aten.sub.Scalar)
def subtract(x: Tensor | complex, y: Tensor | complex, alpha: float = 1) -> Tensor:
    return add(x, y, -alpha)


def _bilinear(product: Callable[..., Tensor], x: Tensor | complex, y: Tensor | complex) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    if _is_real(x):
        return from_parts(product(a, c), product(a, d))
    if _is_real(y):
        return from_parts(product(a, c), product(b, c))
    return from_parts(product(a, c) - product(b, d), product(a, d) + product(b, c))


decomposes_complex(aten.mul.Tensor, aten.mul.Scalar)(functools.partial(_bilinear, operator.mul))
decomposes_complex(aten.matmul.default, aten.mm.default, aten.bmm.default)(
    functools.partial(_bilinear, operator.matmul)
)


@decomposes_complex(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], **_: object) -> Tensor:
    if len(operands) != 2:
        return NotImplemented
    return _bilinear(functools.partial(torch.einsum, equation), *operands)


@decomposes_complex(aten.div.Tensor, aten.div.Scalar)
def divide(x: Tensor | complex, y: Tensor | complex) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    if _is_real(y):
        return from_parts(a / c, b / c)
    square = c * c + d * d
    return from_parts((a * c + b * d) / square, (b * c - a * d) / square)


@decomposes_complex(aten.polar.default)
def polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    return from_parts(magnitude * angle.cos(), magnitude * angle.sin())


@decomposes_complex(aten.exp.default)
def exp(x: Tensor) -> Tensor:
    real, imaginary = parts(x)
    return polar(real.exp(), imaginary)


@decomposes_complex(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    real, imaginary = parts(x)
    return torch.atan2(imaginary, real)


@decomposes_complex(aten.where.self)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return from_parts(*(torch.where(condition, *xy) for xy in zip(parts(x), parts(y), strict=True)))


@decomposes_complex(aten.sum.dim_IntList)
def sum_over(x: Tensor, *args: Any, **_: object) -> Tensor:
    return from_parts(*(part.sum(*args) for part in parts(x)))


@decomposes_complex(aten.mean.dim)
def mean(x: Tensor, *args: Any, **_: object) -> Tensor:
    return from_parts(*(part.mean(*args) for part in parts(x)))
