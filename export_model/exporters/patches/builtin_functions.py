"""Patches that let Python's built-in functions take a symbolic size without fixing its value."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

Patch = tuple[dict[str, Any], str, object]
"""A namespace, a name in it, and the value that the name is to have."""


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply the patches, and undo them after the block."""
    with contextlib.ExitStack() as undo:
        for namespace, name, value in patches:
            if name in namespace:
                undo.callback(namespace.__setitem__, name, namespace[name])
            else:
                undo.callback(namespace.pop, name)
            namespace[name] = value
        yield


def symbolic_math() -> contextlib.AbstractContextManager[None]:
    """Patch `math.sqrt`, which specializes a size, and `max` and `min` of 3 or more sizes."""
    patches: list[Patch] = [(vars(math), "sqrt", functools.partial(_sqrt, math.sqrt))]
    for name in ("max", "min"):
        patches.append((vars(builtins), name, functools.partial(_extreme, getattr(builtins, name))))
    return patched(patches)


def _sqrt(unpatched: Callable[[float], float], value: float) -> float:
    is_size = isinstance(value, torch.SymInt | torch.SymFloat)
    return torch.sym_sqrt(torch.sym_float(value)) if is_size else unpatched(value)


def _extreme(unpatched: Callable[..., object], *args: object, **kwargs: object) -> object:
    # torch's own patch handles a sequence of sizes, or two of them.
    has_many_sizes = len(args) > 2 and any(isinstance(arg, torch.SymInt) for arg in args)
    return unpatched(args, **kwargs) if has_many_sizes else unpatched(*args, **kwargs)


def symbolic_isinstance(files: list[dict[str, Any]]) -> contextlib.AbstractContextManager[None]:
    """Make `isinstance(size, int)` true in a trace too, for the files that have these globals."""
    return patched((file, "isinstance", _isinstance) for file in files if "isinstance" not in file)


def _isinstance(value: object, classes: type) -> bool:
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
    return isinstance(value, classes) or isinstance(plain, classes)


def symbolic_int_and_len(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Patch `int(size)` and `len(tensor)`, which would fix an axis, in a library model's files."""
    return patched(
        (vars(sys.modules[file]), name, patch)
        for file in {type(layer).__module__ for layer in model.modules()}
        if file.startswith(("transformers.models.", "diffusers.models."))
        for name, patch in (("int", _Int), ("len", symbolic_len))
    )


class _IntType(type):
    def __call__(cls, *args: Any) -> Any:
        is_size = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
        return torch.sym_int(args[0]) if is_size else int(*args)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)


class _Int(metaclass=_IntType):
    pass


def symbolic_len(value: Any) -> int:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)
