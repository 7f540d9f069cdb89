"""Real Fourier transforms and their inverses, and `istft`, at every size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor
from torch.nn import functional

from export_model.exporters.translations.deferred import constant_scalar, input_type, lowers
from export_model.exporters.translations.math.complex_values import from_pairs, pairs
from export_model.exporters.translations.shapes import along, known
from export_model.exporters.translations.tables import (
    aten,
    decomposes,
    define_op,
    replaces,
    translates,
)
from export_model.graph import query as q
from export_model.graph.builder import Builder


def _eager(x: Tensor, axis: int, inverse: bool, onesided: bool) -> Tensor:
    values = torch.complex(*x.unbind(-1)) if x.shape[-1] == 2 else x[..., 0]
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(values, dim=axis))


def _fake(x: Tensor, axis: int, inverse: bool, onesided: bool) -> Tensor:
    sizes = [n // 2 + 1 if onesided and i == axis else n for i, n in enumerate(x.shape[:-1])]
    return x.new_empty((*sizes, 2))


_dft = define_op("dft(Tensor x, int axis, bool inverse, bool onesided) -> Tensor", _eager, _fake)
"""ONNX's DFT. The last axis is 1 for real values or 2 for complex ones. The inverse has 1/n."""


@translates(_dft)
def _translate(x: ir.Value, axis: int, inverse: bool, onesided: bool) -> ir.Value:
    # onnxruntime takes the first axis for a batch.
    result = op.DFT(op.Unsqueeze(x, [0]), None, axis + 1, inverse=inverse, onesided=onesided)
    return op.Squeeze(result, [0])


def _is_power_of_two(size: int) -> bool:
    """Tell whether onnxruntime is accurate at this length. At others it loses half the digits."""
    return isinstance(size, int) and size.bit_count() == 1


@lowers("STFT")
def _accurate_stft(b: Builder, node: ir.Node) -> ir.Value | None:
    signal, step, window, length = node.inputs
    size = constant_scalar(length) if length else None
    if input_type(node) != q.FLOAT or (size is not None and _is_power_of_two(int(size))):
        return None
    signal, window = (x and b.Cast(x, to=int(ir.DataType.DOUBLE)) for x in (signal, window))
    return b.Cast(b.STFT(signal, step, window, length, **q.attrs(node)), to=int(q.FLOAT))


def _crop_or_pad(x: Tensor, axis: int, size: int) -> Tensor:
    """Crop or zero-pad an axis to `size`, whichever it takes at run time."""
    if known(x.shape[axis] == size):
        return x
    positions = torch.arange(size)
    items = x.index_select(axis, positions.clamp(max=x.shape[axis] - 1))
    return torch.where(along(positions < x.shape[axis], axis, x.ndim), items, 0)


