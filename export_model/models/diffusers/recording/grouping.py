"""Sorting the recorded calls to one entry into the groups that each need a graph."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from export_model.errors import InputError
from export_model.inference.diffusers import signatures
from export_model.inference.diffusers.signatures import by_path
from export_model.models.diffusers.recording import call_axes
from export_model.models.diffusers.recording.recorder import Call, grouped
from export_model.models.diffusers.recording.variant import Entry, Variant, axis_sizes, is_number

_MOST_GRAPHS = 6


def holders_of_items(entry: Entry, of_tensors: bool = False) -> list[str]:
    """The arguments whose length is the batch's, if a list is among them or `of_tensors` is set.

    There are none if the items give another result one at a time.
    """
    calls = entry.calls
    names = {name: None for call in calls for name in call.arguments}
    lengths = {
        name: {call: _length(call.arguments[name]) for call in calls if name in call.arguments}
        for name in names
    }
    for name, own in lengths.items():
        is_list = isinstance(next(iter(own)).arguments[name], list | tuple)
        moved = call_axes.causes(tuple(own.values()), [call.run for call in own])
        if (is_list or of_tensors) and moved == ["batch"]:
            holders = [x for x, other in lengths.items() if other.items() <= own.items()]
            largest = max(own, key=own.__getitem__)
            return holders if entry.gives_the_same_by_item(largest.arguments, holders) else []
    return []


def _length(value: Any) -> int:
    has_one = isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.ndim)
    return len(value) if has_one else -1


def with_longer_videos(calls: list[Call]) -> list[Call]:
    """A longer video may be cut into other chunks, whose graphs need to learn their axes too."""
    name, first = next(iter(calls[0].arguments.items()))
    videos = {call.run: call.arguments[name] for call in calls}
    if getattr(first, "ndim", 0) != 5 or not {call_axes.BASE, "frames"} <= videos.keys():
        return calls
    usual, longer = videos[call_axes.BASE].shape[2], videos["frames"].shape[2]
    return calls + [
        replace(call, arguments=call.arguments | {name: video[:, :, frames % video.shape[2]]})
        for call in calls
        if call.run in ("frames", "height", "width", "batch") and longer > usual
        for video in [call.arguments[name]]
        for frames in (torch.arange(longer), torch.arange(2 * longer - usual))
    ]


def variants(entry: Entry, by_item: list[str]) -> list[Variant]:
    """One for each way in which the entry is called."""
    items = [
        replace(call, arguments=item)
        for call in entry.calls
        for item in signatures.items_of(call.arguments, by_item)
    ]
    items, masks = _with_masks(entry, items)
    items, shared = _with_whole_batches(entry, items)
    groups = [part for group in grouped(items, _form) for part in _split_by_chunk(group)]
    if len(groups) > _MOST_GRAPHS:
        raise InputError(
            f"The pipeline calls {entry.name} in {len(groups)} ways, each of which needs a graph, "
            f"and the limit is {_MOST_GRAPHS}.",
            "Fix the size, with --shape batch, height, width and frames.",
        )
    return [Variant(entry, group, by_item, masks, shared) for group in groups]


def _form(call: Call) -> tuple[Any, ...]:
    """All about a call that one graph cannot vary."""
    return call.numbers, *(
        (
            path,
            x.ndim
            if isinstance(x, torch.Tensor)
            else is_number(x) or repr(signatures.as_constant(x)),
        )
        for path, x in sorted(by_path(call.arguments).items())
    )


def _split_by_chunk(calls: list[Call]) -> list[list[Call]]:
    """A video VAE takes its frames in chunks, and has other code for each length of chunk."""
    if not any(call.is_chunk for call in calls):
        return [calls]
    runs = [call.run for call in calls]
    chunked = [
        place
        for place, sizes in axis_sizes(calls).items()
        if not {"batch", "height", "width"} & set(call_axes.causes(sizes, runs))
    ]
    return grouped(calls, lambda x: tuple(by_path(x.arguments)[p].shape[i] for p, i in chunked))


def _with_masks(entry: Entry, calls: list[Call]) -> tuple[list[Call], dict[str, str]]:
    """Some pipelines leave out a mask that masks nothing. With ones for it, one graph serves."""
    masks = {}
    for name in {x: None for call in calls for x in call.arguments if "mask" in x}:
        lacking = [call for call in calls if call.arguments.get(name) is None]
        having = [call.arguments for call in calls if call not in lacking]
        if not (lacking and having) or not isinstance(mask := having[0][name], torch.Tensor):
            continue
        alike = (
            other
            for other in lacking[0].arguments
            if other != name
            and all(
                getattr(x.get(other), "shape", ())[: mask.ndim] == x[name].shape for x in having
            )
        )
        if (like := next(alike, None)) is None:
            continue
        ones = {call: mask.new_ones(call.arguments[like].shape[: mask.ndim]) for call in lacking}
        if filled := _filled_in(entry, calls, name, ones):
            calls, masks[name] = filled, like
    return calls, masks


def _with_whole_batches(entry: Entry, calls: list[Call]) -> tuple[list[Call], dict[str, str]]:
    """Some give a whole batch one negative prompt. With that repeated, one graph serves."""
    shared = {}
    first, *others = calls[0].arguments or [""]
    for name in others:
        if not all(isinstance(call.arguments.get(name), torch.Tensor) for call in calls):
            continue
        counts = {x: (_length(x.arguments[name]), _length(x.arguments.get(first))) for x in calls}
        if not any(own == batch > 1 for own, batch in counts.values()):
            continue
        repeated = {
            call: call.arguments[name].repeat_interleave(batch, 0)
            for call, (own, batch) in counts.items()
            if own == 1 < batch
        }
        if repeated and (filled := _filled_in(entry, calls, name, repeated)):
            calls, shared[name] = filled, first
    return calls, shared


def _filled_in(
    entry: Entry, calls: list[Call], name: str, values: dict[Call, torch.Tensor]
) -> list[Call] | None:
    """The calls with these values for one argument, or None if the first changes its result."""
    changed = {x: replace(x, arguments=x.arguments | {name: value}) for x, value in values.items()}
    first = next(iter(changed))
    if not entry.gives_the_same(first.arguments, changed[first].arguments):
        return None
    return [changed.get(call, call) for call in calls]
