"""Refusing a dynamic axis that tracing specialized to one size, and saying what fixed it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from export_model.data.augmentation import resized
from export_model.errors import InputError
from export_model.exporters import failures, torch_internals
from export_model.exporters.spec import CaptureSpec, Tensors, label_of, shapes_with
from export_model.inference.tensors import as_tensors

logger = logging.getLogger(__name__)


class SpecializedAxisError(InputError):
    """Tracing specialized an axis. `is_inherent` means that eager mode takes no other size."""

    def __init__(self, cause: str, remedy: str, label: str, is_inherent: bool) -> None:
        super().__init__(cause, remedy)
        self.label, self.is_inherent = label, is_inherent


class _StopTracingError(Exception):
    """Ends a trace early. Its arguments are those of `_axis_error`, after the spec."""


class StopAtSpecialization(torch.overrides.TorchFunctionMode):
    """Ends a trace once an axis that must be dynamic is a constant, and names the op at fault."""

    def __init__(self, spec: CaptureSpec, inputs: Tensors) -> None:
        super().__init__()
        # Of the axes that share a name, the first input's is kept.
        self._axes = {
            dim if isinstance(dim, str) else (name, axis): (name, axis, tensor.shape[axis])
            for name, tensor in reversed(inputs.items())
            for axis, dim in spec.dynamic.get(name, {}).items()
            if dim != Dim.AUTO
        }

    def _check(self, op: str | None) -> None:
        for name, axis, size in self._axes.values():
            if _is_constant(size):
                raise _StopTracingError(name, axis, op, torch_internals.specializing_line(size))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        self._check(None)
        result = func(*args, **kwargs or {})
        self._check(getattr(func, "__name__", str(func)))
        return result


@contextlib.contextmanager
def explaining_specialization(spec: CaptureSpec) -> Iterator[None]:
    """Raise `SpecializedAxisError` if `StopAtSpecialization` ends a trace."""
    try:
        yield
    except _StopTracingError as error:
        name, axis, op, line = error.args
        if op is not None and not failures.names_our_file(line):  # that line is torch's own
            line = failures.error_location(error) or line
        raise _axis_error(spec, name, axis, op, line) from None


def _is_constant(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or size.node.expr.is_number


def fake_inputs(program: ExportedProgram) -> list[torch.Tensor]:
    """Return the fake tensors that stand for the user's inputs."""
    names = set(program.graph_signature.user_inputs)
    return [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in names]


def refuse_specialized_axes(spec: CaptureSpec, program: ExportedProgram) -> None:
    """Raise `SpecializedAxisError` if an axis that must be dynamic is a constant in the program."""
    for name, value in zip(spec.example, fake_inputs(program), strict=True):
        for axis, dim in spec.dynamic.get(name, {}).items():
            if _is_constant(value.shape[axis]) and dim != Dim.AUTO:
                line = torch_internals.specializing_line(value.shape[axis])
                raise _axis_error(spec, name, axis, None, line)


def _axis_error(spec: CaptureSpec, name: str, axis: int, op: str | None, line: str) -> InputError:
    label, size = label_of(spec.dynamic[name][axis]) or str(axis), spec.example[name].shape[axis]
    static = f"Make it static (--shape {label}={size}, or leave it out of dynamic_shapes)"
    is_inherent = not _runs_at_double_size(spec, size)
    if failures.names_our_file(line) and not is_inherent:
        culprit = "the model takes other sizes, but export-model"
        remedy = f"Please report this bug. {static}."
    elif op is not None and not is_inherent:
        culprit = f"the model takes other sizes, but capturing PyTorch's {op}()"
        remedy = f"{static}, or compute that step with other ops."
    else:
        culprit = "the model's code"
        remedy = (
            f"{static}, or remove what fixes it: int(size), a loop over it, or a constant in a "
            "view."
        )
    cause = f"Axis '{label}' of input '{name}' cannot be dynamic: {culprit} fixes it at {size}."
    return SpecializedAxisError(cause + line, remedy, label, is_inherent)


def _runs_at_double_size(spec: CaptureSpec, size: int) -> bool:
    """Run the model with every dynamic axis of this size doubled, as they may have to be equal."""
    shapes = shapes_with(spec.example, spec.dynamic, lambda _, old: old * 2 if old == size else old)
    try:
        with torch.no_grad():
            spec.call(spec.module.get(), as_tensors(resized(spec.example, shapes)))
    except Exception as error:
        logger.debug("The model itself fails at the shapes %s: %s", shapes, error)
        return False
    return True
