"""Leaving the user's module as it was after a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from export_model.exporters import torch_internals
from export_model.exporters.state.snapshot import Snapshot


@contextlib.contextmanager
def preserved(module: torch.nn.Module) -> Iterator[Snapshot]:
    """Undo what happens to the module's attributes, buffers and hooks, at any depth."""
    snapshot = Snapshot(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()


class WeightWrites(torch_internals.Writes):
    """Copies each weight that is written to while it is active. They are too large to copy all."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(self._save)
        self._weights = {
            weight.untyped_storage().data_ptr(): weight.data
            for weight in module.parameters()
            if weight.layout == torch.strided and weight.numel()
        }
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each weight that was written to, and its values before."""

    def _save(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided:
            data = self._weights.pop(tensor.untyped_storage().data_ptr(), None)
            if data is not None:
                whole = data.new_empty(0).set_(data.untyped_storage())  # weights may share it
                self.copies.append((whole, whole.clone()))

    def restore(self) -> None:
        for data, values in self.copies:
            data.copy_(values)


@contextlib.contextmanager
def weights_preserved(module: torch.nn.Module) -> Iterator[WeightWrites]:
    """Undo what is written into the module's weights."""
    writes = WeightWrites(module)
    try:
        with writes:
            yield writes
    finally:
        writes.restore()


def settle_weights(
    module: torch.nn.Module, call: Callable[[], object], undo: contextlib.ExitStack
) -> None:
    """Leave the weights as one call leaves them. `undo` gets the steps that put them back.

    Some layers mask or rescale `weight.data` in each call, which tracing does not see.
    """
    writes, weights = WeightWrites(module), list(module.parameters())
    undo.callback(writes.restore)
    for weight in weights:
        undo.callback(setattr, weight, "data", weight.data)
    with preserved(module), writes, torch.no_grad():
        call()
        settled = [weight.data for weight in weights]
    for weight, data in zip(weights, settled, strict=True):
        weight.data = data
