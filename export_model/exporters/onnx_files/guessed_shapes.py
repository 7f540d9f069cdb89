"""Input shapes to try on an ONNX file whose axes' names say little."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.implied_shapes import implied_shape, implied_width
from export_model.graph.analysis.shapes import USUAL_SIZES, axis_role, input_shapes
from export_model.graph.ports import describe_ports

_FIRST_SIZES = {4: 224, 5: 32}
"""By rank. An input of another rank starts at the next of `_SIZES`."""
_SIZES = (64, 224, 256, 512, 32, 16000, 8, 3, 2, 1)
_MOST_VALUES = 1 << 22


def shapes_to_try(
    graph: ir.Graph, sizes: Mapping[str, int]
) -> Iterator[dict[str, tuple[int, ...]]]:
    """Yield shapes for the inputs, the likeliest first. `sizes` are those that the user gave."""
    ports, tried = describe_ports(graph.inputs), list[object]()
    # An unnamed axis of a later input may be the batch, as in a recurrent layer's state.
    attempts = list(itertools.product((1,), (False, True), (None, *_SIZES)))
    attempts.append((2, False, None))  # a `squeeze()` drops a batch of 1
    for batch, later_is_1, size in attempts:
        typical = {
            q.name_of(value): _shape_with(value, batch, 1 if index and later_is_1 else size)
            for index, value in enumerate(graph.inputs)
        }
        shapes = input_shapes(ports, sizes, typical)
        is_small = all(math.prod(shape) <= _MOST_VALUES for shape in shapes.values())
        if not tried or (is_small and shapes not in tried):
            tried.append(shapes)
            yield shapes


def _shape_with(value: ir.Value, batch: int, size: int | None) -> list[int]:
    """Return a shape with this batch, what the first layer needs, and `size` for other axes."""
    if not isinstance(value.type, ir.TensorType):
        return []
    dims = q.dims(value)
    dims = [None, None] if dims is None else dims
    implied = implied_shape(value) or [*[None] * (len(dims) - 1), implied_width(value)]
    shape = []
    for axis, (dim, needed) in enumerate(zip(dims, [*implied, *dims], strict=False)):
        role = axis_role(dim) or ("" if axis else "batch")
        usual = USUAL_SIZES.get(role, _FIRST_SIZES.get(len(dims), _SIZES[0]))
        guess = batch if role == "batch" else usual if size is None else size
        shape.append(dim if isinstance(dim, int) else needed if isinstance(needed, int) else guess)
    return shape
