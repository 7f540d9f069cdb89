"""Taint tracking through eager calls of a model, to see what each result was computed from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from export_model.exporters import torch_internals
from export_model.exporters.state.holders import is_atom
from export_model.inference.pytree import leaves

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
"""This op changes the rows that an input names, but a row reads the same after any such call."""


class Origin(NamedTuple):
    """How a tensor was computed from the inputs. A constant has none."""

    expression: int
    """A hash of the ops and their arguments."""
    state: str = ""
    """The name of something that went into it, and that an earlier call left behind."""


@dataclass
class _Taint:
    """The origin of what one storage holds."""

    origin: Origin | None
    overwritten: dict[object, Origin | None] = field(default_factory=dict)
    """The origin of the region that was last written, which holds nothing of the older values."""


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | torch.Tensor:
    """Return an object that a tensor shares with all its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _shape(tensor: torch.Tensor) -> torch.Size | None:
    return None if tensor.is_nested else tensor.shape


def _region(tensor: torch.Tensor) -> object:
    """Return a key for the elements of its storage that a tensor covers, in whatever order."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    axes = sorted((step, n) for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    return tensor.storage_offset(), tuple(axes)


class Dataflow(torch_internals.WriteObserver):
    """While it is active, the result of each op gets an `Origin` from those of its operands."""

    def __init__(self) -> None:
        self._targets: list[torch.Tensor] = []
        super().__init__(self._targets.append)
        self._taints = WeakIdKeyDictionary()

    def mark(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._taints[storage_of(tensor)] = _Taint(origin)

    def mark_inputs(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Begin a call. Whatever still exists of an earlier call's values is now state."""
        for taint in self._taints.values():
            if taint.origin is not None and not taint.origin.state:
                taint.origin, taint.overwritten = Origin(0, UNNAMED), {}
        for name, tensor in inputs.items():
            self.mark(tensor, Origin(hash(name)))

    def is_marked(self, tensor: torch.Tensor) -> bool:
        """Tell whether any part of the tensor's storage has an origin."""
        taint = self._taints.get(storage_of(tensor))
        return taint is not None and taint.origin is not None

    def origin(self, tensor: torch.Tensor) -> Origin | None:
        taint: _Taint | None = self._taints.get(storage_of(tensor))
        origin = taint and taint.overwritten.get(_region(tensor), taint.origin)
        if not origin:
            return None
        return Origin(hash((origin.expression, _shape(tensor), _region(tensor))), origin.state)

    def constant_key(self, tensor: torch.Tensor) -> object:
        """Return what an expression holds of a constant. All those of one shape count as equal."""
        return _shape(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._targets.clear()
        result = super().__torch_dispatch__(op, types, args, kwargs)
        name = op.__name__.partition(".")[0]
        if getattr(op, "is_view", False) or name in (*_READING_NO_VALUES, *_IDEMPOTENT):
            return result
        named = {key: x for key, x in (kwargs or {}).items() if key != "out"}
        operands = [*args[name in _OVERWRITING :], *named.values()]
        origin = self._combined(name, [leaf for _, leaf in leaves(operands)])
        for target in self._targets:
            self._write(target, origin)
        for index, (_, leaf) in enumerate(leaves(result)):
            is_new = isinstance(leaf, torch.Tensor) and all(leaf is not x for x in self._targets)
            if is_new and origin is not None and not self.is_marked(leaf):
                self.mark(leaf, Origin(hash((origin.expression, index)), origin.state))
        return result

    def _combined(self, name: str, operands: list[object]) -> Origin | None:
        keys: list[object] = [name]
        origins = []
        for operand in operands:
            if not isinstance(operand, torch.Tensor):
                keys.append(repr(operand) if is_atom(operand) else None)
            elif (origin := self.origin(operand)) is None:
                keys.append(self.constant_key(operand))
            else:
                keys.append(origin.expression)
                origins.append(origin)
        if not origins:
            return None
        return Origin(hash(tuple(keys)), max(origin.state for origin in origins))

    def _write(self, target: torch.Tensor, origin: Origin | None) -> None:
        old: _Taint = self._taints.get(storage_of(target)) or _Taint(None)
        is_whole = _region(target) is None or target.nbytes == target.untyped_storage().nbytes()
        whole = origin
        if old.origin is not None and not is_whole:
            expression = hash((old.origin.expression, origin, _region(target)))
            whole = Origin(expression, old.origin.state or (origin.state if origin else ""))
        self._taints[storage_of(target)] = _Taint(whole, {_region(target): origin})


class ValuesRead(torch.overrides.TorchFunctionMode):
    """Collects the origins of the tensors whose values Python code reads, as `item()` does."""

    def __init__(self, flow: Dataflow) -> None:
        super().__init__()
        self._flow = flow
        self.as_numbers: list[Origin] = []
        self.as_conditions: list[Origin] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = getattr(func, "__name__", "")
        for tensor in args if name in READING_VALUES else ():
            if isinstance(tensor, torch.Tensor) and (origin := self._flow.origin(tensor)):
                (self.as_conditions if name in _TO_CONDITIONS else self.as_numbers).append(origin)
        return func(*args, **kwargs or {})


class Unknown:
    """Stands for a value that differs from call to call, and records whether code depends on it.

    Arithmetic, indexing and methods give the same unknown, so `self.calls += 1` and
    `self.history.append(x)` run. Whatever needs a real value, such as `if` or `len`, is a read.
    """

    __slots__ = ("_name", "_reads")

    def __init__(self, name: str, reads: list[str]) -> None:
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_reads", reads)

    def _derived(self) -> Unknown:
        """Return what stands for a value that is computed from this one."""
        return self

    def _same(self, *args: object, **kwargs: object) -> Any:
        return self._derived()

    def _read(self, *args: object, **kwargs: object) -> Any:
        self._reads.append(self._name)
        raise TypeError(f"The value of {self._name} is not known.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._derived()

    def __format__(self, spec: str) -> str:
        return "?"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(leaf for _, leaf in leaves((args, kwargs)) if isinstance(leaf, cls))

    __call__ = __getitem__ = __setitem__ = __delitem__ = __setattr__ = _same
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _same
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __or__ = __round__ = _same
    __rfloordiv__ = __rmod__ = __rpow__ = _same
    __bool__ = __len__ = __iter__ = __contains__ = __hash__ = __array__ = _read
    __int__ = __float__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _read
