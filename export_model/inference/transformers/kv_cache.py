"""Converting between transformers' cache and a graph's tensors.

A layer may have keys and values, under optimum's names, convolution and recurrent states, both, or
nothing.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, SupportsIndex

import torch
from transformers import Cache
from transformers.cache_utils import (
    DummyLayer,
    DynamicLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from export_model.errors import InputError
from export_model.inference.tensors import output_tensors
from export_model.runtime.decoder import KVCache
from export_model.shapes.decoder import CONV, RECURRENT, by_layer

_KEY, _VALUE = "key", "value"
_CONTENTS = {"keys", "values", *vars(LinearAttentionLayer())}


class _Resident(abc.ABC):  # `__class__` can change only between classes of one base
    """A layer whose tensors stay in the provider's memory, as `generate` needs no others.

    Any use of its contents copies them to the host. From then on it is one of transformers' own
    layers, whose tensors the caller may change, and the next step copies them back.
    """

    device = torch.device("cpu")
    is_initialized, is_compileable, record_past = True, False, False
    resident: KVCache
    names: Mapping[str, str]
    """The graph's input for each of the layer's tensors."""

    def __init__(self, resident: KVCache, names: Mapping[str, str]) -> None:
        vars(self).update(resident=resident, names=names)

    def _move_to_host(self) -> None:
        arrays = {part: self.resident.read(name) for part, name in self.names.items()}
        layer = _layer_of(output_tensors(arrays), self.resident.length)
        self.__dict__, self.__class__ = vars(layer), type(layer)

    def __getattr__(self, name: str) -> Any:
        if name not in _CONTENTS:
            raise AttributeError(name)
        self._move_to_host()
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _CONTENTS:
            self._move_to_host()
        object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: object) -> _Resident:
        return type(self)(self.resident, self.names)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self._move_to_host()
        return self.__reduce_ex__(protocol)

    def get_seq_length(self) -> int:
        return self.resident.length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InputError("A cache is cropped by a negative number.", "Pass -n for n tokens.")
        self.resident = self.resident.cropped(max(0, self.resident.length + int(tokens_to_remove)))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.resident = self.resident.reordered(beam_idx.tolist())


class ResidentLayer(_Resident, DynamicLayer):  # type: ignore[misc]
    """Keys and values."""


class ResidentStateLayer(_Resident, LinearAttentionLayer):  # type: ignore[misc]
    """Convolution or recurrent states."""


class ResidentHybridLayer(_Resident, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    """Both kinds."""


def _layer_of(parts: Mapping[str, torch.Tensor], length: int) -> Any:
    """Make transformers' own layer, as it is after `length` tokens."""
    states = {part: tensor for part, tensor in parts.items() if part not in (_KEY, _VALUE)}
    if not states:
        layer = DynamicLayer() if parts else DummyLayer()
    else:
        count = max(sum(part.startswith(kind) for part in states) for kind in (CONV, RECURRENT))
        layer = (LinearAttentionAndFullAttentionLayer if _KEY in parts else LinearAttentionLayer)(
            number_of_states=count
        )
        _set_states(layer, states, length)
    if _KEY in parts:
        layer.lazy_initialization(parts[_KEY], parts[_VALUE])
        layer.keys, layer.values = parts[_KEY], parts[_VALUE]
    return layer


def _set_states(layer: Any, states: Mapping[str, torch.Tensor], length: int) -> None:
    """Give a layer copies of the states, since a model writes into them."""
    first = next(iter(states.values()))
    layer.dtype, layer.device = first.dtype, first.device
    layer.cumulative_length_linear = torch.full((), length, dtype=torch.int64)
    for index in range(layer.number_of_states):
        layer.has_previous_state[index] = True
        if (conv := states.get(_numbered(CONV, index))) is not None:
            layer.conv_states[index], layer.conv_kernel_size[index] = conv.clone(), conv.shape[-1]
            layer.is_conv_states_initialized[index] = True
        if (recurrent := states.get(_numbered(RECURRENT, index))) is not None:
            layer.recurrent_states[index] = recurrent.clone()
            layer.is_recurrent_states_initialized[index] = True


def _numbered(kind: str, index: int) -> str:
    return f"{kind}_{index}" if index else kind


def _parts_of(layer: Any) -> dict[str, torch.Tensor]:
    parts = {_KEY: getattr(layer, "keys", None), _VALUE: getattr(layer, "values", None)}
    for kind in (CONV, RECURRENT):
        states = getattr(layer, f"{kind}s", {})
        parts |= {_numbered(kind, index): state for index, state in states.items()}
    return {part: tensor for part, tensor in parts.items() if tensor is not None}


def flatten(cache: Cache, prefix: str, side: str = "") -> dict[str, torch.Tensor]:
    """Return a cache's tensors by name. `side` is "decoder" or "encoder" in a model with both."""
    return {
        ".".join(filter(None, (prefix, str(index), side, part))): tensor
        for index, layer in enumerate(cache.layers)
        for part, tensor in _parts_of(layer).items()
    }


def fill(
    cache: Cache, tensors: Mapping[str, torch.Tensor], prefix: str, side: str = "", length: int = 0
) -> Cache:
    """Replace a cache's layers. They keep every position: a graph masks for a sliding window.

    `length` is the number of tokens so far, which a convolution or recurrent state does not show.
    """
    cache.layers = [
        _layer_of({part: tensors[name] for part, name in names.items()}, length)
        for names in by_layer(tensors, prefix, side)
    ]
    return cache


def attach(cache: Cache, resident: KVCache, side: str = "") -> None:
    """Replace a cache's layers with ones that refer to `resident`."""

    def layer(names: Mapping[str, str]) -> object:
        if _KEY in names:
            return (ResidentLayer if len(names) == 2 else ResidentHybridLayer)(resident, names)
        return ResidentStateLayer(resident, names) if names else DummyLayer()

    cache.layers = list(map(layer, resident.decoder.spec.layers[side]))


def resident_of(cache: Cache, side: str = "") -> KVCache | None:
    """Return the `KVCache` behind a cache, unless the caller changed or read some of its layers."""
    residents = {x.resident for x in cache.layers if isinstance(x, _Resident)}
    if len(residents) != 1:
        return None
    resident = residents.pop()
    names = [x.names if isinstance(x, _Resident) else {} for x in cache.layers]
    return resident if names == resident.decoder.spec.layers[side] else None
