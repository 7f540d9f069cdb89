"""Finding every place in which a Python object can keep a value.

Such a place is an attribute, an item of a container, a closure's variable or a global. A `Holder`
reads and writes the places of one object as if they were a dict.
"""

from __future__ import annotations

import argparse
import contextlib
import enum
import functools
import sys
import sysconfig
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

ABSENT: Any = object()
"""The value of an attribute or an item that does not exist."""
_T = TypeVar("_T")
_ATOMS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, slice, range)
_TORCH_ATOMS = (torch.dtype, torch.device, torch.Size)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_TORCH_RECORDS = (
    torch.nn.Module,
    torch.distributions.Distribution,
    torch.distributions.Transform,
)
_INFRASTRUCTURE = {*sys.stdlib_module_names, "torch", "numpy", "export_model"} - {"test", "code"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


def is_atom(value: object) -> bool:
    """Tell whether the value is immutable and has no parts, such as a number."""
    return isinstance(value, (*_ATOMS, *_TORCH_ATOMS))


def _by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Apply `functools.cache`, with a signature that takes a class."""
    return functools.cache(function)


@_by_class
def _is_record_class(cls: type) -> bool:
    if issubclass(cls, (*_RECORDS, *_TORCH_RECORDS)):
        return True
    if issubclass(cls, (*_ATOMS, type, types.ModuleType, torch.Tensor, np.ndarray)):
        return False
    return str(cls.__module__).partition(".")[0] not in _INFRASTRUCTURE


def is_record(value: object) -> bool:
    """Tell whether an object's attributes are the model's data. A logger's or a lock's are not."""
    return _is_record_class(type(value))


@_by_class
def _slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes from its `__dict__` and `__slots__`. No property is run."""
    values: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        values.update(object.__getattribute__(value, "__dict__"))
    for name, member in _slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            values[name] = member.__get__(value)
    return values


def set_attribute(target: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is ABSENT, without running the class's code."""
    member = _slots_of(type(target)).get(name)
    if member is None:
        _set_entry(object.__getattribute__(target, "__dict__"), name, value)
    elif value is ABSENT:
        member.__delete__(target)
    else:
        member.__set__(target, value)


def _set_entry(entries: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        del entries[key]
    else:
        entries[key] = value


class Holder:
    """A dict-like view of the values that `target` holds. This base class views its attributes."""

    is_container = False
    """Whether its keys are data, as in a list, and not names in the code."""

    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name
        self.items = self.read()
        """What it held when it was found."""

    def read(self) -> dict[Any, Any]:
        return attributes_of(self.target)

    def put(self, key: Any, value: Any) -> None:
        set_attribute(self.target, key, value)

    def write(self, items: dict[Any, Any]) -> None:
        """Make the target hold exactly these items."""
        now = self.read()
        for key in now | items:
            if now.get(key, ABSENT) is not items.get(key, ABSENT):
                self.put(key, items.get(key, ABSENT))

    def name_of(self, key: Any) -> str:
        if key in _MODULE_REGISTRIES or key == "__dict__":
            return self.name
        if isinstance(key, str):
            return f"{self.name}.{key}".lstrip(".")
        return f"{self.name}[{key}]" if isinstance(key, int) else self.name


class _Dict(Holder):
    is_container = True

    def read(self) -> dict[Any, Any]:
        return dict(self._base().items(self.target)) if dict.__len__(self.target) else {}

    def put(self, key: Any, value: Any) -> None:
        self._base().__setitem__(self.target, key, value)

    def write(self, items: dict[Any, Any]) -> None:
        self._base().clear(self.target)
        for key, value in items.items():
            self.put(key, value)

    def _base(self) -> Any:
        return OrderedDict if isinstance(self.target, OrderedDict) else dict


class _Sequence(Holder):
    is_container = True

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.target))

    def put(self, key: Any, value: Any) -> None:
        self.target[key] = value

    def write(self, items: dict[Any, Any]) -> None:
        self.target.clear()
        self.target.extend(items.values())


class _Set(Holder):
    is_container = True

    def read(self) -> dict[Any, Any]:
        return {item: item for item in self.target}

    def put(self, key: Any, value: Any) -> None:
        self.target.add(value)

    def write(self, items: dict[Any, Any]) -> None:
        self.target.clear()
        self.target.update(items)


class _Class(Holder):
    def read(self) -> dict[Any, Any]:
        return dict(vars(self.target))

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            delattr(self.target, key)
        else:
            setattr(self.target, key, value)


class _ScriptAttributes(_Class):
    """The numbers and tensors of a scripted module, which keeps them in native code."""

    def read(self) -> dict[Any, Any]:
        native = getattr(self.target, "_concrete_type", None)
        names = [] if native is None else native.get_attributes()
        values = {name: getattr(self.target, name) for name in names}
        values |= dict(self.target.named_buffers(recurse=False))
        return {name: x for name, x in values.items() if is_atom(x) or isinstance(x, torch.Tensor)}


class _Variables(Holder):
    """The variables of a function's closure and, in the user's own files, its globals."""

    def read(self) -> dict[Any, Any]:
        code, values = self.target.__code__, {}
        if _is_outside_packages(code.co_filename):
            namespace = self.target.__globals__
            values = {name: namespace[name] for name in _names_in(code) if name in namespace}
        for name, cell in self._cells().items():
            with contextlib.suppress(ValueError):  # the cell is empty
                values[name] = cell.cell_contents
        return values

    def put(self, key: Any, value: Any) -> None:
        if key not in self._cells():
            _set_entry(self.target.__globals__, key, value)
        elif value is ABSENT:
            del self._cells()[key].cell_contents
        else:
            self._cells()[key].cell_contents = value

    def name_of(self, key: Any) -> str:
        return str(key)

    def _cells(self) -> dict[str, Any]:
        names = self.target.__code__.co_freevars
        return dict(zip(names, self.target.__closure__ or (), strict=True))


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for function in inner for name in _names_in(function))]


