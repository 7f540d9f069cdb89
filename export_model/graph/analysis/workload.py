"""A quick estimate of what a run costs at given sizes, from the graph's symbolic shapes."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.composite_ops import ATTENTION, EXPERT_MATMUL
from export_model.shapes.expressions import BROADCAST_FACTOR, Sizes, try_parse


class Workload:
    def __init__(self, model: ir.Model) -> None:
        self._shapes: Counter[tuple[q.Dim, ...]] = Counter()
        self._matmuls: Counter[tuple[q.Dim, ...]] = Counter()
        for node in model.graph.all_nodes():
            if all(q.is_weight(x) for x in q.operands(node)):
                continue
            self._shapes.update(tuple(q.dims(value) or []) for value in node.outputs)
            self._matmuls.update(_matmul_axes(node))
            if q.kind(node) == ATTENTION:  # its scores, and their Softmax
                query, key = (q.dims(x) or [] for x in q.operands(node)[:2])
                self._shapes[(*query[:3], *key[1:2])] += 2

    def values(self, sizes: Sizes) -> int:
        """How many values all the nodes compute."""
        return sum(count * _size(shape, sizes) for shape, count in self._shapes.items())

    def macs(self, sizes: Sizes) -> int:
        """Roughly what `count_macs` gives, which has to infer every shape again."""
        return sum(count * _size(shape, sizes) for shape, count in self._matmuls.items())

    def largest_tensor(self, sizes: Sizes) -> int:
        """The most elements in one tensor. An unknown size counts as 1."""
        return max((_size(shape, sizes, unknown=1) for shape in self._shapes), default=0)


def _matmul_axes(node: ir.Node) -> list[tuple[q.Dim, ...]]:
    """For each MatMul that the node amounts to, the axes whose sizes multiply to its MACs."""
    kind = q.kind(node)
    if kind == EXPERT_MATMUL:
        return [tuple(dim for x in q.operands(node)[1:3] for dim in q.dims(x) or [])]
    if kind not in ("Conv", "ConvTranspose", "Gemm", "MatMul", ATTENTION):
        return []
    first, second, output = (q.dims(x) or [] for x in (*q.operands(node)[:2], node.outputs[0]))
    if kind == ATTENTION:
        return [(*first, *second[1:2]), (*output, *second[1:2])]
    if kind in ("Gemm", "MatMul"):
        # In a captured linear layer, only the input and the weight itself may have a shape.
        weight = q.dims(q.behind(q.operand(node, 1), "Transpose", "Cast")) or []
        return [(*first[:-1], *weight) if len(weight) == 2 else (*output, *first[-1:])]
    return [(*(output if kind == "Conv" else first), *second[1:])]


def size_at(dim: q.Dim, sizes: Sizes) -> int | None:
    if not isinstance(dim, str):
        return dim
    expression = try_parse(dim)
    found = sizes.get(dim, None if expression is None else expression.at(sizes))
    return None if found is None else max(0, math.ceil(found))


def _size(shape: tuple[q.Dim, ...], sizes: Sizes, unknown: int | None = None) -> int:
    """An axis whose size is unknown counts as the longest of the inputs' axes."""
    unknown = unknown or max(sizes.values(), default=1)
    found = (size_at(_without_broadcasting(dim), sizes) for dim in shape)
    return math.prod(unknown if size is None else size for size in found)


@functools.lru_cache(maxsize=4096)
def _without_broadcasting(dim: q.Dim) -> q.Dim:
    return re.sub(rf"\b{BROADCAST_FACTOR}\w+", "1", dim) if isinstance(dim, str) else dim
