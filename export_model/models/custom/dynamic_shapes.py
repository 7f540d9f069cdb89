"""torch.export's `dynamic_shapes`, in each of its forms, and `--shape` on top of it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from export_model.data.augmentation import resized
from export_model.errors import InputError, unknown
from export_model.exporters.nesting import Path, children_of
from export_model.exporters.spec import label_of
from export_model.kinds import Request
from export_model.shapes import limits
from export_model.shapes.arrays import Arrays
from export_model.shapes.input_checks import AxisRules

Dynamic = dict[str, dict[int, Any]]
"""For each input, its dynamic axes: a name, or a `torch.export.Dim`."""


def by_argument(shapes: Any, signature: inspect.Signature, given: Mapping[str, Any]) -> Any:
    """torch.export takes one entry for all of `*args`, and one for `**kwargs`. Spread those."""
    kinds = {each.kind: name for name, each in signature.parameters.items()}
    extra = [name for name in given if name not in signature.parameters]
    star, stars = (
        kinds.get(x) for x in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    )
    unnamed = [name for name in extra if star and name.removeprefix("input_").isdecimal()]
    groups = {star: unnamed, stars: [name for name in extra if name not in unnamed]}
    if isinstance(shapes, tuple | list):
        names = [name for name in signature.parameters if name in given or groups.get(name)]
        if len(shapes) != len(names) or not any(
            _is_group(entry, [given[x] for x in groups[name]])
            for name, entry in zip(names, shapes, strict=True)
            if name in groups
        ):
            return shapes
        shapes = dict(zip(names, shapes, strict=True))
    if not isinstance(shapes, Mapping):
        return shapes
    spread = {}
    for name, entry in shapes.items():
        if name in given or name not in groups:
            spread[name] = entry
        elif isinstance(entry, tuple | list):
            spread |= dict(zip(groups[name], entry, strict=False))
        else:
            spread |= entry or {}
    return spread


def _is_group(entry: Any, values: list[Any]) -> bool:
    """Whether the entry is about all these arguments, and not about the first alone."""
    if isinstance(entry, Mapping):
        return (
            bool(entry)
            and all(isinstance(key, str) for key in entry)
            and (
                len(values) > 1
                or not isinstance(values[0], Mapping)
                or not entry.keys() <= values[0].keys()
            )
        )
    if not isinstance(entry, tuple | list) or len(entry) != len(values):
        return False
    return len(values) > 1 or not _fits(entry, values[0])


def _fits(entry: Any, value: Any) -> bool:
    """Whether the entry is nested as deeply as the value."""
    if not isinstance(entry, Mapping | tuple | list):
        return entry is None
    parts = list(entry.values() if isinstance(entry, Mapping) else entry)
    if isinstance(value, torch.Tensor):
        return not any(isinstance(part, Mapping | tuple | list) for part in parts)
    return all(map(_fits, parts, children_of(value, objects=True).values()))


def dynamic_axes(given: Mapping[str, Any], shapes: Any) -> dict[Path, dict[int, Any]]:
    """By the path of each tensor. An integer that is to vary has an entry too, with no axes."""
    axes: dict[Path, dict[int, Any]] = {}

    def visit(value: Any, path: Path, spec: Any) -> None:
        name = "_".join(map(str, path))
        if spec is None or spec == torch.export.Dim.STATIC:
            return
        if type(value) is int and spec in (torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO):
            axes[path] = {}
            return
        if not isinstance(spec, Mapping | tuple | list):
            raise InputError(
                f"dynamic_shapes has {spec!r} for '{name}'.", "Give a dict from axis to Dim."
            )
        if isinstance(value, torch.Tensor):
            found = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
            dims = {
                i: d
                for i, d in found
                if not isinstance(d, int | None) and d != torch.export.Dim.STATIC
            }
            if not all(isinstance(i, int) and -value.ndim <= i < value.ndim for i in dims):
                raise InputError(
                    f"dynamic_shapes names an axis that '{name}' lacks.",
                    f"Its rank is {value.ndim}.",
                )
            axes[path] = {i % value.ndim: dim for i, dim in dims.items()}
            return
        children = children_of(value, objects=True)
        if not isinstance(spec, Mapping) and len(spec) > len(children):
            raise InputError(
                f"dynamic_shapes has {len(spec)} entries for {len(children)} inputs.",
                "Give one each.",
            )
        for key, child in (
            spec.items() if isinstance(spec, Mapping) else zip(children, spec, strict=False)
        ):
            if key not in children:
                raise unknown("input in dynamic_shapes", str(key), map(str, children))
            visit(children[key], (*path, key), child)

    visit(given, (), shapes)
    return axes


def declared_ranges(dynamic: Dynamic) -> AxisRules:
    rules: AxisRules = {}
    roots: list[Any] = [getattr(x, "root", x) for axes in dynamic.values() for x in axes.values()]
    for dim in roots:
        if (label := label_of(dim)) and not isinstance(dim, str):
            # As in torch, a minimum of 2 lets 1 in too. No maximum is an infinite one, and no int.
            rule = {"minimum": int(dim.min)} if dim.min > 2 else {}
            rule |= {"limit": dim.max} if isinstance(dim.max, int) else {}
            rules |= {label: rule} if rule else {}
    return rules


def fix_axes(example: Arrays, dynamic: Dynamic, request: Request) -> tuple[Arrays, Dynamic]:
    limits.check_axes(request.shape)
    labels = {label_of(dim): dim for axes in dynamic.values() for dim in axes.values()}
    for name, size in request.shape.items():
        if name not in labels:
            raise unknown("axis", name, filter(None, labels))
        if not _allows(labels[name], size):
            raise InputError(
                f"--shape {name}={size} is outside the range declared for it.", "Widen its Dim."
            )
    sizes = {
        name: {
            i: request.shape[label]
            for i, dim in axes.items()
            if (label := label_of(dim)) in request.shape
        }
        for name, axes in dynamic.items()
    }
    left = {
        name: {i: d for i, d in axes.items() if i not in sizes[name]}
        for name, axes in dynamic.items()
    }
    shapes = {
        name: [sizes.get(name, {}).get(axis, size) for axis, size in enumerate(array.shape)]
        for name, array in example.items()
    }
    limits.check_values(shapes.values(), "The inputs")
    return resized(example, shapes), {} if request.static else left


def at_other_sizes(example: Arrays, dynamic: Dynamic) -> Iterator[Arrays]:
    """The example with its dynamic axes halved, and then doubled, where their ranges allow it."""
    for factor in (0.5, 2):
        shapes = {name: list(array.shape) for name, array in example.items()}
        for name, axes in dynamic.items():
            for axis, dim in axes.items():
                size = int(shapes[name][axis] * factor)
                if size > 0 and _allows(dim, size):
                    shapes[name][axis] = size
        if any(tuple(shapes[name]) != array.shape for name, array in example.items()):
            yield resized(example, shapes)


def _allows(dim: Any, size: int) -> bool:
    low, high = getattr(dim, "min", None), getattr(dim, "max", None)
    return (low is None or size >= low) and (high is None or size <= high)
