"""Converting between the shapes of a model's inputs and the sizes of its named axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from export_model.report import Port
from export_model.shapes.expressions import Expression, Sizes, try_parse

Shapes = Mapping[str, Sequence[int]]


def dynamic_axes(ports: Sequence[Port]) -> Iterator[tuple[str, int, str]]:
    """Yield each dynamic axis's input, index and label. An unnamed one gets a label like x_0."""
    for port in ports:
        for axis, dim in enumerate(port.shape or []):
            if not isinstance(dim, int):
                yield port.name, axis, dim or f"{port.name}_{axis}"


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
