"""Leaving a module as it was before a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from export_model.exporters import torch_internals
from export_model.exporters.state.snapshot import Snapshot


@contextlib.contextmanager
def preserved(module: torch.nn.Module, weights: bool = False) -> Iterator[Snapshot]:
    """Undo what happens to the module's attributes, buffers and hooks, at any depth.

    With `weights`, undo writes into its parameters too, which slows every op down.
    """
    snapshot = Snapshot(module)
    try:
        with weights_preserved(module) if weights else contextlib.nullcontext():
            yield snapshot
    finally:
        snapshot.restore()


class WeightWrites(torch_internals.WriteObserver):
    """Copies a weight just before an op first writes to it. Copying all would take much memory."""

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


def apply_weight_updates(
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
        updated = [weight.data for weight in weights]
    for weight, data in zip(weights, updated, strict=True):
        weight.data = data
