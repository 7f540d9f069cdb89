"""Converting between the shapes of a model's inputs and the sizes of its named axes."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence

from export_model.report import Port
from export_model.shapes.expressions import Expression, Sizes, try_parse

Shapes = Mapping[str, Sequence[int]]


def dynamic_axes(ports: Sequence[Port]) -> Iterator[tuple[str, int, str]]:
    """Yield each dynamic axis's input, index and label, which is an identifier or a formula.

    An unnamed axis gets a label like x_0, and "batch size" gets batch_size.
    """
    for port in ports:
        for axis, dim in enumerate(port.shape or []):
            if not isinstance(dim, int):
                label = dim or f"{port.name}_{axis}"
                is_formula = dim is not None and _is_formula(dim, ports)
                yield port.name, axis, label if is_formula else as_identifier(label)


def _is_formula(dim: str, ports: Sequence[Port]) -> bool:
    """Tell "past + 1" from a name such as "seq-len", which is on no sizes that could be known."""
    expression = None if dim.isidentifier() else try_parse(dim)
    if expression is None or not expression.axes:
        return False
    names = {other for port in ports for other in port.shape or []}
    return len(expression.axes - names) <= 1 or re.fullmatch(r"[\w-]+", dim) is None


@functools.lru_cache(maxsize=4096)
def as_identifier(name: str) -> str:
    """Spell a name so that it can stand in a guard or a formula."""
    name = re.sub(r"\W", "_", name)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


def axis_formula(label: str, ports: Sequence[Port]) -> Expression | None:
    """Return the expression of a derived axis such as "2 * n", or None for a plain name."""
    if label.isidentifier() or not any(label in (port.shape or []) for port in ports):
        return None
    return try_parse(label)


def sizes_of(shapes: Shapes, ports: Sequence[Port]) -> dict[str, int]:
    """Return the size of each named axis, given the shapes of the inputs."""
    axes = [(label, shapes[name][axis]) for name, axis, label in dynamic_axes(ports)]
    sizes: dict[str, int] = {}
    for label, size in axes:
        if axis_formula(label, ports) is None:
            sizes.setdefault(label, size)
    for label, size in axes:
        derived = axis_formula(label, ports)
        if derived is not None and len(unknown := derived.axes - sizes.keys()) == 1:
            (root,) = unknown  # as in "2 * n + 1", where no axis is n itself
            start, end = (derived.at(sizes | {root: n}) for n in (0, 1))
            if isinstance(start, int) and isinstance(end, int) and end > start:
                sizes[root] = (size - start) // (end - start)
    return sizes


def shapes_at(sizes: Sizes, ports: Sequence[Port], like: Shapes) -> dict[str, tuple[int, ...]]:
    """Return the input shapes at these sizes. Any other axis keeps its size from `like`."""
    shapes = {name: list(shape) for name, shape in like.items()}
    for name, axis, label in dynamic_axes(ports):
        derived = axis_formula(label, ports)
        size = sizes.get(label) if derived is None else derived.at(sizes)
        if isinstance(size, int) and size >= 0:
            shapes[name][axis] = size
    return {name: tuple(shape) for name, shape in shapes.items()}


def rule_allows(rule: Mapping[str, int], size: int) -> bool:
    """Tell whether a size meets an axis's minimum, limit and multiple."""
    within = rule.get("minimum", 0) <= size <= rule.get("limit", size)
    return within and size % rule.get("multiple", 1) == 0


def format_sizes(sizes: Sizes) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items())
