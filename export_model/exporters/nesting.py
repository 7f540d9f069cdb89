"""Flat names for the tensors inside nested arguments and results."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from export_model.exporters import torch_internals

Path = tuple[Any, ...]
"""The keys that lead to a tensor."""


def children_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", itertools.count()), value, strict=False))
    return dict(enumerate(torch_internals.registered_parts(value)[0]))


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Tensors, and whatever else has no parts."""
    children = children_of(value)
    if not children:
        yield path, value
    for key, child in children.items():
        yield from leaves(child, (*path, key))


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


def rebuilt(value: Any, new: Mapping[Path, Any], path: Path = ()) -> Any:
    """`value` with other leaves at these paths."""
    if path in new:
        return new[path]
    parts = {key: rebuilt(child, new, (*path, key)) for key, child in children_of(value).items()}
    if not parts:
        return value
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return type(value)(**parts)
    if isinstance(value, Mapping):
        return parts
    if isinstance(value, tuple | list):
        return type(value)(parts.values())
    return torch_internals.registered_parts(value)[1](list(parts.values()))
