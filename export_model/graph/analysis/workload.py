"""A quick estimate of what a run costs at given sizes, from the graph's symbolic shapes."""

from __future__ import annotations

import math
from collections import Counter

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.composite_ops import ATTENTION
from export_model.shapes.expressions import Sizes, try_parse


class Workload:
    def __init__(self, model: ir.Model) -> None:
        self._shapes: Counter[tuple[q.Dim, ...]] = Counter()
        for node in model.graph.all_nodes():
            if all(q.is_weight(x) for x in q.operands(node)):
                continue
            self._shapes.update(tuple(q.dims(value) or []) for value in node.outputs)
            if q.kind(node) == ATTENTION:  # its scores, and their Softmax
                query, key = (q.dims(x) or [] for x in q.operands(node)[:2])
                self._shapes[(*query[:3], *key[1:2])] += 2

    def values(self, sizes: Sizes) -> int:
        """How many values all the nodes compute."""
        return sum(count * _size(shape, sizes) for shape, count in self._shapes.items())

    def largest_tensor(self, sizes: Sizes) -> int:
        """Among those whose shape is known."""
        return max((_size(shape, sizes, unknown=1) for shape in self._shapes), default=0)


def size_at(dim: q.Dim, sizes: Sizes) -> int | None:
    if not isinstance(dim, str):
        return dim
    expression = try_parse(dim)
    found = sizes.get(dim, None if expression is None else expression.at(sizes))
    return None if found is None else max(0, math.ceil(found))


def _size(shape: tuple[q.Dim, ...], sizes: Sizes, unknown: int | None = None) -> int:
    """An axis whose size is unknown counts as the longest of the inputs' axes."""
    unknown = unknown or max(sizes.values(), default=1)
    return math.prod(unknown if (size := size_at(dim, sizes)) is None else size for dim in shape)
