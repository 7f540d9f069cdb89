"""Converting between transformers' key-value cache and a graph's tensors, by optimum's names."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer


def _names(prefix: str, layer: int, side: str) -> list[str]:
    return [".".join(filter(None, (prefix, str(layer), side, part))) for part in ("key", "value")]


def flatten(cache: Cache, prefix: str, side: str = "") -> dict[str, torch.Tensor]:
    """Return a cache's tensors by name. `side` is "decoder" or "encoder" in a model with both."""
    tensors: dict[str, torch.Tensor] = {}
    for index, layer in enumerate(itertools.takewhile(lambda x: x.is_initialized, cache.layers)):
        tensors.update(zip(_names(prefix, index, side), (layer.keys, layer.values), strict=True))
    return tensors


def fill(cache: Cache, tensors: Mapping[str, torch.Tensor], prefix: str, side: str = "") -> Cache:
    """Replace a cache's layers. They keep every position: a graph masks for a sliding window."""
    cache.layers = []
    while (names := _names(prefix, len(cache.layers), side))[0] in tensors:
        layer, pair = DynamicLayer(), [tensors[name] for name in names]
        layer.lazy_initialization(*pair)
        layer.keys, layer.values = pair
        cache.layers.append(layer)
    return cache
