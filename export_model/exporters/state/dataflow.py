"""Following values through eager calls of a model, to see what each result was computed from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from export_model.exporters import torch_internals
from export_model.exporters.state.holders import is_atom

UNNAMED = "a tensor"
"""The name of state that is kept where a snapshot does not reach."""
_TO_NUMBERS = (
    *("__array__", "__complex__", "__dlpack__", "__float__", "__index__", "__int__"),
    *("item", "numpy", "tolist"),
)
_TO_CONDITIONS = ("__bool__", "__contains__", "allclose", "equal", "is_nonzero")
READING_VALUES = (*_TO_NUMBERS, *_TO_CONDITIONS)
"""The functions that hand a tensor's values to Python."""
_OVERWRITING = ("copy_", "fill_", "zero_")
_READING_NO_VALUES = (
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
)
_IDEMPOTENT = ("embedding_renorm_",)
"""It changes the rows that an input names, but a row reads the same whenever it is changed."""


class Origin(NamedTuple):
    """How a tensor was computed from the inputs. A constant has none."""

    expression: int
    """A hash of the ops and their arguments. All constants of one shape count as equal."""
    state: str = ""
    """The name of something that went into it, and that an earlier call left behind."""


@dataclass
class _Memory:
    origin: Origin | None
    overwritten: dict[Any, Origin | None] = field(default_factory=dict)
    """The part that was last written whole, which holds nothing of what was there before."""


def memory_of(tensor: torch.Tensor) -> Any:
    """An object that a tensor shares with all its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _shape(tensor: torch.Tensor) -> Any:
    return None if tensor.is_nested else tensor.shape


def _part(tensor: torch.Tensor) -> Any:
    """Which elements of its memory a tensor covers, in whatever order."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    axes = sorted((step, n) for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    return tensor.storage_offset(), tuple(axes)


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for each in value:
            yield from _flat(each)
    else:
        yield value


class Dataflow(torch_internals.Writes):
    """While it is active, the result of each op gets an `Origin` from those of its operands."""

    def __init__(self) -> None:
        self._targets: list[torch.Tensor] = []
        super().__init__(self._targets.append)
        self._memories = WeakIdKeyDictionary()

    def mark(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._memories[memory_of(tensor)] = _Memory(origin)

    def mark_inputs(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Begin a call. Whatever still exists of an earlier call's values is now state."""
        for memory in self._memories.values():
            if memory.origin is not None and not memory.origin.state:
                memory.origin, memory.overwritten = Origin(0, UNNAMED), {}
        for name, tensor in inputs.items():
            self.mark(tensor, Origin(hash(name)))

    def is_marked(self, tensor: torch.Tensor) -> bool:
        """Whether any part of its memory has an origin."""
        memory = self._memories.get(memory_of(tensor))
        return memory is not None and memory.origin is not None

    def origin(self, tensor: torch.Tensor) -> Origin | None:
        memory: _Memory | None = self._memories.get(memory_of(tensor))
        found = memory and memory.overwritten.get(_part(tensor), memory.origin)
        if not found:
            return None
        return Origin(hash((found.expression, _shape(tensor), _part(tensor))), found.state)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._targets.clear()
        result = super().__torch_dispatch__(op, types, args, kwargs)
        name = op.__name__.partition(".")[0]
        if getattr(op, "is_view", False) or name in (*_READING_NO_VALUES, *_IDEMPOTENT):
            return result
        named = {key: x for key, x in (kwargs or {}).items() if key != "out"}
        operands = [*args[name in _OVERWRITING :], *named.values()]
        origin = self._combined(name, list(_flat(operands)))
        for target in self._targets:
            self._write(target, origin)
        for index, each in enumerate(_flat(result)):
            is_new = isinstance(each, torch.Tensor) and all(each is not x for x in self._targets)
            if is_new and origin is not None and not self.is_marked(each):
                self.mark(each, Origin(hash((origin.expression, index)), origin.state))
        return result

    def _combined(self, name: str, operands: list[Any]) -> Origin | None:
        keys: list[Any] = [name]
        origins = []
        for each in operands:
            if not isinstance(each, torch.Tensor):
                keys.append(repr(each) if is_atom(each) else None)
            elif (origin := self.origin(each)) is None:
                keys.append(_shape(each))
            else:
                keys.append(origin.expression)
                origins.append(origin)
        if not origins:
            return None
        return Origin(hash(tuple(keys)), max(each.state for each in origins))

    def _write(self, target: torch.Tensor, origin: Origin | None) -> None:
        old: _Memory = self._memories.get(memory_of(target)) or _Memory(None)
        is_whole = _part(target) is None or target.nbytes == memory_of(target).nbytes()
        whole = origin
        if old.origin is not None and not is_whole:
            expression = hash((old.origin.expression, origin, _part(target)))
            whole = Origin(expression, old.origin.state or (origin.state if origin else ""))
        self._memories[memory_of(target)] = _Memory(whole, {_part(target): origin})


class ValuesRead(torch.overrides.TorchFunctionMode):
    """Collects the origins of the tensors whose values Python code reads, as `item()` does."""

    def __init__(self, flow: Dataflow) -> None:
        super().__init__()
        self._flow = flow
        self.as_numbers: list[Origin] = []
        self.as_conditions: list[Origin] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        for tensor in args if name in READING_VALUES else ():
            if isinstance(tensor, torch.Tensor) and (origin := self._flow.origin(tensor)):
                (self.as_conditions if name in _TO_CONDITIONS else self.as_numbers).append(origin)
        return func(*args, **kwargs or {})


class Unknown:
    """Stands for a value that differs from call to call, and notes whether the code depends on it.

    Arithmetic, indexing and methods give the same unknown, so `self.calls += 1` and
    `self.history.append(x)` run. Whatever needs a real value, such as `if` or `len`, is a read.
    """

    __slots__ = ("_name", "_reads")

    def __init__(self, name: str, reads: list[str]) -> None:
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_reads", reads)

    def _same(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def _read(self, *args: Any, **kwargs: Any) -> Any:
        self._reads.append(self._name)
        raise TypeError(f"The value of {self._name} is not known.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __format__(self, spec: str) -> str:
        return "?"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _flat([args, list((kwargs or {}).values())])
        return next(each for each in operands if isinstance(each, cls))

    __call__ = __getitem__ = __setitem__ = __delitem__ = __setattr__ = _same
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _same
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __or__ = __round__ = _same
    __bool__ = __len__ = __iter__ = __contains__ = __hash__ = __array__ = _read
    __int__ = __float__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _read
