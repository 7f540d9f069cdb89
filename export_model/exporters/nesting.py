"""Flat names for the tensors inside nested arguments and results."""

from __future__ import annotations

import dataclasses
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch

from export_model.exporters import torch_internals
from export_model.exporters.state.holders import (
    Holder,
    attributes_of,
    is_record,
    reachable,
    set_attribute,
)

Path = tuple[Any, ...]
"""The keys that lead to a tensor."""


def children_of(value: Any, objects: bool = False) -> dict[Any, Any]:
    """The parts of a container, by key.

    With `objects`, they include the attributes of any object that holds tensors.
    """
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", itertools.count()), value, strict=False))
    found: dict[Any, Any] = {}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (each.name for each in dataclasses.fields(value))
        found = {name: getattr(value, name) for name in names if hasattr(value, name)}
    elif parts := torch_internals.registered_parts(value)[0]:
        return dict(enumerate(parts))
    if objects and _is_object_with_tensors(value):
        found |= attributes_of(value)
    return found


def _is_object_with_tensors(value: Any) -> bool:
    is_plain = is_record(value) and not isinstance(value, torch.nn.Module)
    return is_plain and any(arrays_in(value))


def arrays_in(value: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor and numpy array that `value` holds in any way, with its name."""
    return ((name, x) for name, x in reachable(value, False) if not isinstance(x, Holder))


def leaves(value: Any, objects: bool = False) -> Iterator[tuple[Path, Any]]:
    """Tensors, and whatever else has no parts. A reference back to a parent counts as that."""

    def visit(value: Any, path: Path, parents: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
        children = {} if id(value) in parents else children_of(value, objects)
        if not children:
            yield path, value
        for key, child in children.items():
            yield from visit(child, (*path, key), (*parents, id(value)))

    return visit(value, (), ())


def flat_names(paths: Iterable[Path], taken: Collection[str] = ()) -> dict[Path, str]:
    """Keys joined by underscores. A name that is `taken` gets "out_" in front.

    Where two paths give one name, the shorter keeps it and the other gets a number.
    """
    plain = {path: "_".join(map(str, path)) for path in paths}
    wanted = {path: f"out_{name}" if name in taken else name for path, name in plain.items()}
    names: dict[Path, str] = {}
    used = set(taken)
    for path in sorted(wanted, key=lambda path: (len(path), wanted[path] != plain[path])):
        name = wanted[path]
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        if name in used:
            name = next(x for x in numbered if x not in used and x not in wanted.values())
        names[path] = name
        used.add(name)
    return names


def rebuilt(value: Any, new: Mapping[Path, Any], objects: bool = False) -> Any:
    """A copy of `value` with other leaves at these paths.

    Each container keeps its class, and no `__init__` or `__post_init__` runs again.
    """

    def visit(value: Any, path: Path, parents: tuple[int, ...]) -> Any:
        if path in new:
            return new[path]
        children = {} if id(value) in parents else children_of(value, objects)
        if not children and not (objects and type(value) in (list, dict)):
            return value
        parts = {k: visit(x, (*path, k), (*parents, id(value))) for k, x in children.items()}
        return _with_parts(value, children, parts)

    return visit(value, (), ())


def _with_parts(value: Any, old: dict[Any, Any], parts: dict[Any, Any]) -> Any:
    cls = type(value)
    if cls in (MappingProxyType, torch.Size) or hasattr(cls, "n_fields"):  # native classes
        return cls(parts if cls is MappingProxyType else parts.values())
    if isinstance(value, tuple):
        made: Any = tuple.__new__(cls, parts.values())
    elif isinstance(value, list):
        made = list.__new__(cls)
        list.extend(made, parts.values())
    elif isinstance(value, dict):
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        made = base.__new__(cls)
        for key, part in parts.items():
            base.__setitem__(made, key, part)
        if isinstance(value, defaultdict):
            made.default_factory = value.default_factory
    elif isinstance(value, Mapping) or all(isinstance(key, str) for key in parts):
        made = object.__new__(cls)
    else:
        return torch_internals.registered_parts(value)[1](list(parts.values()))
    attributes = attributes_of(value)
    if attributes and getattr(value, "__dict__", None) is value:  # its items are its attributes
        object.__setattr__(made, "__dict__", made)
        return made
    for name, attribute in attributes.items():
        if name in old and old[name] is attribute:
            attribute = parts[name]
        elif isinstance(value, Mapping) and _has_items(attribute, old):  # as in a UserDict
            attribute = _with_parts(attribute, old, parts)
        set_attribute(made, name, attribute)
    return made


def _has_items(value: Any, items: dict[Any, Any]) -> bool:
    is_alike = isinstance(value, Mapping) and value.keys() == items.keys()
    return is_alike and all(value[key] is item for key, item in items.items())
