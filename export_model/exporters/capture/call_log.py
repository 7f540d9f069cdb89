"""Recording the PyTorch calls that a model's code makes, and the branches that it takes on sizes.

A log that is made in tracing has sizes as symbols. One that is made in eager mode has numbers. If
the first, at some sizes, equals the second, the model runs the traced operations at those sizes.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakIdKeyDictionary

from export_model.shapes.expressions import Sizes, parsed

KEY = "export_model.call_log"
"""Where a traced program's `graph_module.meta` holds its log."""
SIZE = "size"
"""In a log as JSON, {SIZE: "2 * n"} is an argument that depends on the dynamic axes."""
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SAME_VALUES = ("contiguous", "detach")


class CallLog(torch.overrides.TorchFunctionMode):
    """Each call is its function's name and its arguments. A tensor is named by where it came from.

    Calls that give no tensor, such as `size`, and those that change no value, are left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.branches: list[tuple[torch.SymBool, bool]] = []
        """Each test of sizes that the model's own code made, with its result."""
        self._sources = WeakIdKeyDictionary()
        self._others: list[torch.Tensor] = []
        self._in_call = False

    @contextlib.contextmanager
    def recording(
        self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> Iterator[None]:
        """Around one call of the module. It replaces whatever was recorded before."""
        self.calls, self.branches = [], []
        for path, layer in module.named_modules():
            for name, tensor in _tensors_in(vars(layer), path):
                self._sources[tensor] = f"held at {name}"
        for name, tensor in inputs.items():
            self._sources[tensor] = f"input {name}"
        thread, evaluate = threading.get_ident(), torch.SymBool.__bool__

        def noting(test: torch.SymBool) -> bool:
            result = evaluate(test)
            if threading.get_ident() == thread and not self._in_call:
                self.branches.append((test, result))
            return result

        with mock.patch.object(torch.SymBool, "__bool__", noting), self:
            yield

    def returning(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Note which tensors are the results, since a branch may only choose among them."""
        self.calls.append(["return", self._described(list(outputs.items()))])
        return outputs

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self._in_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._in_call = False
        self._add(_name_of(func), args, kwargs, result)
        return result

    def _add(self, name: str, args: Any, kwargs: Mapping[str, Any], result: Any) -> None:
        parts = result if isinstance(result, tuple | list) else [result]
        tensors = [each for each in parts if isinstance(each, torch.Tensor)]
        if name in _SAME_VALUES and tensors:
            self._sources[result] = self._described(args[0])
        elif tensors or name == "__setitem__":
            self.calls.append([name, self._described(args), self._described(list(kwargs.items()))])
            for index, tensor in enumerate(tensors):
                self._sources[tensor] = f"result {index} of call {len(self.calls)}"

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value not in self._sources:  # as in a closure: the same only if it is that object
                self._others.append(value)
                self._sources[value] = f"object {id(value)}"
            return self._sources[value]
        if isinstance(value, tuple | list):
            return [self._described(each) for each in value]
        if isinstance(value, slice):
            return ["slice", *self._described([value.start, value.stop, value.step])]
        if isinstance(value, int | float | None | torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        return _name_of(value) if callable(value) else str(value)


def _tensors_in(value: Any, path: str, depth: int = 4) -> Iterator[tuple[str, torch.Tensor]]:
    """With their paths. Tracing puts stand-ins in these places, so identity would not do."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(part, f"{path}.{key}", depth - 1)


def _name_of(function: Any) -> str:
    """The getter of a property, such as `T`, has the property's name."""
    name = getattr(function, "__name__", type(function).__name__)
    return _name_of(function.__self__) if name == "__get__" else name


def as_json(calls: Any, written: Callable[[Any], str]) -> Any:
    """A traced log as plain data. `written` gives a symbolic size as text, in the axes' names."""
    if isinstance(calls, list):
        return [as_json(each, written) for each in calls]
    return {SIZE: written(calls)} if isinstance(calls, _SYMBOLIC) else calls


def are_same(traced: Any, eager: Any, sizes: Sizes) -> bool:
    """Whether a traced log, as JSON, is the eager one at these sizes."""
    if isinstance(traced, list):
        if not isinstance(eager, list) or len(traced) != len(eager):
            return False
        return all(are_same(a, b, sizes) for a, b in zip(traced, eager, strict=True))
    if not isinstance(traced, dict):
        return bool(traced == eager) or repr(traced) == repr(eager)  # NaN equals nothing
    expression = parsed(traced[SIZE])
    value = None if expression is None else expression.at(sizes)
    return value is not None and isinstance(eager, int | float) and math.isclose(value, eager)
