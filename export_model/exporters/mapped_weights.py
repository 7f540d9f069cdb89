"""fp32 weights that stay memory-mapped in the type of their file.

A library loads a checkpoint in fp32 by mapping each tensor and casting it, which copies it. Within
`keeping_weights_mapped`, that cast gives a `MappedWeight`. So the model is built as any fp32 model
is, and only its large weights differ: each is upcast while an op reads it.

A `computed_weight`, such as a quantized one, is computed from its file while an op reads it. So are
the weights that the library joins from several mapped ones, such as a mixture's experts.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from export_model.exporters import torch_internals

aten = torch.ops.aten
_16_BIT = (torch.bfloat16, torch.float16)
_LARGEST_COPIED = 1 << 16
"""A tensor with no more values than this is upcast once, when it is loaded."""
_CHUNK_PER_ROW, _LARGEST_CHUNK = 1 << 18, 1 << 22
"""How many weights a MatMul upcasts at a time. For one row, they fit in the processor's cache."""
_MOST_JOINED_PARTS = 1 << 12
"""Weights that would be joined from more runs of values than this are copied instead."""
_GATHERS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)
_VIEWS_OF_BITS = (aten.view.dtype, aten.view_as_complex.default)
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_DATA: Any = torch.Tensor.data


@dataclass(frozen=True)
class _Computed:
    """One row of values, of which any range is computed when it is read."""

    read: Callable[[int, int], torch.Tensor]
    size: int
    itemsize: int
    """The bytes that hold each value exactly."""


@dataclass
class _Storage:
    """The values that a weight and its views share, as one row."""

    values: torch.Tensor | _Computed


def _read(values: torch.Tensor | _Computed, start: int, stop: int) -> torch.Tensor:
    return values.read(start, stop) if isinstance(values, _Computed) else values[start:stop]


