"""Refusing an axis that was to be dynamic and that tracing fixed, and saying what fixed it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from export_model.data.augmentation import resized
from export_model.errors import InputError
from export_model.exporters import failures, torch_internals
from export_model.exporters.spec import CaptureSpec, label_of
from export_model.exporters.tensors import as_tensors


class FrozenAxisError(InputError):
    """`is_inherent` if the model itself takes no other size, so that no capture can do better."""

    def __init__(self, cause: str, remedy: str, label: str, is_inherent: bool) -> None:
        super().__init__(cause, remedy)
        self.label, self.is_inherent = label, is_inherent


class _FrozenError(Exception):
    """Its arguments are those of `_refusal`, after the spec."""


class StopAtFreeze(torch.overrides.TorchFunctionMode):
    """Ends a trace once an axis that must be dynamic is a constant, and notes what made it so."""

    def __init__(self, spec: CaptureSpec, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        places = {
            dim if isinstance(dim, str) else (name, axis): (name, axis, tensor.shape[axis])
            for name, tensor in reversed(list(zip(spec.example, inputs, strict=True)))
            for axis, dim in spec.dynamic.get(name, {}).items()
            if dim != torch.export.Dim.AUTO
        }
        self._places = list(places.values())

    def _check(self, function: str | None) -> None:
        for name, axis, size in self._places:
            if _is_fixed(size):
                raise _FrozenError(name, axis, function, torch_internals.line_that_fixed(size))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._check(None)
        result = func(*args, **kwargs or {})
        self._check(getattr(func, "__name__", str(func)))
        return result


@contextlib.contextmanager
def explaining_a_stop(spec: CaptureSpec) -> Iterator[None]:
    try:
        yield
    except _FrozenError as error:
        name, axis, function, line = error.args
        if function is not None and not failures.is_ours(line):  # that line is torch's own
            line = failures.place(error) or line
        raise _refusal(spec, name, axis, function, line) from None


def _is_fixed(size: Any) -> bool:
    return isinstance(size, int) or size.node.expr.is_number


def input_values(program: torch.export.ExportedProgram) -> list[Any]:
    """The fake tensors that stand for the user's inputs."""
    names = set(program.graph_signature.user_inputs)
    return [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in names]


def refuse_frozen_axes(spec: CaptureSpec, program: torch.export.ExportedProgram) -> None:
    for name, value in zip(spec.example, input_values(program), strict=True):
        for axis, dim in spec.dynamic.get(name, {}).items():
            if _is_fixed(value.shape[axis]) and dim != torch.export.Dim.AUTO:
                line = torch_internals.line_that_fixed(value.shape[axis])
                raise _refusal(spec, name, axis, None, line)


def _refusal(
    spec: CaptureSpec, name: str, axis: int, function: str | None, line: str
) -> FrozenAxisError:
    dim, size = spec.dynamic[name][axis], spec.example[name].shape[axis]
    label = label_of(dim) or str(axis)
    start = f"Axis '{label}' of input '{name}' cannot be dynamic"
    static = f"Make it static (--shape {label}={size}, or leave it out of dynamic_shapes)"
    is_inherent = not _takes_another_size(spec, name, axis)
    if failures.is_ours(line) and not is_inherent:
        cause = f"{start}: the model takes other sizes, but export-model fixes it at {size}.{line}"
        return FrozenAxisError(cause, f"Please report this bug. {static}.", label, is_inherent)
    if function is not None and not is_inherent:
        return FrozenAxisError(
            f"{start}: the model takes other sizes, but capturing PyTorch's {function}() fixes it "
            f"at {size}.{line}",
            f"{static}, or compute that step with other ops.",
            label,
            is_inherent,
        )
    return FrozenAxisError(
        f"{start}: the model's code fixes it at {size}.{line}",
        f"{static}, or remove what fixes it: int(size), a loop over it, or a constant in a view.",
        label,
        is_inherent,
    )


def _takes_another_size(spec: CaptureSpec, name: str, axis: int) -> bool:
    """With the dynamic axes of the same size doubled too, since they may have to be equal."""
    size = spec.example[name].shape[axis]
    shapes = {
        key: [
            n * 2 if n == size and i in spec.dynamic.get(key, {}) else n
            for i, n in enumerate(x.shape)
        ]
        for key, x in spec.example.items()
    }
    try:
        inputs = resized(spec.example, shapes)
        with torch.no_grad():
            spec.call(spec.module.get(), as_tensors(inputs))
    except Exception:
        return False
    return True
