"""Naming and replacing the tensors in nested arguments and results, and in the user's objects."""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from export_model.exporters.state import holders
from export_model.inference import pytree
from export_model.inference.pytree import KeyPath


def object_children(value: object) -> dict[Any, Any]:
    """Return a container's items, or the attributes of any other object that holds tensors."""
    children = pytree.children_of(value)
    is_registered = any(isinstance(key, int) for key in children)
    if is_registered or isinstance(value, Mapping | tuple | list | torch.nn.Module):
        return children
    holds_tensors = holders.is_record(value) and any(arrays_in(value))
    return children | holders.attributes_of(value) if holds_tensors else children


def arrays_in(value: object) -> Iterator[tuple[str, torch.Tensor | np.ndarray]]:
    """Yield each tensor and numpy array that `value` holds in any way, with its name."""
    reached = holders.reachable(value, False)
    return ((name, item) for name, item in reached if not isinstance(item, holders.Holder))


def flat_names(paths: Iterable[KeyPath], taken: Collection[str] = ()) -> dict[KeyPath, str]:
    """Name each path by its keys, joined by underscores. A `taken` name gets "out_" in front.

    Where two paths give one name, the shorter keeps it and the other gets a number.
    """
    joined = {path: "_".join(map(str, path)) for path in paths}
    wanted = {path: f"out_{name}" if name in taken else name for path, name in joined.items()}
    names: dict[KeyPath, str] = {}
    used = set(taken)
    for path in sorted(wanted, key=lambda path: (len(path), wanted[path] != joined[path])):
        name = wanted[path]
        if name in used:
            numbered = (f"{wanted[path]}_{number}" for number in itertools.count(2))
            name = next(new for new in numbered if new not in used and new not in wanted.values())
        names[path] = name
        used.add(name)
    return names


def replace_leaves(value: Any, new: Mapping[KeyPath, object], objects: bool = False) -> Any:
    """Return a copy of `value` with the `new` leaves. With `objects`, it follows attributes too.

    Each container keeps its class, and no `__init__` or `__post_init__` runs again.
    """
    get_children = object_children if objects else pytree.children_of

    def visit(node: object, path: KeyPath, parents: tuple[int, ...]) -> object:
        if path in new:
            return new[path]
        old = {} if id(node) in parents else get_children(node)
        if not old and not (objects and type(node) in (list, dict)):
            return node
        children = {key: visit(old[key], (*path, key), (*parents, id(node))) for key in old}
        return _with_children(node, old, children)

    return visit(value, (), ())


def _with_children(value: Any, old: dict[Any, Any], new: dict[Any, Any]) -> object:
    cls = type(value)
    if cls in (MappingProxyType, torch.Size) or hasattr(cls, "n_fields"):  # native classes
        return cls(new if cls is MappingProxyType else new.values())
    if isinstance(value, tuple):
        copy: Any = tuple.__new__(cls, new.values())
    elif isinstance(value, list):
        copy = list.__new__(cls)
        list.extend(copy, new.values())
    elif isinstance(value, dict):
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        copy = base.__new__(cls)
        for key, child in new.items():
            base.__setitem__(copy, key, child)
        if isinstance(value, defaultdict):
            copy.default_factory = value.default_factory
    elif isinstance(value, Mapping) or all(isinstance(key, str) for key in new):
        copy = object.__new__(cls)
    else:
        return pytree.unflatten_registered(value, list(new.values()))
    attributes = holders.attributes_of(value)
    if attributes and getattr(value, "__dict__", None) is value:  # its items are its attributes
        object.__setattr__(copy, "__dict__", copy)
        return copy
    for name, attribute in attributes.items():
        if name in old and old[name] is attribute:
            attribute = new[name]
        elif isinstance(value, Mapping) and _has_items(attribute, old):  # as in a UserDict
            attribute = _with_children(attribute, old, new)
        holders.set_attribute(copy, name, attribute)
    return copy


def _has_items(value: object, items: dict[Any, Any]) -> bool:
    if not isinstance(value, Mapping) or value.keys() != items.keys():
        return False
    return all(value[key] is item for key, item in items.items())