class MappedWeight(torch.Tensor):
    """An fp32 tensor whose values are kept in 16 bits or computed, until something writes to it.

    A view of it is another `MappedWeight`, and the result of any other op is an ordinary tensor.
    It has no memory of its own, so it needs `as_plain` before its address is taken, and before it
    is assigned to an ordinary tensor's `data`.
    """

    _storage: _Storage

    @staticmethod
    def __new__(cls, storage: _Storage, view: torch.Tensor) -> MappedWeight:
        weight = torch_internals.fp32_without_memory(cls, view)
        weight._storage = storage
        return weight

    def stored(self) -> torch.Tensor:
        """Return its values in the type in which they are kept, and if possible without a copy."""
        values, start = self._storage.values, int(self.storage_offset())
        if not isinstance(values, _Computed):
            return values.as_strided(self.shape, self.stride(), start)
        if not self.numel():
            return torch.empty(self.shape)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        return values.read(start, start + last + 1).as_strided(self.shape, self.stride())

    def _layout(self) -> torch.Tensor:
        """Return a tensor with its shape, strides and offset, for which nothing is computed."""
        values = self._storage.values
        if not isinstance(values, _Computed):
            return self.stored()
        whole = torch.empty(values.size, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if op in _VIEWS_OF_BITS:
            first._upcast_storage()
        elif op.is_view and isinstance(first, MappedWeight):
            return first._view(op, args[1:], kwargs)
        elif op in _GATHERS and isinstance(first, MappedWeight):
            return op(first.stored(), *args[1:], **kwargs).float()
        elif op in (aten.mm.default, aten.addmm.default) and isinstance(args[-1], MappedWeight):
            return _matmul_in_chunks(op, *map(as_plain, args[:-1]), args[-1], **kwargs)
        elif op is aten._grouped_mm.default and _is_by_expert(*args, **kwargs):
            return _matmul_by_expert(as_plain(first), *args[1:3])
        elif op is aten.equal.default and all(isinstance(x, MappedWeight) for x in args):
            return op(*(x.stored() for x in args))  # transformers compares the tables that it ties
        for tensor in torch_internals.written_tensors(op, args, kwargs):
            if isinstance(tensor, MappedWeight):
                tensor._upcast_storage()
        result = op(*map(as_plain, args), **{name: as_plain(x) for name, x in kwargs.items()})
        if torch.Tag.inplace_view in op.tags and isinstance(first, MappedWeight):
            first.data = result
        return result

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # In inference mode, an op that may copy, such as `reshape`, arrives whole.
        views = op.decompose(self, *args, **kwargs)
        if views is not NotImplemented:
            return views
        with torch.inference_mode(self.is_inference()):
            views = op(self._layout(), *args, **kwargs)
            if isinstance(views, torch.Tensor):
                return MappedWeight(self._storage, views)
            return [MappedWeight(self._storage, view) for view in views]

    def _upcast_storage(self) -> None:
        with torch.inference_mode(self.is_inference()):
            values = self._storage.values
            whole = values.read(0, values.size) if isinstance(values, _Computed) else values
            self._storage.values = whole.float()

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.dtype != torch.float32:
            raise TypeError(f"A mapped weight is float32, and cannot become {value.dtype}.")
        _DATA.__set__(self, value)
        if isinstance(value, MappedWeight):
            self._storage = value._storage
        else:
            self._storage = _Storage(value.new_empty(0).set_(value.untyped_storage()))

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return as_plain(self).numpy()

    def tolist(self) -> Any:
        return as_plain(self).tolist()

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy


def as_plain(value: Any) -> Any:
    """Return a mapped weight as an ordinary fp32 tensor, in a list too, and all else as it is."""
    if isinstance(value, list):
        return [as_plain(item) for item in value]
    return value.stored().float() if isinstance(value, MappedWeight) else value


def stored_bytes(tensor: torch.Tensor) -> int:
    """Return a tensor's size in the type in which it is kept, or in which it is computed."""
    values = tensor._storage.values if isinstance(tensor, MappedWeight) else tensor
    return tensor.numel() * values.itemsize


def computed_weight(shape: Sequence[int], compute: Callable[[slice], torch.Tensor]) -> torch.Tensor:
    """Return a matrix whose rows `compute` gives in fp32, whenever they are read."""
    rows, width = shape
    if rows * width <= _LARGEST_COPIED:
        return compute(slice(0, rows)).contiguous()

    def read(start: int, stop: int) -> torch.Tensor:
        first, offset = divmod(start, width)
        return compute(slice(first, -(-stop // width))).reshape(-1)[offset : offset + stop - start]

    storage = _Storage(_Computed(read, rows * width, torch.float32.itemsize))
    return MappedWeight(storage, torch.empty(rows, width, device="meta"))


def concatenated(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """Do as `torch.cat`. If all the tensors are mapped, so is the result."""
    weights = [x for x in tensors if isinstance(x, MappedWeight) and _is_unwritten_run(x)]
    if not weights or len(weights) < len(tensors):
        return torch.cat(list(tensors), dim)
    shape, dim = list(weights[0].shape), dim % weights[0].dim()
    other_sizes = {(x.shape[:dim], x.shape[dim + 1 :], x.dim()) for x in weights}
    count = math.prod(shape[:dim])
    if len(other_sizes) > 1 or count * len(weights) > _MOST_JOINED_PARTS:
        return torch.cat(list(tensors), dim)
    runs = [(x._storage.values, int(x.storage_offset()), x.numel() // count) for x in weights]
    parts = [(x, offset + i * size, size) for i in range(count) for x, offset, size in runs]
    starts = np.cumsum([0, *(size for _, _, size in parts)]).tolist()

    def read(start: int, stop: int) -> torch.Tensor:
        pieces = []
        for index in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
            (values, offset, size), at = parts[index], starts[index]
            pieces.append(_read(values, offset + max(start - at, 0), offset + min(stop - at, size)))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    shape[dim] = sum(x.shape[dim] for x in weights)
    storage = _Storage(_Computed(read, starts[-1], max(x.itemsize for x, _, _ in runs)))
    return MappedWeight(storage, torch.empty(shape, device="meta"))


def _is_unwritten_run(weight: MappedWeight) -> bool:
    """Tell whether its values lie in one run, to which nothing can write later."""
    values = weight._storage.values
    is_unwritten = isinstance(values, _Computed) or values.dtype in _16_BIT
    return is_unwritten and weight.is_contiguous() and weight.numel() > 0


def weights_checksum(module: torch.nn.Module, missing: Collection[str] = ()) -> str:
    """Hash the names, shapes and values of a module's state, except what its files were `missing`.

    Floats are hashed in fp32, so their files and stored types make no difference.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if torch.is_tensor(tensor) and name not in missing:
            digest.update(repr((name, tuple(tensor.shape))).encode())
            if isinstance(tensor, MappedWeight) and not tensor.is_contiguous():
                tensor = tensor.stored()  # or `reshape` would widen all of it
            for chunk in map(as_plain, tensor.reshape(-1).split(_LARGEST_CHUNK)):
                widened = chunk.float() if chunk.is_floating_point() else chunk
                digest.update(widened.contiguous().numpy().data)
    return digest.hexdigest()


def _matmul_in_chunks(op: Any, *operands: torch.Tensor, **scales: float) -> torch.Tensor:
    """Compute `mm` or `addmm`, and upcast only a few columns of the last operand at a time."""
    *bias, x, weight = operands
    (rows, depth), columns = x.shape, weight.shape[1]
    step = max(1, min(rows * _CHUNK_PER_ROW, _LARGEST_CHUNK) // max(1, depth))
    if step >= columns:
        return op(*bias, x, as_plain(weight), **scales)
    if isinstance(weight, MappedWeight) and weight.stride(0) != 1:
        weight = weight.stored()  # or each chunk of a computed weight would need all of its rows
    result = x.new_empty(rows, columns)
    compute = functools.partial(torch.addmm if bias else torch.mm, **scales)
    parts = [
        whole.split(step, 1) for whole in (result, weight, *(b.expand_as(result) for b in bias))
    ]
    for out, chunk, *bias_chunk in zip(*parts, strict=True):
        compute(*bias_chunk, x, as_plain(chunk).float(), out=out)
    return result


def _is_by_expert(x: Any, weight: Any, ends: Any = None, *more: Any, **options: Any) -> bool:
    """Tell whether a grouped MatMul gives each run of rows to one matrix of a mapped weight."""
    is_plain = ends is not None and all(value is None for value in (*more, *options.values()))
    return is_plain and isinstance(weight, MappedWeight) and (x.dim(), weight.dim()) == (2, 3)


def _matmul_by_expert(x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Compute a grouped MatMul, and read only the experts that have rows."""
    result, start = x.new_zeros(len(x), weight.shape[2]), 0
    for expert, end in enumerate(ends.tolist()):
        if end > start:
            result[start:end] = _matmul_in_chunks(aten.mm.default, x[start:end], weight[expert])
        start = end
    return result


class _LazyUpcast(torch.overrides.TorchFunctionMode):
    """Makes `tensor.to(torch.float32)` return a `MappedWeight`, for a large 16-bit tensor."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.Tensor.to and _can_stay_mapped(args[0]):
            stored, target = args[0], func(args[0].new_empty(0), *args[1:], **kwargs)
            if target.dtype == torch.float32 and target.is_cpu:
                start = stored.storage_offset() * stored.itemsize
                memory = stored.untyped_storage()[start : start + stored.nbytes]
                values = stored.new_empty(0).set_(memory)
                return MappedWeight(_Storage(values), values.view(stored.shape))
        elif func in (torch.cat, torch.stack) and kwargs.keys() <= {"dim"} and args:
            tensors, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if all(isinstance(x, MappedWeight) for x in tensors):
                is_stack = func is torch.stack
                return concatenated([x.unsqueeze(dim) if is_stack else x for x in tensors], dim)
        elif func == _DATA.__set__ and not isinstance(args[0], MappedWeight):
            args = args[0], as_plain(args[1])  # as in `Module.to`. This tensor needs real memory.
        return func(*args, **kwargs)


def _can_stay_mapped(tensor: torch.Tensor) -> bool:
    is_large = tensor.dtype in _16_BIT and tensor.numel() > _LARGEST_COPIED
    return is_large and tensor.is_cpu and tensor.is_contiguous()


@contextlib.contextmanager
def keeping_weights_mapped() -> Iterator[None]:
    """Keep a library that loads a model in fp32 from copying its large 16-bit weights."""
    with contextlib.ExitStack() as undo:
        # transformers would cast them in other threads, to which a mode does not apply.
        if _NO_THREADS in os.environ:
            undo.callback(os.environ.update, {_NO_THREADS: os.environ[_NO_THREADS]})
        else:
            undo.callback(os.environ.pop, _NO_THREADS, None)
        os.environ[_NO_THREADS] = "1"
        with _LazyUpcast():
            yield
