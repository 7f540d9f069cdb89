"""Random ops, each as a function of one call of `torch.rand` or `torch.randn`.

The reference computes them in the same way, from the same noise: see `exporters/fixed_noise.py`.
So validation cannot show that these formulas give PyTorch's distributions, and tests do.

ONNX's own Bernoulli and Dropout are avoided. onnxruntime 1.32 gives the first a probability of
1 - p, and its optimizer removes the second even in training mode.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from export_model.exporters.translations.tables import Function, Table, aten, decomposes
from export_model.report.notes import add_note

_F = TypeVar("_F", bound=Function)

SAMPLERS: Table = {}
"""The decompositions that the reference uses too."""


def _samples(*ops: object) -> Callable[[_F], _F]:
    """Register a sampler. A call with its own generator is left alone, since it may be seeded."""

    def register(function: _F) -> _F:
        def sample(*args: Any, generator: object = None, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if generator is None else NotImplemented

        SAMPLERS.update(dict.fromkeys(ops, decomposes(*ops)(sample)))
        return function

    return register


def _standard(draw: Function, size: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    """Draw in a type that onnxruntime has a kernel for."""
    dtype = dtype or torch.get_default_dtype()
    if dtype.is_complex:
        raise NotImplementedError("Complex noise cannot be exported. Draw its two parts.")
    noise = draw(size, dtype=dtype if dtype == torch.float64 else torch.float32)
    return noise.to(dtype) if dtype.is_floating_point else noise


@_samples(aten.randn_like.default)
def randn_like(x: Tensor, *, dtype: Any = None, **_: object) -> Tensor:
    return _standard(torch.randn, x.shape, dtype or x.dtype)


@_samples(aten.rand_like.default)
def rand_like(x: Tensor, *, dtype: Any = None, **_: object) -> Tensor:
    return _standard(torch.rand, x.shape, dtype or x.dtype)


@_samples(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Any = 1.0) -> Tensor:
    return mean + std * randn_like(mean + std)


@_samples(aten.normal.float_float)
def normal_of_size(mean: float, std: float, size: Any, *, dtype: Any = None, **_: object) -> Tensor:
    return mean + std * _standard(torch.randn, size, dtype)


@_samples(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return x.copy_(mean + std * randn_like(x))


@_samples(aten.log_normal_.default)
def log_normal_(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return x.copy_((mean + std * randn_like(x)).exp())


@_samples(aten.uniform_.default)
def uniform_(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return x.copy_(low + (high - low) * rand_like(x))


def _exponential(size: Sequence[int]) -> Tensor:
    """Draw at a rate of 1. It is never 0 or infinite, so its logarithm is finite."""
    return -torch.rand(size, dtype=torch.float32).clamp(2.0**-32, 1 - 2.0**-24).log()


@_samples(aten.exponential_.default)
def exponential_(x: Tensor, lambd: float = 1.0) -> Tensor:
    return x.copy_(_exponential(x.shape) / lambd)


@_samples(aten.geometric_.default)
def geometric_(x: Tensor, p: float) -> Tensor:
    return x.copy_((_exponential(x.shape) / -math.log1p(-p)).ceil())


@_samples(aten.cauchy_.default)
def cauchy_(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return x.copy_(median + sigma * (math.pi * (rand_like(x) - 0.5)).tan())


@_samples(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Any = None) -> Tensor:
    return (torch.rand(x.shape, dtype=torch.float32) < (x if p is None else p)).to(x.dtype)


@_samples(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: Tensor, p: Any = 0.5) -> Tensor:
    return x.copy_(bernoulli(x, p))


@_samples(aten.randint.low)
def randint(low: int, high: int, size: Any, *, dtype: Any = None, **_: object) -> Tensor:
    steps = (torch.rand(size, dtype=torch.float64) * (high - low)).to(torch.int64)
    return (low + steps).to(dtype or torch.int64)


@_samples(aten.randint.default)
def randint_from_0(high: int, size: Any, **options: Any) -> Tensor:
    return randint(0, high, size, **options)


@_samples(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(x: Tensor, *bounds: int, dtype: Any = None, **_: object) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return randint(low, high, x.shape, dtype=dtype or x.dtype)


@_samples(aten.random_.to, getattr(aten.random_, "from"))
def random_(x: Tensor, *bounds: int) -> Tensor:
    return x.copy_(randint_like(x, *bounds))


@_samples(aten.randperm.default)
def randperm(count: int, *, dtype: Any = None, **_: object) -> Tensor:
    return torch.rand(count, dtype=torch.float64).argsort(stable=True).to(dtype or torch.int64)


@_samples(aten.multinomial.default)
def multinomial(weights: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    if not replacement:
        return (weights / _exponential(weights.shape)).topk(num_samples).indices
    noise = _exponential([*weights.shape[:-1], num_samples, weights.shape[-1]])
    return (weights.unsqueeze(-2) / noise).argmax(-1)


@decomposes(aten.dropout.default)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Decompose it as eager PyTorch does."""
    if not train or p in (0, 1):
        return NotImplemented
    note_dropout(x, p, train)
    return x * (bernoulli(x, 1 - p) / (1 - p))


@decomposes(aten.dropout_.default, aten.feature_dropout.default, aten.alpha_dropout.default)
def note_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Only tell the user. PyTorch's own decomposition leads to `bernoulli_`."""
    if train and p:
        add_note(
            "Dropout is active, as in training mode. If that is a mistake, pass "
            "training=self.training to it, or call eval() before torch.export."
        )
    return NotImplemented
