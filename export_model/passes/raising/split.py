"""Recognize the Slices that TorchScript's exporter writes for `chunk`.

    x[..., :n], x[..., n:]  ->  Split(x)

The gated feed-forward passes then see one pattern. It does not fire unless the Slices are all that
reads the tensor, and cover one static axis exactly once.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass


class Part(NamedTuple):
    axis: int
    start: int
    stop: int


class RaiseSplit(NodePass):
    name = "raise-split"

    def rewrite(self, node: ir.Node) -> bool:
        first = sliced_part(node)
        if first is None or first.start or q.is_weight(x := q.operand(node, 0)):
            return False
        readers = q.readers(x)
        slices = {sliced_part(each): each for each in readers if each.graph is node.graph}
        found = {part: each for part, each in slices.items() if part is not None}
        parts = sorted(found)
        if len(parts) < max(len(readers), 2) or not _cover_an_axis(parts, x):
            return False
        sizes = [part.stop - part.start for part in parts]
        split = Builder.following(x).node("Split", x, sizes, outputs=len(parts), axis=first.axis)
        for part, value in zip(parts, split.outputs, strict=True):
            replace(found[part].outputs[0], value)
        return True


def sliced_part(node: ir.Node) -> Part | None:
    """What a Slice takes, if that is one constant range of a static axis."""
    if q.kind(node) != "Slice" or node.graph is not q.operand(node, 0).graph:
        return None
    settings = [
        default if q.optional(node, index) is None else q.integers(node.inputs[index])
        for index, default in enumerate([None, None, [0], [1]], 1)
    ]
    shape = q.dims(q.operand(node, 0))
    if not shape or any(each is None or len(each) != 1 for each in settings):
        return None
    start, stop, axis, step = (each[0] for each in settings if each)
    if step != 1 or not isinstance(size := shape[axis], int):
        return None
    start, stop, _ = slice(start, stop).indices(size)
    return Part(axis % len(shape), start, stop) if start < stop else None


def _cover_an_axis(parts: list[Part], x: ir.Value) -> bool:
    adjacent = all((a.axis, a.stop) == (b.axis, b.start) for a, b in itertools.pairwise(parts))
    return adjacent and parts[-1].stop == (q.dims(x) or [])[parts[0].axis]
