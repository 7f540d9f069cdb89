"""Between transformers' cache of keys and values and a graph's tensors, by optimum's names."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from export_model.shapes.decoder import PAST

_PARTS = ("key", "value")


def _names(prefix: str, layer: int, side: str) -> list[str]:
    return [".".join(filter(None, (prefix, str(layer), side, part))) for part in _PARTS]


def flat(cache: Any, prefix: str, side: str = "") -> dict[str, torch.Tensor]:
    """`side` is "decoder" or "encoder" in a model that has both."""
    filled = itertools.takewhile(lambda layer: layer.is_initialized, cache.layers)
    return {
        name: tensor
        for index, layer in enumerate(filled)
        for name, tensor in zip(
            _names(prefix, index, side), (layer.keys, layer.values), strict=True
        )
    }


def fill(cache: Any, tensors: Mapping[str, torch.Tensor], prefix: str, side: str = "") -> Any:
    """Its layers keep every position, since a graph applies a sliding window through its mask."""
    cache.layers = []
    while (names := _names(prefix, len(cache.layers), side))[0] in tensors:
        layer, pair = DynamicLayer(), [tensors[name] for name in names]
        layer.lazy_initialization(*pair)
        layer.keys, layer.values = pair
        cache.layers.append(layer)
    return cache


def from_inputs(tensors: Mapping[str, torch.Tensor], side: str = "") -> Any:
    return fill(DynamicCache(), tensors, PAST, side)
