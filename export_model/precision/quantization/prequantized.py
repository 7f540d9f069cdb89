"""Keeping the weights that a checkpoint has in 4 bits, with their scales and zero points."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from export_model.graph.analysis.prequantized import FoundRows, PrequantizedWeights
from export_model.precision.quantization.layers import Layer, LayerKind, LayerNode, Weight

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128
"""A kernel's blocks have a power of two of inputs. These sizes suit every provider."""
_DEFAULT_ZERO_POINT = 8

RowsByWeight = dict[tuple[str, bool], FoundRows]
"""Where each weight is in the checkpoint, by its key."""


class BlockLayout(NamedTuple):
    """How a checkpoint's groups become a kernel's blocks, which are neighbors and of one size."""

    size: int
    input_order: np.ndarray | None = None
    """With act-order, the input channels sorted by their group."""


def block_layout(groups: np.ndarray) -> BlockLayout | None:
    """Return the largest blocks that each lie in one group. The last may be padded."""
    sizes = np.unique(groups, return_counts=True)[1].tolist()
    size = math.gcd(_LARGEST_BLOCK, *(sizes[:-1] or sizes))
    if size < _SMALLEST_BLOCK and len(sizes) > 1:
        return None
    is_sorted = (np.diff(groups) >= 0).all()
    order = None if is_sorted else np.argsort(groups, kind="stable")
    return BlockLayout(max(size, _SMALLEST_BLOCK), order)


def separate_prequantized(
    layers: Iterable[Layer], checkpoint: PrequantizedWeights
) -> tuple[list[Layer], RowsByWeight]:
    """Mark the layers whose weights can be kept. A layer that also has others is split in two."""
    result, found = [], RowsByWeight()

    def find(member: LayerNode, weight: Weight) -> FoundRows | None:
        rows = found.get(weight.key)
        if rows is None and member.kind in (LayerKind.LINEAR, LayerKind.EMBEDDING):
            rows = checkpoint.find(weight.stored_matrix())
        if rows is None or (layout := block_layout(rows.groups)) is None:
            return None
        if member.kind == LayerKind.EMBEDDING:  # a lookup has no input to pad or to reorder
            is_whole = len(weight.shape) == 2 and weight.inputs % layout.size == 0
            return rows if is_whole and layout.input_order is None else None
        return rows

    for layer in layers:
        kept, others = [], []
        for member in layer.members:
            matches = {x.key: rows for x in member.weights if (rows := find(member, x))}
            if all(weight.key in matches for weight in member.weights):
                found |= matches
                kept.append(member)
            else:
                others.append(member)
        if kept:
            result.append(dataclasses.replace(layer, members=tuple(kept), is_prequantized=True))
        if others:
            result.append(dataclasses.replace(layer, members=tuple(others)) if kept else layer)
    return result, found


def in_blocks(found: FoundRows) -> tuple[list[np.ndarray], BlockLayout]:
    """Return the values as [outputs, blocks, bytes], the scales, and any zero points but 8."""
    rows, layout = found.read(), block_layout(found.groups)
    assert layout is not None
    order = slice(None) if layout.input_order is None else layout.input_order
    group_of_block = rows.groups[order][:: layout.size]
    values = np.pad(rows.values[:, order], ((0, 0), (0, -len(rows.groups) % layout.size)))
    scales, zero_points = rows.scales[:, group_of_block], rows.zero_points[:, group_of_block]
    arrays = [_two_to_a_byte(values).reshape(len(values), -1, layout.size // 2), scales]
    if (zero_points != _DEFAULT_ZERO_POINT).any():
        arrays.append(_two_to_a_byte(zero_points))
    return arrays, layout


def _two_to_a_byte(values: np.ndarray) -> np.ndarray:
    even = np.pad(values, ((0, 0), (0, values.shape[1] % 2)))
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4)
