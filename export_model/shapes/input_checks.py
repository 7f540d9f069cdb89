"""Checking the user's samples against a model's inputs, and converting them to its types."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from export_model.errors import InputError
from export_model.report import Port
from export_model.shapes.arrays import Arrays, Sample, read_npz
from export_model.shapes.axes import Shapes, format_sizes, shapes_at, sizes_of
from export_model.shapes.containers import OPTIONAL
from export_model.shapes.dtypes import convert_input
from export_model.shapes.expressions import try_parse

AxisRules = dict[str, dict[str, int]]
"""For each named axis, any of its "minimum", "limit" and "multiple"."""


def read_sample(path: Path, ports: Sequence[Port]) -> Arrays:
    return read_npz(path, ports[0].name if len(ports) == 1 else None)


def calibration_split(samples: Sequence[Sample]) -> list[Sample]:
    """Mark every third of the user's samples as held out, and return the others."""
    for index, sample in enumerate(samples):
        sample.held_out = index % 3 == 2
    return [sample for sample in samples if not sample.held_out]


def as_list(samples: object) -> list[Any]:
    """Return the user's `samples` argument as a list. One mapping or one path is one sample."""
    if samples is None:
        return []
    if isinstance(samples, Mapping | str | os.PathLike):
        return [samples]
    if hasattr(samples, "shape") or not isinstance(samples, Iterable):
        raise InputError(
            f"samples is one {type(samples).__name__}, and not a list of samples.",
            "Give a list, such as [x] for one sample, or list(x) for one along each first index.",
        )
    return list(samples)


def load_samples(
    items: object, ports: Sequence[Port], rules: AxisRules | None = None
) -> list[Sample]:
    """Read and check samples, each an .npz path, a mapping by name, or a tuple in input order."""
    samples = []
    for number, item in enumerate(as_list(items), 1):
        label = f"sample {number}"
        if isinstance(item, str | os.PathLike):
            label, item = Path(item).name, read_sample(Path(item).expanduser(), ports)
        samples.append(Sample(label, conform(by_name(item, ports, label), ports, label, rules)))
    may_have_items = bool(ports) and 0 not in (ports[0].shape or ())
    if samples and may_have_items and all(not s.inputs[ports[0].name].size for s in samples):
        raise InputError(
            f"'{ports[0].name}' is empty in every sample, so there is nothing to compare.",
            "Give a sample with at least one item.",
        )
    return samples


def by_name(sample: object, ports: Sequence[Port], label: str) -> Mapping[str, object]:
    """Name the values of a sample that is a tuple in input order, or one array."""
    if isinstance(sample, Mapping):
        return sample
    values = sample if isinstance(sample, tuple | list) else (sample,)
    if len(values) != len(ports):
        raise InputError(f"{label} has {len(values)} tensors.", _describe_inputs(ports))
    return {port.name: value for port, value in zip(ports, values, strict=True)}


def conform(
    inputs: Mapping[str, object],
    ports: Sequence[Port],
    label: str = "The call",
    rules: AxisRules | None = None,
    conditions: Sequence[str] = (),
) -> Arrays:
    """Check the inputs' names and shapes, and return them as arrays of the model's types."""
    names = [port.name for port in ports]
    inputs = {**{x.name: None for x in ports if x.dtype.startswith(OPTIONAL)}, **inputs}
    faults = [f"lacks '{name}'" for name in names if name not in inputs]
    faults += [f"has '{name}', which is not an input" for name in inputs if name not in names]
    if faults:
        raise InputError(f"{label} {' and '.join(faults)}.", _describe_inputs(ports))
    arrays: Arrays = {}
    sizes: dict[str, tuple[int, str]] = {}
    for port in ports:
        array = convert_input(inputs[port.name], port, label)
        if port.shape in ([], [1]) and array.size == 1:
            array = array.reshape(port.shape)  # type: ignore[arg-type]
        where = f"{label} has '{port.name}' with shape {list(array.shape)}"
        if port.shape is not None and array.ndim != len(port.shape):
            raise InputError(
                f"{where}, but its rank must be {len(port.shape)}.", _describe_inputs(ports)
            )
        for size, dim in zip(array.shape, port.shape or (), strict=False):
            if isinstance(dim, int) and size != dim:
                cause = f"{where}, but the model takes {port.signature}."
                raise InputError(cause, _describe_inputs(ports))
            if isinstance(dim, str) and dim.isidentifier():
                first, owner = sizes.setdefault(dim, (size, port.name))
                if size != first:
                    cause = f"{where}, but '{owner}' has {dim} {first}."
                    raise InputError(cause, "Make them agree.")
                check_size(dim, size, (rules or {}).get(dim, {}), where)
        arrays[port.name] = array
    if rules is not None:
        check_domain({name: x.shape for name, x in arrays.items()}, ports, rules, conditions, label)
    return arrays


def check_domain(
    shapes: Shapes, ports: Sequence[Port], rules: AxisRules, conditions: Sequence[str], label: str
) -> None:
    """Refuse shapes that break an axis's rule or one of the guards in `conditions`."""
    sizes = sizes_of(shapes, ports)
    for name, shape in shapes_at(sizes, ports, shapes).items():
        if shape != tuple(shapes[name]):
            where = f"{label} has '{name}' with shape {list(shapes[name])}"
            raise InputError(f"{where}, which does not fit its axes.", _describe_inputs(ports))
    for axis, size in sizes.items():
        check_size(axis, size, rules.get(axis, {}), f"{label} has {axis}={size}")
    for condition in map(try_parse, conditions):
        if condition is not None and not condition.at(sizes):
            involved = {axis: size for axis, size in sizes.items() if axis in condition.axes}
            raise InputError(
                f"{label} has {format_sizes(involved)}, but this export is known to be right only "
                f"if {condition.text}.",
                "Use sizes that meet that, or export again with an example of this size.",
            )


def check_size(axis: str, size: int, rule: Mapping[str, int], where: str) -> None:
    """Refuse a size that breaks its axis's rule. `where` begins the error's message."""
    minimum, limit, step = rule.get("minimum", 0), rule.get("limit", size), rule.get("multiple", 1)
    prefix = f"{where}, but this model's {axis}"
    if size > limit:
        raise InputError(f"{prefix} is at most {limit}.", f"Use {axis}={limit} or less.")
    if size < minimum:
        raise InputError(f"{prefix} is at least {minimum}.", f"Use {axis}={minimum} or more.")
    if size % step:
        below = size - size % step
        valid = [x for x in (below + step, below) if max(minimum, 1) <= x <= rule.get("limit", x)]
        nearest = min(valid, key=lambda x: abs(x - size), default=below + step)
        raise InputError(f"{prefix} must be a multiple of {step}.", f"Try {axis}={nearest}.")


def _describe_inputs(ports: Sequence[Port]) -> str:
    return "The inputs are: " + "; ".join(f"{port.name} {port.signature}" for port in ports) + "."
