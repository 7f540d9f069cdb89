"""Mapping a module's nested arguments and result to a graph's flat inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module

from export_model.errors import InputError
from export_model.exporters import torch_internals
from export_model.exporters.nesting import arrays_in, flat_names, object_children, replace_leaves
from export_model.exporters.spec import Tensors
from export_model.exporters.state.dataflow import storage_of
from export_model.exporters.state.holders import ABSENT, is_atom, is_record
from export_model.exporters.state.snapshot import Snapshot, same_values
from export_model.exporters.translations.shapes import is_symbolic
from export_model.inference.pytree import KeyPath, leaves

_NUMBERS = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float32,
}


class Interface:
    """Calls a module on named tensors, and names all that the call gives.

    Each tensor in the arguments is an input. The outputs are the result's tensors, then its numbers
    if those vary or are all that it has, and then the arguments' tensors that the call changed.
    """

    def __init__(
        self, given: dict[str, Any], positional: int, varying: Collection[KeyPath]
    ) -> None:
        """Pass the first `positional` arguments by position. Ints at `varying` are inputs too."""
        self._given, self._positional = given, positional
        values = dict(leaves(given, object_children))
        self._examples = {
            path: x for path, x in values.items() if isinstance(x, torch.Tensor) or path in varying
        }
        self._constants = {path: x for path, x in values.items() if path not in self._examples}
        self.names = flat_names(self._examples)
        self.inputs = {self.names[path]: torch.as_tensor(x) for path, x in self._examples.items()}
        self._varying: set[KeyPath] = set()
        """The result's numbers that vary. Tracing shows which, before any reference is made."""
        self._are_all_numbers_outputs = False
        self._changed: list[KeyPath] | None = None
        """The arguments' parts that are outputs. The first call, an eager one, shows which."""
        self._returned: list[KeyPath] = []
        """Those of them that the result holds already, as that of an in-place ReLU does."""
        self._strings: dict[KeyPath, str] = {}
        self._refuse_unusable_inputs()

    def _refuse_unusable_inputs(self) -> None:
        """Refuse a tensor or array in the arguments that cannot become an input of the graph."""
        for name, tensor in self.inputs.items():
            if tensor.is_quantized:
                raise InputError(
                    f"The example's '{name}' is a quantized tensor, which a graph cannot take.",
                    "Give floats, and quantize them in the module, as a QuantStub does.",
                )
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
                raise InputError(
                    f"The example's '{name}' is a sparse, nested or meta tensor, which a graph "
                    "cannot take.",
                    "Give a dense tensor with values.",
                )
        emptied = replace_leaves(self._given, dict.fromkeys(self._examples), objects=True)
        left_over = next(arrays_in(emptied), None)
        if left_over is not None:
            name, value = left_over
            raise InputError(
                f"The example's '{name}' is a {_kind_of(value)} that cannot become an input, so "
                "the graph would keep the example's values.",
                "Pass it as a tensor, alone or in a tuple, dict or dataclass. If it is a weight, "
                "make it part of the module.",
            )

    def call(self, model: Module, inputs: Tensors) -> Tensors:
        """Call the model on the graph's inputs, and return the graph's outputs."""
        parts = {}
        for path, example in self._examples.items():
            tensor = inputs[self.names[path]]
            # The graph returns a changed copy, and leaves its input alone.
            is_copied = self._changed is None or path in self._changed
            parts[path] = _as_given(tensor.clone() if is_copied else tensor, example)
        arguments = replace_leaves(self._given, parts, objects=True)
        constants = Snapshot(self._constants, follow_code=False)
        try:
            if self._changed is None:
                result = self._call_and_find_changes(model, arguments, parts, constants)
            else:
                result = self._call(model, arguments)
            if isinstance(model, torch.jit.ScriptModule):  # tracing cannot show which numbers vary
                self._are_all_numbers_outputs = True
            return self._named_outputs(result, arguments, taken=inputs)
        finally:
            constants.restore()

    def _call(self, model: Module, arguments: dict[str, object]) -> object:
        items = list(arguments.items())
        return model(*(x for _, x in items[: self._positional]), **dict(items[self._positional :]))

    def _call_and_find_changes(
        self,
        model: Module,
        arguments: dict[str, Any],
        parts: dict[KeyPath, Any],
        constants: Snapshot,
    ) -> object:
        before = {path: x.clone() for path, x in parts.items() if isinstance(x, torch.Tensor)}
        written = []
        with torch_internals.WriteObserver(lambda tensor: written.append(storage_of(tensor))):
            result = self._call(model, arguments)
        changes = constants.changes()
        if changes:
            raise _changed_argument(f"a {type(changes[0].holder.target).__name__}")
        now, changed = dict(leaves(arguments, object_children)), []
        for path, value in now.items():
            old = parts.get(path, self._constants.get(path, ABSENT))
            if isinstance(value, torch.Tensor):
                is_written = any(storage_of(value) is storage for storage in written)
                if value is not old or is_written or not same_values(value, before[path]):
                    changed.append(path)
            elif type(old) is type(value) is int and path in parts:
                if value != old:
                    changed.append(path)
            elif _is_changed_constant(path, old, value):
                raise _changed_argument(f"'{'.'.join(map(str, path))}'")
        returned = {
            id(x) for _, x in leaves(result, object_children) if isinstance(x, torch.Tensor)
        }
        self._changed = changed
        self._returned = [path for path in changed if id(now[path]) in returned]
        return result

    def _named_outputs(self, result: object, arguments: object, taken: Tensors) -> Tensors:
        has_names = (
            isinstance(result, Mapping)
            or hasattr(result, "_fields")
            or dataclasses.is_dataclass(result)
            or (is_record(result) and not isinstance(result, tuple | list))
        )
        named = result if has_names else {"output": result}
        values = _without_private_copies(dict(leaves(named, object_children)))
        tensors = {path: x for path, x in values.items() if isinstance(x, torch.Tensor)}
        _refuse_dropped_outputs(result, tensors.values())
        if any(tensor.is_quantized for tensor in tensors.values()):
            raise InputError(
                "The model returns a quantized tensor, and a graph's output has no scale.",
                "Return its dequantize(), as a DeQuantStub does, or its int_repr().",
            )
        for path, value in values.items():
            if isinstance(value, str) and self._strings.setdefault(path, value) != value:
                raise InputError(
                    "The model's result holds a string that depends on its inputs.",
                    "Return the numbers that it is made from.",
                )
        self._varying |= {path for path, x in values.items() if is_symbolic(x)}
        takes_all = self._are_all_numbers_outputs or not tensors
        tensors |= {
            path: _as_tensor(x)
            for path, x in values.items()
            if isinstance(x, tuple(_NUMBERS)) and (takes_all or path in self._varying)
        }
        labels = flat_names(tensors, taken)
        outputs = {labels[path]: x for path, x in tensors.items()}
        now = dict(leaves(arguments, object_children))
        changed = [path for path in self._changed or () if path not in self._returned]
        labels = flat_names(changed, {*taken, *outputs})
        for path in changed:
            value = now[path]
            outputs[labels[path]] = value if isinstance(value, torch.Tensor) else _as_tensor(value)
        if not outputs:
            raise InputError(
                "The model returns no tensor.", "Return a tensor, or a tuple or dict of them."
            )
        return {name: x.float() if x.dtype == torch.bfloat16 else x for name, x in outputs.items()}


