"""Walking nested arguments and results: tuples, lists, mappings, dataclasses and the like.

torch's own pytree functions treat a subclass that was not registered as a leaf, and these do not.
torch has no public way to read the registered classes, so this uses its private module for that.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils._pytree import SUPPORTED_NODES

KeyPath = tuple[Any, ...]
"""The keys and indices that lead from a container to a value inside it."""
_Ids = tuple[int, ...]


def children_of(value: Any) -> dict[Any, Any]:
    """Return a container's items by key, index or field name. A leaf has none."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", itertools.count()), value, strict=False))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    node = SUPPORTED_NODES.get(type(value))
    return {} if node is None else dict(enumerate(node.flatten_fn(value)[0]))


def unflatten_registered(value: object, children: list[object]) -> object:
    """Return a copy of `value`, whose class is registered with torch, with other children."""
    node = SUPPORTED_NODES[type(value)]
    return node.unflatten_fn(children, node.flatten_fn(value)[1])


def leaves(
    value: object, children: Callable[[Any], dict[Any, Any]] = children_of
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value that has no children, with its path. A reference to a parent is one too."""

    def visit(node: object, path: KeyPath, parents: _Ids) -> Iterator[tuple[KeyPath, Any]]:
        items = {} if id(node) in parents else children(node)
        if not items:
            yield path, node
        for key, child in items.items():
            yield from visit(child, (*path, key), (*parents, id(node)))

    return visit(value, (), ())
