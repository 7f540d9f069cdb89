"""Calibration and GPTQ, from one run of the samples through the graph's blocks.

Each layer is finished as soon as all samples are through its block, and its result is cached. Now
and then the activations are cached too, so that an interrupted export goes on from that block.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from export_model import progress
from export_model.execution.blocks import BlockRunner
from export_model.execution.reference_cpu import optimized_runner
from export_model.folder.caches import Cache
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.gptq import gptq_per_group
from export_model.precision.quantization.layers import Layer
from export_model.precision.quantization.observers import (
    ChannelStatistics,
    ObservedGraph,
    with_observers,
)
from export_model.precision.quantization.weights import WeightStore
from export_model.precision.search import SearchContext
from export_model.shapes.arrays import Arrays

logger = logging.getLogger(__name__)

GptqConfigs = Mapping[Layer, Sequence[QuantizationConfig]]
"""For each layer to calibrate, the configs whose weights GPTQ quantizes. There may be none."""

_SECONDS_BETWEEN_CHECKPOINTS = 10
_ROWS_AT_ONCE = 4096
"""A Hessian is updated with this many rows, since each update also goes over the whole matrix."""
_LARGEST_ROW = 4
"""A row is scaled down to this multiple of the median power. A text's first token may have a
million times that, and the Hessian would then describe little else."""
_WIDEST_KEPT = 1280
"""A wider Hessian takes too long to factorize for each config, and the samples too few rows."""
_SHRINKAGE = 0.25
"""With as many rows as channels, a kept Hessian's diagonal is enlarged by this fraction, so that
GPTQ does not rely on chance correlations."""
_TYPICAL_RMS, _HESSIAN = "typical_rms", "hessian"


def calibrate(
    context: SearchContext, configs: GptqConfigs, store: WeightStore, cache: Cache
) -> None:
    """Give `store` each layer's statistics, unless its input is not finite, and its weights.

    A layer that has no Hessian is rounded to nearest.
    """
    configs = {layer: configs[layer] if _has_hessian(layer) else [] for layer in configs}
    progress.stage("Running GPTQ" if any(configs.values()) else "Calibrating", len(configs))
    # The other layers decide where the graph is cut and what is fused, which changes its rounding.
    judges_padding = context.criteria.judges_padding
    cache = cache.scoped([(layer.names, configs[layer]) for layer in configs], judges_padding)
    keys = {layer: cache.key("layer", layer.names) for layer in configs}
    missing = []

    def add(layer: Layer, entry: Arrays) -> None:
        _add_statistics(store, layer, entry)
        if _HESSIAN in entry:
            store.add_hessian(layer, entry[_HESSIAN])
        for config in configs[layer]:
            store.add_per_group(layer, config, entry)
        progress.advance()

    for layer in configs:
        entry = cache.read(keys[layer])
        if entry is None:
            missing.append(layer)
        else:
            add(layer, entry)
    logger.debug("%d of %d layers are not in the cache", len(missing), len(configs))
    if not missing:
        return
    # All layers are observed, so that the blocks are the same as in an export that was interrupted.
    kept = {layer for layer in configs if _keeps_hessian(context, layer)}
    with_hessian = kept | {layer for layer in configs if configs[layer]}
    graph = with_observers(context.model, list(configs), with_hessian, judges_padding)
    samples = list(map(graph.padding.inputs, context.calibration))
    with optimized_runner(graph.model, samples, counted=False) as runner:
        checkpoint = cache.key("activations")
        for layer, observations in _observe(graph, runner, missing, cache, checkpoint):
            entry = observations.statistics()._asdict()
            if layer in with_hessian:
                hessian = observations.take_hessian()
                if _is_finite(layer, entry, hessian):
                    if layer in kept:
                        entry[_HESSIAN] = _shrunk(hessian, observations.row_count)
                    if configs[layer]:
                        entry |= _run_gptq(store, layer, entry, configs[layer], hessian)
            cache.write(keys[layer], entry)
            add(layer, entry)
        cache.remove(checkpoint)


def _has_hessian(layer: Layer) -> bool:
    """A nested layer's rows cannot leave a loop, and experts share none of their neurons."""
    return layer.can_be_integer and not layer.is_nested and not layer.has_channels_per_expert


def _keeps_hessian(context: SearchContext, layer: Layer) -> bool:
    """Tell whether GPTQ rounds the layer's 8-bit weights too. A decoder has groups instead."""
    return _has_hessian(layer) and context.decoder is None and layer.inputs <= _WIDEST_KEPT


def _is_finite(layer: Layer, statistics: Arrays, hessian: np.ndarray) -> bool:
    arrays = (*statistics.values(), hessian.diagonal())
    is_finite = all(x.size and np.isfinite(x).all() for x in arrays)
    if not is_finite:
        logger.debug("No GPTQ for %s: its input is empty or not finite", layer.names[0])
    return is_finite


