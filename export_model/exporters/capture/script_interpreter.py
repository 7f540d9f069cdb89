"""Running the TorchScript that a Python model calls, op by op, so that torch.export can follow it.

torch.export itself would run the Python that the script was made from, which may compute something
else. As in Python, a branch on a size becomes a guard, and one on a value cannot be captured.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from export_model.exporters import torch_internals
from export_model.exporters.translations.shapes import is_symbolic
from export_model.patching import wrapped_in_this_thread

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "neg", "floordiv", "pow")},
    **{x: getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "Int": torch.sym_int,
    "Float": torch.sym_float,
    "Bool": bool,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "sqrt": lambda x: torch.sym_sqrt(torch.sym_float(x)),
}
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "numel": lambda x: x.numel(),
    "len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "data": lambda x: x.detach(),
    "append": lambda items, item: items.append(item) or items,
    "format": lambda text, *parts: text.format(*parts),
    "list": list,
    "__getitem__": operator.getitem,
    "TupleIndex": operator.getitem,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "unchecked_cast": lambda x: x,
    "Uninitialized": lambda: None,
    "warn": lambda *_: None,
    "Print": lambda *_: None,
}
_ON_SIZES = {x: _ON_NUMBERS[x] for x in ("add", "sub", "mul")} | {"floor_divide": operator.floordiv}


class _Interpreter:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._numbers: dict[int, Any] = {}
        """torch.jit.trace keeps each size in a tensor. These are the numbers in such tensors."""

    def run(self, block: Any, arguments: list[Any]) -> list[Any]:
        self._store(block.inputs(), arguments)
        for node in block.nodes():
            outputs = list(node.outputs())
            result = self._step(node, [self._values[x.unique()] for x in node.inputs()])
            is_list = node.kind() in ("prim::If", "prim::Loop") or node.kind().endswith("Unpack")
            if outputs:
                self._store(outputs, result if is_list or len(outputs) > 1 else [result])
        return [self._values[output.unique()] for output in block.outputs()]

    def _store(self, names: Any, values: Any) -> None:
        self._values.update(zip((name.unique() for name in names), values, strict=True))

    def _step(self, node: Any, args: list[Any]) -> Any:
        name = node.kind().partition("::")[2]
        match name:
            case "Constant":
                return self._constant(node.output())
            case "GetAttr":
                return getattr(args[0], node.s("name"))
            case "If":
                return self.run(list(node.blocks())[0 if args[0] else 1], [])
            case "Loop":
                (count, condition, *carried), iteration = args, 0
                while condition and iteration < count:
                    condition, *carried = self.run(next(node.blocks()), [iteration, *carried])
                    iteration += 1
                return carried
            case "RaiseException":
                raise RuntimeError(args[0])
            case "ListUnpack" | "TupleUnpack":
                return args[0]
            case "TupleConstruct" if "NamedTuple" in str(node.output().type()):
                raise NotImplementedError("A scripted part makes a NamedTuple.")
            case "NumToTensor":
                self._numbers[node.output().unique()] = args[0]
                kind = torch.float64 if isinstance(args[0], float | torch.SymFloat) else torch.int64
                return torch.scalar_tensor(args[0], dtype=kind)
        numbers = [
            self._numbers.get(x.unique(), y) for x, y in zip(node.inputs(), args, strict=True)
        ]
        if all(isinstance(number, int | float) or is_symbolic(number) for number in numbers):
            if name in _ON_SIZES and numbers[2:] in ([], [1]) and torch.is_tensor(args[0]):
                self._numbers[node.output().unique()] = _ON_SIZES[name](*numbers[:2])
            elif name in ("ScalarImplicit", "IntImplicit"):
                return numbers[0]
            elif name in _ON_NUMBERS and node.output().type().kind() != "TensorType":
                return _ON_NUMBERS[name](*numbers)
        if name in _IN_PYTHON:
            return _IN_PYTHON[name](*args)
        if name in ("add", "eq", "ne", "slice") and isinstance(args[0], list):
            return args[0][slice(*args[1:])] if name == "slice" else _ON_NUMBERS[name](*args)
        return _call_op(node, args)

    def _constant(self, output: Any) -> Any:
        value = output.toIValue()
        if torch.is_tensor(value) and not value.ndim and value.dtype == torch.int64:
            self._numbers[output.unique()] = torch_internals.constant_item(value)
        return value


def _call_op(node: Any, args: list[Any]) -> Any:
    if "::" not in node.schema():
        raise NotImplementedError(f"A scripted part uses {node.kind()}.")
    space, _, name = node.schema().partition("(")[0].partition("::")
    name, _, overload = name.partition(".")
    op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
    keywords = [argument.name for argument in op._schema.arguments if argument.kwarg_only]
    first = len(args) - len(keywords)
    return op(*args[:first], **dict(zip(keywords, args[first:], strict=True)))


def _interpret(unpatched: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    values = [script.owner, *args] if isinstance(script, torch.ScriptMethod) else list(args)
    rest = script.schema.arguments[len(values) :]
    values += [kwargs.get(parameter.name, parameter.default_value) for parameter in rest]
    return _Interpreter().run(script.inlined_graph, values)[0]


@contextlib.contextmanager
def _patched_calls(wrapper: Callable[..., Any]) -> Iterator[None]:
    with (
        wrapped_in_this_thread(torch.ScriptMethod, "__call__", wrapper),
        wrapped_in_this_thread(torch.jit.ScriptFunction, "__call__", wrapper),
    ):
        yield


def interpreting() -> contextlib.AbstractContextManager[None]:
    """Interpret each script that this thread calls. Use it within a trace."""
    return _patched_calls(_interpret)


@contextlib.contextmanager
def recording_calls() -> Iterator[list[object]]:
    """Collect the scripts that this thread calls in the block."""
    called = []

    def record(unpatched: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
        called.append(script)
        return unpatched(script, *args, **kwargs)

    with _patched_calls(record):
        yield called
