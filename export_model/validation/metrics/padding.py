"""Finding the positions of a tensor that are padding, which nobody reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.shapes.arrays import Arrays

_ATTENTION_MASKS = ("attention_mask", "decoder_attention_mask")
"""As in transformers: 0 is padding."""
_PADDING_MASK = "padding_mask"
"""How the names of torch.nn's masks end: true, or -inf, is padding."""
_TARGET = ("tgt", "decoder_")
"""How the names of a sequence-to-sequence model's inputs start, if they describe its outputs."""


class Mask(NamedTuple):
    """An input of shape [batch, sequence] that marks the padding in an output's first two axes."""

    name: str
    batch_first: bool


def masks_for(output: ir.Value, inputs: Sequence[ir.Value]) -> tuple[Mask, ...]:
    """Return the mask inputs that have this output's batch and sequence axes."""
    targets = [value for value in inputs if q.name_of(value).startswith(_TARGET)]
    masks = []
    for value in targets or inputs:
        name, mask_dims, dims = q.name_of(value), q.dims(value), q.dims(output)
        is_mask = name in _ATTENTION_MASKS or name.endswith(_PADDING_MASK)
        if not is_mask or name.startswith("memory") or dims is None or mask_dims is None:
            continue
        if len(mask_dims) != 2 or mask_dims[0] == mask_dims[1]:
            continue
        # Fixed sizes may be equal by chance, as with 16 tokens and 16 classes.
        if isinstance(mask_dims[1], int) and len(dims) < 3:
            continue
        if q.same_dims(mask_dims, dims[:2]):
            masks.append(Mask(name, batch_first=True))
        elif q.same_dims(mask_dims[::-1], dims[:2]):
            masks.append(Mask(name, batch_first=False))
    return tuple(masks)


def padded_positions(
    masks: Sequence[Mask], inputs: Arrays, shape: tuple[int, ...]
) -> np.ndarray | None:
    """Mark where all the masks have padding, in an output of this shape. None if nowhere."""
    if not masks or any(mask.name not in inputs for mask in masks):
        return None
    padded = np.ones(shape[:2], bool)
    for mask in masks:
        marked = _padding_in(mask.name, inputs[mask.name])
        marked = marked if mask.batch_first else marked.T
        if marked.shape != padded.shape:
            return None
        padded &= marked
    if not padded.any():
        return None
    return np.broadcast_to(padded.reshape(padded.shape + (1,) * (len(shape) - 2)), shape)


class PaddingFilter:
    """Edits a graph so that what it measures in its tensors leaves out their padding.

    The graph gains inputs, which list the positions of the real tokens. `inputs` makes them.
    """

    def __init__(self, graph: ir.Graph, judges_padding: bool) -> None:
        self._graph, self._own_inputs = graph, () if judges_padding else tuple(graph.inputs)
        self._positions: dict[tuple[Mask, ...], ir.Value] = {}

    def real_tokens(self, b: Builder, x: ir.Value, like: ir.Value | None = None) -> ir.Value:
        """Turn [batch, sequence, ...] into [tokens, ...], if a mask has those axes of `like`."""
        masks = masks_for(like or x, self._own_inputs)
        if not masks:
            return x
        if masks not in self._positions:
            self._positions[masks] = ir.val(b.name(), q.INT64, [None, 2])
            self._graph.inputs.append(self._positions[masks])
        return b.GatherND(x, self._positions[masks])

    def inputs(self, sample: Arrays) -> Arrays:
        """Return the sample, with the inputs that the graph has gained."""
        added = {}
        for masks, value in self._positions.items():
            shape = sample[masks[0].name].shape[:: 1 if masks[0].batch_first else -1]
            padded = padded_positions(masks, sample, shape)
            is_real = np.ones(shape, bool) if padded is None else ~padded
            added[q.name_of(value)] = np.ascontiguousarray(np.argwhere(is_real), np.int64)
        return sample | added


def _padding_in(name: str, mask: np.ndarray) -> np.ndarray:
    """Mark a mask's padding. One that does not follow the convention of its name has none."""
    padded = mask != 0 if name.endswith(_PADDING_MASK) else mask == 0
    is_additive = name in _ATTENTION_MASKS and (mask < 0).any()
    # A batch's longest item has no padding, so an inverted mask makes that one all padding.
    is_inverted = padded.all(-1).any() and padded.any(-1).all()
    return np.zeros(mask.shape, bool) if is_additive or is_inverted else np.asarray(padded)
