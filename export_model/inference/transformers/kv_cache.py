"""Converting between transformers' key-value cache and a graph's tensors, by optimum's names."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from export_model.inference.tensors import output_tensors
from export_model.runtime.decoder import KVCache
from export_model.shapes.decoder import PAST


class ResidentLayer(DynamicLayer):  # type: ignore[misc]
    """A layer whose keys and values stay in the provider's memory, as `generate` needs no others.

    Any use of `keys` or `values` copies both to the host. From then on it is an ordinary layer,
    whose tensors the caller may change, and the next step copies them back.
    """

    device = torch.device("cpu")

    def __init__(self, resident: KVCache, index: int, side: str) -> None:
        self.resident: KVCache | None = resident
        self.index, self._side, self.is_initialized = index, side, True
        self._tensors: tuple[Any, ...] = ()

    def _on_host(self) -> tuple[Any, ...]:
        if (resident := self.resident) is not None:
            names = _names(PAST, self.index, self._side)
            tensors = output_tensors({name: resident.read(name) for name in names})
            self._tensors, self.resident = tuple(tensors.values()), None
        return self._tensors

    @property
    def keys(self) -> Any:
        return self._on_host()[0]

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._tensors = keys, self.values

    @property
    def values(self) -> Any:
        return self._on_host()[1]

    @values.setter
    def values(self, values: Any) -> None:
        self._tensors = self.keys, values

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.resident is None else self.resident.length

    def crop(self, tokens_to_remove: int) -> None:
        if self.resident is None or not 0 <= -tokens_to_remove < self.resident.length:
            super().crop(tokens_to_remove)
        else:
            self.resident = self.resident.cropped(self.resident.length + int(tokens_to_remove))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.resident is None:
            super().reorder_cache(beam_idx)
        else:
            self.resident = self.resident.reordered(beam_idx.tolist())

    def __deepcopy__(self, memo: dict[int, Any]) -> DynamicLayer:
        if self.resident is None:
            return _layer_of(*copy.deepcopy(self._tensors, memo))
        return ResidentLayer(self.resident, self.index, self._side)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as transformers' own layer."""
        return DynamicLayer, (), vars(_layer_of(self.keys, self.values))


def _layer_of(keys: torch.Tensor | None, values: torch.Tensor | None) -> DynamicLayer:
    layer = DynamicLayer()
    if keys is not None:
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    return layer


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
        cache.layers.append(_layer_of(*(tensors[name] for name in names)))
    return cache


def attach(cache: Cache, resident: KVCache, side: str = "") -> None:
    """Replace a cache's layers with ones that refer to `resident`."""
    count = len(resident.decoder.spec.state) // 2
    cache.layers = [ResidentLayer(resident, index, side) for index in range(count)]


def resident_of(cache: Cache) -> KVCache | None:
    """Return the `KVCache` behind a cache, unless the caller changed or read some of its layers."""
    resident = getattr(cache.layers[0], "resident", None) if cache.layers else None
    if resident is None or len(cache.layers) != len(resident.decoder.spec.state) // 2:
        return None
    is_intact = all(
        isinstance(layer, ResidentLayer) and layer.resident is resident and layer.index == index
        for index, layer in enumerate(cache.layers)
    )
    return resident if is_intact else None