def _full_spectrum(half: Tensor, axis: int, size: int) -> Tensor:
    """Return the whole spectrum of `size` real values, from its first half."""
    positions = torch.arange(size)
    is_mirrored = along(2 * positions > size, axis, half.ndim)
    half = _crop_or_pad(half, axis, size // 2 + 1)
    whole = half.index_select(axis, torch.minimum(positions, size - positions))
    return torch.where(is_mirrored & (torch.arange(2) == 1), -whole, whole)


def _transform(
    x: Tensor,
    sizes: Sequence[int] | None,
    dims: Sequence[int] | None,
    norm: str | None,
    inverse: bool,
    real: bool,
) -> Tensor:
    """Transform the axes. With `real`, the signal is real, and its spectrum is one-sided."""
    axes = [dim % x.ndim for dim in dims or range(-len(sizes or x.shape), 0)]
    defaults = [x.shape[axis] for axis in axes]
    defaults[-1] = 2 * (defaults[-1] - 1) if real and inverse else defaults[-1]
    requested = zip(sizes or defaults, defaults, strict=True)
    sizes = [default if known(size == -1) else size for size, default in requested]
    x = x if x.is_floating_point() or x.is_complex() else x.float()
    values = pairs(x) if x.is_complex() else x.unsqueeze(-1)
    steps = list(zip(axes, sizes, strict=True))
    for axis, size in steps if inverse else reversed(steps):
        is_onesided = real and axis == axes[-1]
        if inverse and values.shape[-1] == 1:
            values = functional.pad(values, (0, 1))
        fit = _full_spectrum if is_onesided and inverse else _crop_or_pad
        values = fit(values, axis, size)
        wide = values if _is_power_of_two(size) else values.double()
        values = _dft(wide, axis, inverse, is_onesided and not inverse).to(values.dtype)
    if norm in ("ortho", "forward"):
        count = values.new_full((), math.prod(sizes))
        scale = count.sqrt() if norm == "ortho" else count
        values = values * scale if inverse else values / scale
    return values[..., 0] if real and inverse else from_pairs(values)


def _hermitian(x: Tensor, sizes: Any, dims: Any, norm: str | None, inverse: bool) -> Tensor:
    """Conjugate the opposite real transform. onnxruntime gets the direct form's size wrong."""
    norm = {"ortho": "ortho", "forward": "backward"}.get(norm or "", "forward")
    if inverse:
        return _transform(x, sizes, dims, norm, inverse=False, real=True).conj_physical()
    return _transform(x.conj_physical(), sizes, dims, norm, inverse=True, real=True)


def _register(name: str, function: Callable[..., Tensor], **options: bool) -> None:
    """Register the 1D, 2D and N-D ops of one transform, such as `fft`, `fft2` and `fftn`."""
    transform = functools.partial(function, **options)

    @decomposes(getattr(aten, f"fft_{name}").default)
    def fft_1d(x: Tensor, n: int | None = None, dim: int = -1, norm: Any = None) -> Tensor:
        return transform(x, None if n is None else [n], [dim], norm)

    @decomposes(getattr(aten, f"fft_{name}2").default)
    def fft_2d(x: Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Tensor:
        return transform(x, s, dim, norm)

    @decomposes(getattr(aten, f"fft_{name}n").default)
    def fft_nd(x: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Tensor:
        return transform(x, s, dim, norm)


_register("fft", _transform, inverse=False, real=False)
_register("ifft", _transform, inverse=True, real=False)
_register("rfft", _transform, inverse=False, real=True)
_register("irfft", _transform, inverse=True, real=True)
_register("hfft", _hermitian, inverse=False)
_register("ihfft", _hermitian, inverse=True)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Overlap and add frames of the shape [..., count, length], `hop` apart."""
    count, length = frames.shape[-2:]
    pieces = -(-length // hop)
    hops = functional.pad(frames, (0, pieces * hop - length)).unflatten(-1, (pieces, hop))
    positions = torch.arange(count + pieces - 1)[:, None] - torch.arange(pieces)
    taken = hops[..., positions.clamp(min=0).clamp(max=count - 1), torch.arange(pieces), :]
    inside = ((positions >= 0) & (positions < count))[..., None]
    return torch.where(inside, taken, 0).sum(-2).flatten(-2)


@replaces(torch.istft, torch.Tensor.istft)
@decomposes(aten.istft.default)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    """Invert an STFT by overlap-add. The parameters must keep `torch.istft`'s names."""
    if return_complex:
        return NotImplemented
    hop, count = hop_length or n_fft // 4, input.shape[-1]
    spectra = from_pairs(pairs(input).transpose(-2, -3))
    frames = torch.fft.irfft(spectra, n_fft, norm="ortho" if normalized else None)
    window = frames.new_ones(win_length or n_fft) if window is None else window
    padding = n_fft - window.shape[0]
    window = functional.pad(window, (padding // 2, padding - padding // 2))
    signal = _overlap_add(frames * window, hop)
    envelope = _overlap_add((window * window).expand(count, n_fft), hop)
    start, end = n_fft // 2 * center, n_fft + hop * (count - 1)
    positions = start + torch.arange(end - 2 * start if length is None else length)
    kept = positions.clamp(max=end - 1)
    return torch.where(positions < end, signal[..., kept] / envelope[kept], 0)
