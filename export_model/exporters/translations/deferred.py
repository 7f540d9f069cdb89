"""Translations that are written with our own `Builder`, which knows types and can make loops.

torch's translator only records such a call. `settle_calls` then builds it, in the finished graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace

Build = Callable[[Builder, Any], ir.Value]
_BUILDS: dict[str, Build] = {}


def builds(kind: str) -> Callable[[Build], Build]:
    """The function gives the value that takes the place of each node of this kind."""

    def register(function: Build) -> Build:
        _BUILDS[kind] = function
        return function

    return register


def settle_calls(model: ir.Model) -> None:
    """Replace each recorded call, in a model that is ready for `Builder`."""
    for node in [node for node in model.graph.all_nodes() if q.kind(node) in _BUILDS]:
        replace(node.outputs[0], _BUILDS[q.kind(node)](Builder(node), node))


def doublings(b: Builder, x: ir.Value, axis: int, extra: int = 0) -> int | ir.Value:
    """How many times 1 must double to reach the axis's size, plus `extra`."""
    size = b.size(x, axis)
    if isinstance(size, int):
        return max(size + extra - 1, 0).bit_length()
    below = b.Less(b.const([(1 << power) - extra for power in range(48)]), size)
    return b.ReduceSum(b.cast(below, q.INT64), keepdims=0)
