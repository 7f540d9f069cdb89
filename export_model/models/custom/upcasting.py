"""The fp32 model behind one that is stored in 16 bits, or that computes under autocast.

That model is the reference. A lower precision is then chosen by measurement, as for any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from export_model.errors import InputError
from export_model.logs import wrapped_in_this_thread
from export_model.report.notes import add_note

NARROW = (torch.float16, torch.bfloat16)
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
        self._module = module
        self.is_narrow = any(weight.dtype in NARROW for weight in module.parameters()) or any(
            tensor.dtype == torch.bfloat16 for tensor in inputs
        )
        if self.is_narrow:
            add_note(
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

        def entering(_: Any, autocast: Any) -> Any:
            note = f"The model's autocast was turned off, and it is compared so. {_REMEDY}"
            if vars(autocast)["_enabled"]:
                add_note(note)
            return autocast

        with (
            wrapped_in_this_thread(torch.autocast, "__enter__", entering),
            wrapped_in_this_thread(torch.autocast, "__exit__", lambda *_: False),
            _NoNarrowing() if self.is_narrow else contextlib.nullcontext(),
        ):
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
