"""Reading torch.export's `dynamic_shapes` in each of its forms, and applying `--shape` to it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.export import Dim

from export_model.data.augmentation import resized
from export_model.errors import InputError, unknown
from export_model.exporters.nesting import object_children
from export_model.exporters.spec import DynamicAxes, label_of, shapes_with
from export_model.inference.pytree import KeyPath
from export_model.kinds import Request
from export_model.shapes import limits
from export_model.shapes.arrays import Arrays
from export_model.shapes.input_checks import AxisRules


def by_argument(shapes: Any, signature: inspect.Signature, given: Mapping[str, Any]) -> Any:
    """Give each argument its own entry. torch.export has one for `*args`, one for `**kwargs`."""
    by_kind = {parameter.kind: name for name, parameter in signature.parameters.items()}
    extra = [name for name in given if name not in signature.parameters]
    var_args = by_kind.get(inspect.Parameter.VAR_POSITIONAL)
    var_kwargs = by_kind.get(inspect.Parameter.VAR_KEYWORD)
    unnamed = [name for name in extra if var_args and name.removeprefix("input_").isdecimal()]
    groups = {var_args: unnamed, var_kwargs: [name for name in extra if name not in unnamed]}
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


def _is_group(entry: object, values: list[object]) -> bool:
    """Tell whether the entry is about all these arguments, and not about the first alone."""
    if isinstance(entry, Mapping):
        if not entry or not all(isinstance(key, str) for key in entry):
            return False
        first = values[0]
        return len(values) > 1 or not (isinstance(first, Mapping) and entry.keys() <= first.keys())
    if not isinstance(entry, tuple | list) or len(entry) != len(values):
        return False
    return len(values) > 1 or not _fits(entry, values[0])


def _fits(entry: object, value: object) -> bool:
    """Tell whether the entry is nested as deeply as the value."""
    if not isinstance(entry, Mapping | tuple | list):
        return entry is None
    parts = list(entry.values() if isinstance(entry, Mapping) else entry)
    if isinstance(value, torch.Tensor):
        return not any(isinstance(part, Mapping | tuple | list) for part in parts)
    return all(map(_fits, parts, object_children(value).values()))


def dynamic_axes(given: Mapping[str, Any], shapes: Any) -> dict[KeyPath, dict[int, Any]]:
    """Return each tensor's dynamic axes, by its path. A dynamic integer has an empty entry."""
    axes: dict[KeyPath, dict[int, Any]] = {}

    def visit(value: object, path: KeyPath, spec: object) -> None:
        name = "_".join(map(str, path))
        if spec is None or spec == Dim.STATIC:
            return
        if type(value) is int and spec in (Dim.DYNAMIC, Dim.AUTO):
            axes[path] = {}
            return
        if not isinstance(spec, Mapping | tuple | list):
            raise InputError(
                f"dynamic_shapes has {spec!r} for '{name}'.", "Give a dict from axis to Dim."
            )
        if isinstance(value, torch.Tensor):
            entries = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
            dims = {axis: dim for axis, dim in entries if not _is_static(dim)}
            if not all(isinstance(axis, int) and -value.ndim <= axis < value.ndim for axis in dims):
                raise InputError(
                    f"dynamic_shapes names an axis that '{name}' lacks.",
                    f"Its rank is {value.ndim}.",
                )
            axes[path] = {axis % value.ndim: dim for axis, dim in dims.items()}
            return
        children = object_children(value)
        if not isinstance(spec, Mapping) and len(spec) > len(children):
            raise InputError(
                f"dynamic_shapes has {len(spec)} entries for {len(children)} inputs.",
                "Give one each.",
            )
        by_key = spec.items() if isinstance(spec, Mapping) else zip(children, spec, strict=False)
        for key, child in by_key:
            if key not in children:
                raise unknown("input in dynamic_shapes", str(key), map(str, children))
            visit(children[key], (*path, key), child)

    visit(given, (), shapes)
    return axes


def _is_static(dim: object) -> bool:
    return isinstance(dim, int | None) or dim == Dim.STATIC


def declared_ranges(dynamic: DynamicAxes) -> AxisRules:
    """Return the minimum and the maximum that the user's `Dim`s give each axis."""
    rules: AxisRules = {}
    roots: list[Any] = [getattr(x, "root", x) for axes in dynamic.values() for x in axes.values()]
    for dim in roots:
        if label_of(dim) and not isinstance(dim, str):
            rule = {"minimum": int(dim.min)} if dim.min > 2 else {}  # torch allows 1 at min=2
            if isinstance(dim.max, int):  # else it is infinite
                rule["limit"] = dim.max
            if rule:
                rules[label_of(dim)] = rule
    return rules


def fix_axes(example: Arrays, dynamic: DynamicAxes, request: Request) -> tuple[Arrays, DynamicAxes]:
    """Apply `--shape` and static shapes. Return the new example and the axes still dynamic."""
    limits.check_axis_sizes(request.shape)
    labels = {label_of(dim): dim for axes in dynamic.values() for dim in axes.values()}
    for name, size in request.shape.items():
        if name not in labels:
            raise unknown("axis", name, filter(None, labels))
        if not _allows(labels[name], size):
            raise InputError(
                f"--shape {name}={size} is outside the range declared for it.", "Widen its Dim."
            )
    left = {
        name: {axis: dim for axis, dim in axes.items() if label_of(dim) not in request.shape}
        for name, axes in dynamic.items()
    }
    shapes = shapes_with(example, dynamic, lambda dim, size: request.shape.get(label_of(dim), size))
    limits.check_element_count(shapes.values(), "The inputs")
    return resized(example, shapes), {} if request.static else left


def at_other_sizes(example: Arrays, dynamic: DynamicAxes) -> list[Arrays]:
    """Return the example with its dynamic axes halved, and doubled, where their ranges allow."""

    def scaled(factor: float, dim: object, size: int) -> int:
        new_size = int(size * factor)
        return new_size if new_size > 0 and _allows(dim, new_size) else size

    unchanged = {name: array.shape for name, array in example.items()}
    others = (shapes_with(example, dynamic, partial(scaled, factor)) for factor in (0.5, 2))
    return [resized(example, shapes) for shapes in others if shapes != unchanged]


def _allows(dim: object, size: int) -> bool:
    low, high = getattr(dim, "min", None), getattr(dim, "max", None)
    return (low is None or size >= low) and (high is None or size <= high)