def _shrunk(hessian: np.ndarray, rows: int) -> np.ndarray:
    """Return a copy with a larger diagonal, scaled so that smoothing cannot make it overflow."""
    shrunk = hessian / (hessian.diagonal().max() or 1)
    np.fill_diagonal(shrunk, shrunk.diagonal() * (1 + _SHRINKAGE * len(hessian) / max(rows, 1)))
    return np.asarray(shrunk)


def _add_statistics(store: WeightStore, layer: Layer, entry: Arrays) -> None:
    statistics = ChannelStatistics(*(entry[name] for name in ChannelStatistics._fields))
    if statistics.is_finite:
        store.statistics[layer] = statistics
    else:
        logger.debug("%s stays in float: its input is not finite", layer.names[0])
    if _TYPICAL_RMS in entry:
        store.typical_rms[layer] = entry[_TYPICAL_RMS]


def _run_gptq(
    store: WeightStore,
    layer: Layer,
    statistics: Arrays,
    configs: Sequence[QuantizationConfig],
    hessian: np.ndarray,
) -> Arrays:
    results = {_TYPICAL_RMS: np.sqrt(hessian.diagonal())}
    _add_statistics(store, layer, statistics | results)
    hessian /= hessian.diagonal().max() or 1  # so that smoothing cannot make it overflow
    for config in configs:
        transformed = hessian if config is configs[-1] else hessian.copy()
        store.transform_hessian(layer, config, transformed)
        results |= store.quantize_per_group(layer, config, gptq_per_group(transformed))
    return results


class _Observations:
    """What has been seen of one layer's input."""

    def __init__(self, graph: ObservedGraph, layer: Layer) -> None:
        self._statistics_names, self._rows_names = graph.statistics[layer], graph.rows[layer]
        self.outputs = {*self._statistics_names, *self._rows_names}
        self._statistics: list[np.ndarray] = []
        self._rows: list[np.ndarray] = []
        self._hessian: np.ndarray | None = None
        self.row_count = 0

    def add(self, outputs: Arrays) -> None:
        self._statistics += [outputs[name] for name in self._statistics_names if name in outputs]
        self._rows += [outputs[name] for name in self._rows_names if name in outputs]
        if sum(map(len, self._rows)) >= _ROWS_AT_ONCE:
            self._update_hessian()

    def _update_hessian(self) -> None:
        rows, self._rows = np.concatenate(self._rows), []
        self.row_count += len(rows)
        with np.errstate(over="ignore", invalid="ignore"):
            powers = np.einsum("ij,ij->i", rows, rows)
            limit = _LARGEST_ROW * np.median(powers[powers > 0]) if (powers > 0).any() else 0
            rows[powers > limit] *= np.sqrt(limit / powers[powers > limit])[:, None]
            product = rows.T @ rows  # numpy sees that it is symmetric, and computes half of it
            if self._hessian is not None:
                product += self._hessian
        self._hessian = product

    def statistics(self) -> ChannelStatistics:
        return ChannelStatistics(*np.stack(self._statistics, axis=1)).without_empty()

    def take_hessian(self) -> np.ndarray:
        if self._rows:
            self._update_hessian()
        hessian, self._hessian = self._hessian, None
        assert hessian is not None
        return hessian


def _observe(
    graph: ObservedGraph, runner: BlockRunner, layers: Sequence[Layer], cache: Cache, key: str
) -> Iterator[tuple[Layer, _Observations]]:
    """Yield each layer once the last block that reads it has run. `key` is the checkpoint's."""
    block_of = {name: i for i, block in enumerate(runner.blocks) for name in block.outputs}
    waiting = {layer: _Observations(graph, layer) for layer in layers}
    blocks = {layer: [block_of[name] for name in waiting[layer].outputs] for layer in layers}
    checkpoint = cache.read(key)
    if checkpoint is not None:
        position = int(checkpoint.pop("position"))
        if position <= min(map(min, blocks.values())):
            logger.debug("Calibration goes on from block %d", position)
            runner.resume(position, checkpoint)
    del checkpoint
    saved_at = time.monotonic()
    while waiting:
        position = runner.position
        in_block = [layer for layer in waiting if position in blocks[layer]]
        for outputs in runner.run_next_block():
            for layer in in_block:
                waiting[layer].add(outputs)
        for layer in in_block:
            if position == max(blocks[layer]):
                yield layer, waiting.pop(layer)
        if waiting and time.monotonic() - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS:
            cache.write(key, {"position": np.array(runner.position)} | runner.activations())
            saved_at = time.monotonic()