def _is_outside_packages(path: str) -> bool:
    return not path.startswith((*_INSTALLED, "<frozen"))


@_by_class
def _is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return _is_record_class(cls) and _is_outside_packages(file or "")


def _holders(value: Any, name: str, follow_code: bool) -> Iterator[Holder]:
    cls = type(value)
    if issubclass(cls, dict):
        yield _Dict(value, name)
    elif issubclass(cls, list | deque | bytearray):
        yield _Sequence(value, name)
    elif issubclass(cls, set):
        yield _Set(value, name)
    elif cls is types.FunctionType and follow_code:
        yield _Variables(value, name)
        yield Holder(value, name)
    elif issubclass(cls, type) and follow_code and _is_users_class(value):
        yield _Class(value, value.__name__)
    if _is_record_class(cls):
        yield Holder(value, name)
    if issubclass(cls, torch.jit.ScriptModule):
        yield _ScriptAttributes(value, name)


def _immutable_references(value: Any, follow_code: bool) -> list[Any]:
    """Return the objects that the value refers to through places that cannot be reassigned."""
    cls = type(value)
    if issubclass(cls, tuple | frozenset):
        return list(value)
    if cls is types.MappingProxyType:
        return list(value.values())
    if issubclass(cls, functools.partial):
        return [value.func, value.args, value.keywords]
    if issubclass(cls, torch.jit.ScriptModule):
        return list(value.children())
    if not follow_code:
        return []
    if cls is types.MethodType:
        return [value.__self__, value.__func__]
    if cls is types.FunctionType:
        return [value.__defaults__, value.__kwdefaults__]
    if cls in (staticmethod, classmethod):
        return [value.__func__]
    return list(cls.__mro__) if _is_users_class(cls) else []


def reachable(root: Any, follow_code: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, numpy array and `Holder` that `root` leads to, with its shortest name."""
    queue, seen = deque([("", root)]), {}
    while queue:
        name, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), torch.Tensor | np.ndarray):
            yield name, value
            continue
        if type(value) in (dict, OrderedDict) and not value:  # a module has a dozen, for its hooks
            yield name, _Dict(value, name)
            continue
        queue.extend((name, part) for part in _immutable_references(value, follow_code))
        for holder in _holders(value, name, follow_code):
            yield holder.name, holder
            queue.extend(
                (holder.name_of(key), item)
                for key, item in holder.items.items()
                if not issubclass(type(item), _ATOMS)
            )
