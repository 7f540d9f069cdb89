"""The fp32 model behind one that is stored in 16 bits, or that computes under autocast.

That model is the reference. A lower precision is then chosen by measurement, as for any other.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from export_model.errors import InputError

NARROW = (torch.float16, torch.bfloat16)
_PATCHING = threading.RLock()
_REMEDY = "For a graph in half precision, add fp16=True or --fp16."


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in NARROW else tensor


def refuse_unusable_weights(module: torch.nn.Module) -> None:
    for name, weight in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(weight):
            raise InputError(
                f"'{name}' belongs to a lazy layer, and has no values yet.",
                "Call the module once, or load its weights, before exporting it.",
            )
    for name, weight in module.named_parameters():
        if weight.device.type != "cpu":
            raise InputError(
                f"Parameter '{name}' is on {weight.device}, but the reference runs on the CPU.",
                "Pass module.cpu().",
            )


class Widening:
    """`notes` says what had to be changed."""

    def __init__(self, module: torch.nn.Module, inputs: list[torch.Tensor]) -> None:
        self._module, self.notes = module, list[str]()
        self.is_narrow = any(weight.dtype in NARROW for weight in module.parameters()) or any(
            tensor.dtype == torch.bfloat16 for tensor in inputs
        )
        if self.is_narrow:
            self.notes.append(
                "The module is in 16 bits. Its weights, inputs and outputs were widened to fp32, "
                f"and it is compared with that. {_REMEDY}"
            )

    def widen_weights(self, undo: contextlib.ExitStack) -> None:
        layers = list(self._module.modules()) if self.is_narrow else []
        held = (x for layer in layers for x in vars(layer).values() if isinstance(x, torch.Tensor))
        for tensor in (*self._module.parameters(), *self._module.buffers(), *held):
            if self.is_narrow and tensor.dtype in NARROW:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.float()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Around each call of the module."""

        def add_note() -> None:
            note = f"The model's autocast was turned off, and it is compared so. {_REMEDY}"
            if note not in self.notes:
                self.notes.append(note)

        with (
            _without_autocast(add_note),
            _NoNarrowing() if self.is_narrow else contextlib.nullcontext(),
        ):
            yield


@contextlib.contextmanager
def _without_autocast(when_ignored: Callable[[], None]) -> Iterator[None]:
    """Make `torch.autocast` do nothing in this thread. It still works in the others."""
    with _PATCHING:
        thread = threading.get_ident()
        enter: Any = torch.autocast.__enter__
        leave: Any = torch.autocast.__exit__

        def entering(autocast: Any) -> Any:
            if threading.get_ident() != thread:
                return enter(autocast)
            if vars(autocast)["_enabled"]:
                when_ignored()
            return autocast

        def leaving(autocast: Any, *error: Any) -> Any:
            return False if threading.get_ident() == thread else leave(autocast, *error)

        with mock.patch.multiple(torch.autocast, __enter__=entering, __exit__=leaving):
            yield


class _NoNarrowing(torch.overrides.TorchFunctionMode):
    """The module's own casts to 16 bits would no longer fit its weights."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def wide(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value

        func = torch.Tensor.float if func in (torch.Tensor.half, torch.Tensor.bfloat16) else func
        return func(*map(wide, args), **{name: wide(x) for name, x in (kwargs or {}).items()})