def _is_changed_constant(path: KeyPath, old: object, new: object) -> bool:
    """Tell whether a call changed a part of its arguments that is not a tensor."""
    if old is ABSENT:  # a new key in a dict counts as a constant result, but a longer list does not
        return isinstance(path[-1], int)
    if type(old) in (list, dict):  # an empty one, which was copied
        return type(new) is not type(old)
    return old is not new and not (is_atom(old) and is_atom(new) and old == new)


def _changed_argument(what: str) -> InputError:
    return InputError(
        f"The model changes {what} in its arguments. That is no tensor, so a graph would keep the "
        "example's value for every call.",
        "Hold that value in a tensor. For a cache object, give an example that already holds "
        "tensors, or pass those tensors and build the object inside forward.",
    )


def _without_private_copies(values: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
    """Drop a private attribute that repeats a public one, as a distribution's `_param` does."""
    private = {path for path in values if path and str(path[-1]).startswith("_")}
    public = {(path[:-1], id(leaf)) for path, leaf in values.items() if path not in private}
    copies = {path for path in private if (path[:-1], id(values[path])) in public}
    return {path: leaf for path, leaf in values.items() if path not in copies}


def _refuse_dropped_outputs(result: object, outputs: Collection[torch.Tensor]) -> None:
    kept = set(map(id, outputs))
    for name, value in arrays_in({"output": result}):
        if id(value) not in kept:
            raise InputError(
                f"The model's result holds a {_kind_of(value)}, '{name}', that cannot become an "
                "output.",
                "Return it as a tensor, alone or in a tuple, dict or dataclass.",
            )


def _kind_of(array: object) -> str:
    return "tensor" if isinstance(array, torch.Tensor) else "numpy array"


def _as_given(tensor: torch.Tensor, example: object) -> object:
    """Turn a graph input back into the kind of value that the example had there."""
    if not isinstance(example, torch.Tensor):
        return tensor.item()
    return torch.view_as_complex(tensor) if example.is_complex() else tensor


def _as_tensor(number: Any) -> torch.Tensor:
    dtype = next(dtype for kinds, dtype in _NUMBERS.items() if isinstance(number, kinds))
    return torch.scalar_tensor(number, dtype=dtype)
