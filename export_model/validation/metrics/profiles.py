"""What the real samples tell about an output: its usual signal, and its channels' scales."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics import measures
from export_model.validation.metrics.channels import ChannelGroup, group_channels
from export_model.validation.metrics.measures import Signal
from export_model.validation.metrics.output_kinds import OutputKind
from export_model.validation.metrics.padding import Mask, padded_positions

TINY = 64
"""An output of fewer values may be small by chance, so its signal is pooled across samples."""
_VECTORS = (OutputKind.LOGITS, OutputKind.EMBEDDINGS)
_WITH_CHANNELS = (OutputKind.VALUES, OutputKind.SCORES, *_VECTORS)
"""The channels of a Softmax, a Sigmoid or a Tanh all have the same, known scale."""


@dataclass(frozen=True)
class Profile:
    """An output's statistics over the real samples. The defaults say that nothing is known."""

    masks: Sequence[Mask] = ()
    spread: float = 0
    """The usual standard deviation of a sample's values."""
    tiny: Signal | None = None
    """The spread and the peak across the samples in which the output is tiny, if there are any."""
    tiny_mean: float = 0
    """The mean across those samples."""
    groups: Sequence[ChannelGroup] = ()
    shape: Sequence[int | None] = ()
    """The sizes of the axes that `groups` are along. The others are None."""

    def groups_in(self, shape: tuple[int, ...]) -> Sequence[ChannelGroup]:
        fits = len(shape) == len(self.shape) and all(
            size in (None, actual) for size, actual in zip(self.shape, shape, strict=True)
        )
        return self.groups if fits and all(shape) else ()


def profile_of(
    output: ir.Value,
    kind: OutputKind,
    masks: Sequence[Mask],
    samples: Sequence[tuple[np.ndarray, Arrays]],
) -> Profile:
    """Profile an output. Each of `samples` is its reference, with the inputs that gave it."""
    spreads, tiny, counted = [], [], []
    for reference, inputs in samples:
        if reference.dtype.kind not in "fiu":
            continue
        values = reference.astype(np.float64)
        padded = padded_positions(masks, inputs, values.shape)
        valid = measures.valid_values(values, padded)
        if not valid.any():
            continue
        spreads.append(measures.rms(centered(values, valid, kind)[valid]))
        if valid.sum() < TINY:
            tiny.append(values[valid])
        if reference.dtype.kind == "f" and kind in _WITH_CHANNELS:
            counts = measures.channel_values(values, valid, padded)
            counted.append((np.where(counts, values, 0), counts))
    shape = _channel_axes(output, [values.shape for values, _ in counted])
    groups = [
        group
        for axis, size in enumerate(shape)
        if size is not None
        for group in group_channels(counted, axis, kind in _VECTORS, _may_classify(output, kind))
    ]
    spread = statistics.median_low(spreads or [0])
    if not tiny:
        return Profile(masks, spread, groups=groups, shape=shape)
    across, mean = _signal_across(tiny), float(np.concatenate(tiny).mean())
    return Profile(masks, max(spread, across.rms), across, mean, groups, shape)


def centered(values: np.ndarray, valid: np.ndarray, kind: OutputKind) -> np.ndarray:
    """Subtract the mean, row by row for logits, and put 0 where the values are not valid."""
    axis = -1 if has_rows_of_logits(values, kind) else None
    counts = np.maximum(np.count_nonzero(valid, axis=axis, keepdims=True), 1)
    means = np.where(valid, values / counts, 0).sum(axis, keepdims=True)
    return np.where(valid, values - means, 0)


def has_rows_of_logits(values: np.ndarray, kind: OutputKind) -> bool:
    """Tell whether its last axis has classes, and enough of them to have a mean."""
    is_logits = kind == OutputKind.LOGITS and values.ndim in (2, 3)
    return is_logits and values.shape[-1] >= measures.SHORT_ROW


def _signal_across(samples: Sequence[np.ndarray]) -> Signal:
    """Return the spread of all their values, with room for sampling error, up to the median RMS."""
    rms, peak = map(statistics.median_low, zip(*map(measures.signal_of, samples), strict=True))
    values = np.sort(np.concatenate(samples))
    distinct = 1 + np.count_nonzero(np.diff(values) > measures.ROUNDING * np.abs(values[1:]))
    if distinct == 1:
        return Signal(rms, peak)
    spread = measures.rms(values - values.mean()) * measures.sampling_factor(np.array(distinct))
    return Signal(min(rms, float(spread)), peak)


def _may_classify(output: ir.Value, kind: OutputKind) -> bool:
    """Tell whether a linear layer gives one row of scores for a whole image, signal or text."""
    inputs = output.graph.inputs if output.graph is not None else []
    is_pooled = any((q.rank(x) or 0) > (2 if x.dtype in ops.KERNEL_TYPES else 1) for x in inputs)
    return kind == OutputKind.SCORES and q.rank(output) == 2 and is_pooled


def _channel_axes(output: ir.Value, shapes: Sequence[tuple[int, ...]]) -> list[int | None]:
    """Return the size of each axis that may hold channels, and None for the others.

    Such an axis has one size in all samples. It is not the batch, and follows no dynamic axis.
    """
    if len({len(shape) for shape in shapes}) != 1:
        return []
    inputs = output.graph.inputs if output.graph is not None else []
    dynamic = {dim for value in inputs for dim in q.dims(value) or () if isinstance(dim, str)}
    declared = dict(enumerate(q.dims(output) or ()))
    channels: list[int | None] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        dim = declared.get(axis)
        is_dynamic = isinstance(dim, str) and not dynamic.isdisjoint([dim, *re.split(r"\W", dim)])
        is_batch = axis == 0 and len(shapes[0]) > 1
        is_channel = not is_dynamic and not is_batch and len(set(sizes)) == 1 and sizes[0] > 1
        channels.append(sizes[0] if is_channel else None)
    return channels
