"""Leaving the user's module as it was, and refusing one that remembers its calls."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from export_model.errors import InputError
from export_model.exporters import torch_internals
from export_model.exporters.spec import Tensors


def _held_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Buffers, and tensors that are plain attributes."""
    yield from module.named_buffers()
    for path, layer in module.named_modules():
        for name, value in vars(layer).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}".lstrip("."), value


@contextlib.contextmanager
def preserved(module: torch.nn.Module) -> Iterator[None]:
    """Undo what happens to the module's attributes, buffers and hooks."""
    attributes = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
    containers: list[tuple[Any, Any]] = [
        (value, value.copy())
        for _, saved in attributes
        for value in saved.values()
        if type(value) in (list, set, dict, OrderedDict)  # the last holds hooks
    ]
    tensors = [(x, x.data, x.detach().clone()) for _, x in _held_tensors(module)]
    try:
        yield
    finally:
        for live, saved in (*attributes, *containers):
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(saved)
        for tensor, data, values in tensors:
            tensor.data = data
            if not _same(data, values):
                data.copy_(values)


@contextlib.contextmanager
def weights_preserved(module: torch.nn.Module) -> Iterator[list[str]]:
    """Weights are large, so one is copied only when written to. Yields the names of those."""
    weights = {
        weight.untyped_storage().data_ptr(): (name, weight, weight.data)
        for name, weight in module.named_parameters()
        if weight.layout == torch.strided and weight.numel()
    }
    written: list[str] = []
    copies = []

    def before_write(tensor: torch.Tensor) -> None:
        found = tensor.layout == torch.strided and weights.get(tensor.untyped_storage().data_ptr())
        if found and found[0] not in written:
            written.append(found[0])
            copies.append((found[2], found[2].clone()))

    try:
        with torch_internals.Writes(before_write):
            yield written
    finally:
        for _, weight, data in weights.values():
            weight.data = data
        for data, values in copies:
            data.copy_(values)


def refuse_state(module: torch.nn.Module, call: Callable[[], Tensors]) -> None:
    """Two calls on the same input must give the same outputs, and leave the same tensors."""
    rounds = []
    with preserved(module), weights_preserved(module) as written:
        for _ in range(2):
            with torch.random.fork_rng(devices=[]):
                outputs = {f"its output '{name}'": x.clone() for name, x in call().items()}
            held = dict(_held_tensors(module)) | {x: module.get_parameter(x) for x in written}
            rounds.append({f"'{name}'": x.detach().clone() for name, x in held.items()} | outputs)
    for what, first in rounds[0].items():
        if what in rounds[1] and not _same(first, rounds[1][what]):
            raise InputError(
                f"The model keeps state between calls: {what} changes from one call to the next. "
                "A graph would give the first call's result every time.",
                "Take that state as an input of forward, and return its new value as an output.",
            )


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.layout != torch.strided or first.is_meta:
        return True
    if not first.is_floating_point():
        return torch.equal(first, second)
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
