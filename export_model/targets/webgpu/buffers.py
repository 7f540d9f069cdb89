"""Tensors that are too large for a browser."""

from __future__ import annotations

import math

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.shapes import at_sizes
from export_model.report import wording
from export_model.shapes.axes import Shapes

BUFFER_LIMIT = 128 << 20
"""In bytes: the storage buffer that every WebGPU device can bind. Many allow more."""


def caution(model: ir.Model, typical: Shapes) -> str | None:
    sizes = {
        value: math.prod(shape) * value.dtype.itemsize
        for value in q.all_values(at_sizes(model, typical))
        if (shape := q.static_shape(value)) and value.dtype and value.dtype != ir.DataType.STRING
    }
    over = [value for value, size in sizes.items() if size > BUFFER_LIMIT]
    if not over:
        return None
    largest = max(over, key=sizes.__getitem__)
    is_weight = q.stored(largest) is not None
    module = q.module_of(next(iter(largest.consumers()), None) if is_weight else largest.producer())
    return (
        f"Over a browser's usual buffer limit of {BUFFER_LIMIT >> 20} MiB: "
        f"{wording.counted(len(over), 'tensor')}. The largest, '{largest.name}'"
        f"{module and f' in {module}'}, takes {wording.size(sizes[largest])}"
        f"{'' if is_weight else ' at the typical shape'}. Some devices will refuse it."
    )
