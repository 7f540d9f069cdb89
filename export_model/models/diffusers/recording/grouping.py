"""Sorting the recorded calls to an entry point into as few groups as possible, one per graph."""

from __future__ import annotations

from dataclasses import replace

import torch

from export_model.errors import InputError
from export_model.inference.diffusers import signatures
from export_model.models.diffusers.recording.call_axes import axis_sizes, depends_on
from export_model.models.diffusers.recording.call_group import CallGroup, is_number
from export_model.models.diffusers.recording.runs import BASE, Call, EntryPoint, group_by

_MAX_GRAPHS = 6


def batched_arguments(entry: EntryPoint, calls: list[Call], tensors: bool = False) -> list[str]:
    """Return the arguments to split, if the entry point can run one item of a batch at a time.

    By default, only a batch that comes as a list is split. With `tensors`, any batch is.
    """
    lengths = {
        name: {call: _length(call.arguments[name]) for call in calls if name in call.arguments}
        for name in dict.fromkeys(name for call in calls for name in call.arguments)
    }
    for name, by_call in lengths.items():
        is_list = isinstance(next(iter(by_call)).arguments[name], list | tuple)
        runs = depends_on(tuple(by_call.values()), [call.run for call in by_call])
        if (is_list or tensors) and runs == ["batch"]:
            batched = [other for other in lengths if lengths[other].items() <= by_call.items()]
            largest = max(by_call, key=by_call.__getitem__)
            return batched if entry.matches_item_by_item(largest.arguments, batched) else []
    return []


def _length(value: object) -> int:
    if isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.ndim):
        return len(value)
    return -1


def with_longer_videos(calls: list[Call]) -> list[Call]:
    """Add calls with more frames, which a VAE may cut into chunks that no probe run has shown."""
    name, first = next(iter(calls[0].arguments.items()))
    videos = {call.run: call.arguments[name] for call in calls}
    if getattr(first, "ndim", 0) != 5 or not {BASE, "frames"} <= videos.keys():
        return calls
    base, longer, added = videos[BASE].shape[2], videos["frames"].shape[2], []
    for call in calls:
        if call.run in ("frames", "height", "width", "batch") and longer > base:
            video = call.arguments[name]
            for count in (longer, 2 * longer - base):
                looped = video[:, :, torch.arange(count) % video.shape[2]]
                added.append(replace(call, arguments=call.arguments | {name: looped}))
    return calls + added


def group_calls(entry: EntryPoint, calls: list[Call], batched: list[str]) -> list[CallGroup]:
    """Return a group for each graph that the calls need, after splitting them by `batched`."""
    calls = [
        replace(call, arguments=item)
        for call in calls
        for item in signatures.split_batch(call.arguments, batched)
    ]
    calls, ones_like = _fill_masks(entry, calls)
    calls, batch_like = _fill_batches(entry, calls)
    groups = [
        part for group in group_by(calls, _static_signature) for part in _split_by_chunk(group)
    ]
    if len(groups) > _MAX_GRAPHS:
        raise InputError(
            f"The pipeline calls {entry.name} in {len(groups)} ways, each of which needs a graph, "
            f"and the limit is {_MAX_GRAPHS}.",
            "Fix the size, with --shape batch, height, width and frames.",
        )
    return [CallGroup(entry, group, batched, ones_like, batch_like) for group in groups]


def _static_signature(call: Call) -> tuple[object, ...]:
    """Return all about a call that one graph cannot vary: its structure, ranks and constants."""

    def describe(value: object) -> int | str:
        if isinstance(value, torch.Tensor):
            return value.ndim
        return is_number(value) or repr(signatures.as_constant(value))

    return call.scalars, *((path, describe(value)) for path, value in sorted(call.by_path.items()))


def _split_by_chunk(calls: list[Call]) -> list[list[Call]]:
    """Group a video VAE's calls by the length of their chunk, since each takes its own path."""
    if not any(call.is_chunk for call in calls):
        return [calls]
    runs = [call.run for call in calls]
    axes = [
        axis
        for axis, sizes in axis_sizes(calls).items()
        if {"batch", "height", "width"}.isdisjoint(depends_on(sizes, runs))
    ]
    return group_by(calls, lambda call: tuple(call.by_path[path].shape[i] for path, i in axes))


def _fill_masks(entry: EntryPoint, calls: list[Call]) -> tuple[list[Call], dict[str, str]]:
    """Pass ones where a mask was left out, so one graph serves. Also return each `ones_like`."""
    ones_like = {}
    for name in dict.fromkeys(name for call in calls for name in call.arguments if "mask" in name):
        unmasked = [call for call in calls if call.arguments.get(name) is None]
        masked = [call.arguments for call in calls if call not in unmasked]
        if not (unmasked and masked and isinstance(masked[0][name], torch.Tensor)):
            continue
        mask = masked[0][name]
        for other in unmasked[0].arguments:
            shapes = [getattr(each.get(other), "shape", ())[: mask.ndim] for each in masked]
            if other != name and shapes == [each[name].shape for each in masked]:
                ones = {c: mask.new_ones(c.arguments[other].shape[: mask.ndim]) for c in unmasked}
                if filled := _substitute(entry, calls, name, ones):
                    calls, ones_like[name] = filled, other
                break
    return calls, ones_like


def _fill_batches(entry: EntryPoint, calls: list[Call]) -> tuple[list[Call], dict[str, str]]:
    """Repeat an item that a batch shares, such as a negative prompt. Also return `batch_like`."""
    batch_like = {}
    first, *others = calls[0].arguments or [""]
    for name in others:
        if not all(isinstance(call.arguments.get(name), torch.Tensor) for call in calls):
            continue
        sizes = [(c, _length(c.arguments[name]), _length(c.arguments.get(first))) for c in calls]
        if not any(size == batch > 1 for _, size, batch in sizes):
            continue
        repeated = {
            call: call.arguments[name].repeat_interleave(batch, 0)
            for call, size, batch in sizes
            if size == 1 < batch
        }
        if repeated and (filled := _substitute(entry, calls, name, repeated)):
            calls, batch_like[name] = filled, first
    return calls, batch_like


def _substitute(
    entry: EntryPoint, calls: list[Call], name: str, values: dict[Call, torch.Tensor]
) -> list[Call] | None:
    """Return the calls with these values for an argument, or None if that changes a result."""
    new = {call: replace(call, arguments=call.arguments | {name: values[call]}) for call in values}
    first = next(iter(new))
    if not entry.results_match(first.arguments, new[first].arguments):
        return None
    return [new.get(call, call) for call in calls]
