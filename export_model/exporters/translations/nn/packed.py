"""Packed sequences, at any batch size and any lengths.

A PackedSequence is traced with its true contents, so any use of them is right. Recurrent layers run
on the padded form, with ONNX's `sequence_lens`. Where the packed form is not read, it is dead code.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.weak import WeakIdKeyDictionary

from export_model.exporters.translations.nn.recurrent import run_layers
from export_model.exporters.translations.shapes import along, known
from export_model.exporters.translations.tables import replaces
from export_model.patching import wrapped_in_this_thread

_LENGTHS = WeakIdKeyDictionary()
"""For a `batch_sizes` that we made: the sequences' lengths, and the padded length."""
_PADDED = WeakIdKeyDictionary()
"""For a `data` that we made: its padded form, its lengths, and its count of in-place writes."""


def _assert_valid(is_valid: Tensor, lengths: Tensor) -> Tensor:
    """Return the lengths. Where PyTorch would raise, the graph fails on an index out of range."""
    return lengths[None].index_select(0, (~is_valid.all()).long()[None])[0]


def _step_mask(lengths: Tensor, steps: int, rank: int = 2) -> Tensor:
    """Return the mask of real steps, as [steps, batch] and further axes of size 1."""
    return along(torch.arange(steps), 0, rank) < along(lengths, 1, rank)


def _longest(lengths: Tensor) -> Any:
    longest = lengths.max().item()
    torch._check(longest >= 1)
    return longest


def _lengths_of(batch_sizes: Tensor) -> tuple[Tensor, Any]:
    if batch_sizes not in _LENGTHS:  # the model was given a PackedSequence
        lengths = _step_mask(batch_sizes, _longest(batch_sizes)).sum(1)
        _LENGTHS[batch_sizes] = lengths, batch_sizes.shape[0]
    return _LENGTHS[batch_sizes]


def _packed(padded: Tensor, lengths: Tensor) -> Tensor:
    positions = _step_mask(lengths, padded.shape[0]).flatten().nonzero()[:, 0]
    torch._check(positions.shape[0] >= 1)
    data = padded.flatten(0, 1).index_select(0, positions)
    if not data.is_inference():
        _PADDED[data] = padded, lengths, data._version
    return data


def _padded(data: Tensor, lengths: Tensor, steps: int) -> Tensor:
    """Return the padded form of packed data, as [steps, batch, ...]. The padding is arbitrary."""
    padded, cached_lengths, version = _PADDED.get(data, (None, None, None))
    if cached_lengths is lengths and version == data._version:
        return padded
    positions = _step_mask(lengths, steps).flatten().long().cumsum(0) - 1
    return data.index_select(0, positions).reshape(steps, lengths.shape[0], *data.shape[1:])


def forget_padded_form(data: Tensor) -> None:
    """Drop the cached padded form of a tensor whose `.data` is set, which counts as no write."""
    _PADDED.pop(data, None)


@replaces(torch._pack_padded_sequence)
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    torch._check(lengths.shape[0] == x.shape[1])
    before = lengths.index_select(0, (torch.arange(x.shape[1]) - 1).clamp(min=0))
    is_valid = (lengths > 0) & (lengths <= before) & (lengths <= x.shape[0])
    lengths = _assert_valid(is_valid, lengths)
    batch_sizes = _step_mask(lengths, _longest(lengths)).sum(1)
    _LENGTHS[batch_sizes] = lengths, x.shape[0]
    return _packed(x.masked_fill(~_step_mask(lengths, x.shape[0], x.ndim), 0), lengths), batch_sizes


@replaces(Tensor.size)
def _size(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return 0 to pad_packed_sequence, which branches on the longest length. `_pad` restores it."""
    if x in _LENGTHS:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        if pad_packed_sequence.__code__ in callers:
            return 0
    return NotImplemented


@replaces(torch._pad_packed_sequence)
def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total: int
) -> tuple[Tensor, Tensor]:
    lengths, steps = _lengths_of(batch_sizes)
    x = _padded(data, lengths, steps)
    if known(total == 0):
        total = batch_sizes.shape[0]
    elif not known(total >= steps):
        lengths = _assert_valid(lengths <= total, lengths)
    if not known(total == steps):
        x = x.index_select(0, torch.arange(total).clamp(max=steps - 1))
    x = x.masked_fill(~_step_mask(lengths, total, x.ndim), value)
    return x.transpose(0, 1) if batch_first else x, lengths.clone()


def _forward(unpatched: Callable[..., Any], layer: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, PackedSequence) or (layer.training and layer.dropout):
        return unpatched(layer, input, hx)
    layer._update_flat_weights()
    return run_packed(layer, layer._flat_weights, input, hx)


def run_packed(layer: Any, weights: list[Tensor], input: PackedSequence, hx: Any) -> Any:
    """Run a recurrent layer, or its quantized form, with these weights."""
    data, batch_sizes, sorted_indices, unsorted_indices = input
    lengths, steps = _lengths_of(batch_sizes)
    kind, count = layer.mode.lower(), layer.num_layers * (1 + layer.bidirectional)
    if hx is None:
        widths = getattr(layer, "proj_size", 0) or layer.hidden_size, layer.hidden_size
        start = [data.new_zeros(count, lengths.shape[0], width) for width in widths]
        hx = start if kind == "lstm" else start[0]
    else:
        hx = layer.permute_hidden(hx, sorted_indices)
    options = layer.bias, layer.num_layers, 0.0, False, layer.bidirectional, False
    x = _padded(data, lengths, steps)
    y, *last = run_layers(kind, x, hx, weights, *options, lengths=lengths)
    hx = layer.permute_hidden(tuple(last) if kind == "lstm" else last[0], unsorted_indices)
    return PackedSequence(_packed(y, lengths), batch_sizes, sorted_indices, unsorted_indices), hx


@contextlib.contextmanager
def patched_recurrent_layers() -> Iterator[None]:
    """Patch the layers for a trace. Their `forward` reads the batch size from a tensor's values."""
    with contextlib.ExitStack() as stack:
        for cls in (nn.LSTM, nn.GRU, nn.RNN):
            stack.enter_context(wrapped_in_this_thread(cls, "forward", _forward))
        stack.callback(_LENGTHS.clear)
        stack.callback(_PADDED.clear)
        yield


def _pack_if_valid(unpatched: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    if lengths.numel() and lengths.max() > x.shape[int(batch_first)]:
        raise ValueError("pack_padded_sequence is given a length beyond the padded one.")
    return unpatched(x, lengths, batch_first)


@contextlib.contextmanager
def lengths_checked() -> Iterator[None]:
    """Check lengths in a reference run. PyTorch does not, and takes 16 GB for one of 2**31."""
    functions, name = vars(nn.utils.rnn)["_VF"], "_pack_padded_sequence"
    with (
        mock.patch.object(functions, name, getattr(functions, name)),  # it is looked up lazily
        wrapped_in_this_thread(functions, name, _pack_if_valid),
    ):
        yield
