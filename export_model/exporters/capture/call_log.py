"""Recording the PyTorch calls that a model's code makes, and the branches that it takes on sizes.

A log that is made in tracing has sizes as symbols. One that is made in eager mode has numbers. If
the first, at some sizes, equals the second, the model runs the traced operations at those sizes.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakIdKeyDictionary

from export_model.exporters.spec import Tensors
from export_model.exporters.translations.shapes import is_symbolic
from export_model.inference.pytree import leaves
from export_model.shapes.expressions import Sizes, try_parse

KEY = "export_model.call_log"
"""Where a traced program's `graph_module.meta` holds its log."""
_SIZE = "size"
"""In a log as JSON, {_SIZE: "2 * n"} is an argument that depends on the dynamic axes."""
_MAY_HOLD_TENSORS = (torch.Tensor, dict, list, tuple)
_IDENTITY_OPS = ("contiguous", "detach")


class CallLog(torch.overrides.TorchFunctionMode):
    """Records each call as its function's name and its arguments.

    A tensor is named by where it came from. Calls that give no tensor, such as `size`, and those
    that change no value, are left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.branches: list[tuple[torch.SymBool, bool]] = []
        """Each test of sizes that the model's own code made, with its result."""
        self._sources = WeakIdKeyDictionary()
        self._kept_alive: list[torch.Tensor] = []
        self._in_call = False

    @contextlib.contextmanager
    def recording(self, module: torch.nn.Module, inputs: Tensors) -> Iterator[None]:
        """Record one call of the module, in place of whatever was recorded before."""
        self.calls, self.branches = [], []
        # Tracing swaps the module's tensors for fake ones, so they are named by their paths.
        for path, layer in module.named_modules():
            held = {name: x for name, x in vars(layer).items() if isinstance(x, _MAY_HOLD_TENSORS)}
            for keys, leaf in leaves(held):
                if isinstance(leaf, torch.Tensor):
                    self._sources[leaf] = f"held at {path}.{'.'.join(map(str, keys))}"
        for name, tensor in inputs.items():
            self._sources[tensor] = f"input {name}"
        thread, evaluate = threading.get_ident(), torch.SymBool.__bool__

        def record_branch(test: torch.SymBool) -> bool:
            result = evaluate(test)
            if threading.get_ident() == thread and not self._in_call:
                self.branches.append((test, result))
            return result

        with mock.patch.object(torch.SymBool, "__bool__", record_branch), self:
            yield

    def record_outputs(self, outputs: Tensors) -> Tensors:
        """Record which tensors are the results, since a branch may only choose among them."""
        self.calls.append(["return", self._described(list(outputs.items()))])
        return outputs

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        self._in_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._in_call = False
        name, parts = _name_of(func), result if isinstance(result, tuple | list) else [result]
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        if name in _IDENTITY_OPS and tensors:
            self._sources[result] = self._described(args[0])
        elif tensors or name == "__setitem__":
            self.calls.append([name, self._described(args), self._described(list(kwargs.items()))])
            for index, tensor in enumerate(tensors):
                self._sources[tensor] = f"result {index} of call {len(self.calls)}"
        return result

    def _described(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            if value not in self._sources:  # as in a closure: the same only if it is that object
                self._kept_alive.append(value)
                self._sources[value] = f"object {id(value)}"
            return self._sources[value]
        if isinstance(value, tuple | list):
            return [self._described(item) for item in value]
        if isinstance(value, slice):
            return ["slice", *self._described([value.start, value.stop, value.step])]
        if isinstance(value, int | float | None) or is_symbolic(value):
            return value
        return _name_of(value) if callable(value) else str(value)


def _name_of(function: Any) -> str:
    """Return a function's name. The getter of a property, such as `T`, has the property's."""
    name = getattr(function, "__name__", type(function).__name__)
    return _name_of(function.__self__) if name == "__get__" else name


def as_json(calls: object, rename: Callable[[str], str]) -> Any:
    """Return a traced log as plain data. `rename` puts the axes' names in a symbolic size."""
    if isinstance(calls, list):
        return [as_json(item, rename) for item in calls]
    return {_SIZE: rename(str(calls))} if is_symbolic(calls) else calls


def are_same(traced: object, eager: object, sizes: Sizes) -> bool:
    """Tell whether a traced log, as JSON, equals an eager one at these sizes."""
    if isinstance(traced, list):
        if not isinstance(eager, list) or len(traced) != len(eager):
            return False
        return all(are_same(a, b, sizes) for a, b in zip(traced, eager, strict=True))
    if not isinstance(traced, dict):
        return bool(traced == eager) or repr(traced) == repr(eager)  # NaN equals nothing
    expression = try_parse(traced[_SIZE])
    value = None if expression is None else expression.at(sizes)
    return value is not None and isinstance(eager, int | float) and math.isclose(value, eager)
