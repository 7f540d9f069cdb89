"""Upcasting to fp32 a module that is stored in 16 bits, or that computes under autocast.

The fp32 model is the reference. A lower precision is then chosen by measurement, as for any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from export_model.exporters.spec import Tensors
from export_model.patching import wrapped_in_this_thread
from export_model.report.notes import add_note

_16_BIT = (torch.float16, torch.bfloat16)
_REMEDY = "For a graph in half precision, add fp16=True or --fp16."


def upcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _16_BIT else tensor


def upcast_if_16_bit(module: torch.nn.Module, inputs: Tensors, undo: contextlib.ExitStack) -> bool:
    """Upcast the tensors of a 16-bit module in place, and tell whether it was one."""
    has_16_bit_weights = any(weight.dtype in _16_BIT for weight in module.parameters())
    if not has_16_bit_weights and all(tensor.dtype != torch.bfloat16 for tensor in inputs.values()):
        return False
    add_note(
        "The module is in 16 bits. Its weights, inputs and outputs were upcast to fp32, and it is "
        f"compared with that. {_REMEDY}"
    )
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    for tensor in (*module.parameters(), *module.buffers(), *attributes):
        if isinstance(tensor, torch.Tensor) and tensor.dtype in _16_BIT:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.float()
    return True


@contextlib.contextmanager
def computing_in_fp32(was_16_bit: bool) -> Iterator[None]:
    """Turn autocast off in this thread and, for a module that was upcast, its casts to 16 bits."""

    def skip_entering(_: object, autocast: torch.autocast) -> torch.autocast:
        if vars(autocast)["_enabled"]:
            add_note(f"The model's autocast was turned off, for the reference too. {_REMEDY}")
        return autocast

    with (
        wrapped_in_this_thread(torch.autocast, "__enter__", skip_entering),
        wrapped_in_this_thread(torch.autocast, "__exit__", lambda *_: False),
        _NoDowncasts() if was_16_bit else contextlib.nullcontext(),
    ):
        yield


class _NoDowncasts(torch.overrides.TorchFunctionMode):
    """Turns the module's own casts to 16 bits, which no longer fit its weights, into fp32 ones."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        def as_fp32(value: object) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in _16_BIT else value

        func = torch.Tensor.float if func in (torch.Tensor.half, torch.Tensor.bfloat16) else func
        return func(*map(as_fp32, args), **{name: as_fp32(x) for name, x in (kwargs or {}).items()})
