"""The ways to capture a model, in the order in which they are tried."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass

import onnx_ir as ir
import torch

from export_model.errors import ExportError, InputError
from export_model.exporters import failures, guards, state, torchscript, tracing
from export_model.exporters.frozen_axes import FrozenAxisError
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.to_onnx import to_onnx
from export_model.logs import quiet_drivers, quiet_libraries
from export_model.samples.varying import resized


@dataclass
class Captured:
    model: ir.Model
    conditions: list[str]
    traced: CaptureSpec | None
    """What torch.export was given. None if TorchScript's exporter made the graph."""
    note: str | None = None


def traced(spec: CaptureSpec) -> torch.export.ExportedProgram:
    """torch prints whole graphs when it fails, which only -v shows."""
    with state.preserved(spec.module.get()), quiet_libraries(printing=False):
        return tracing.trace(spec)


def capture(spec: CaptureSpec) -> Captured:
    """If no way works, the error is that of the first."""
    if torchscript.holds_script(spec.module.get()):
        return _by_torchscript(spec, "The model holds TorchScript")
    try:
        return _by_torch_export(spec)
    except ExportError as error:
        could_differ = not isinstance(error, InputError) or (
            isinstance(error, FrozenAxisError) and not error.is_inherent
        )
        if spec.architecture is None and could_differ and (found := _by_other_ways(spec, error)):
            return found
        raise


def _by_other_ways(spec: CaptureSpec, error: ExportError) -> Captured | None:
    if (larger := _without_size_one(spec)) is not None:
        with contextlib.suppress(ExportError):
            return _by_torch_export(larger)
    if not isinstance(error, failures.UntranslatedError):
        with contextlib.suppress(Exception):
            with state.preserved(spec.module.get()), quiet_libraries(printing=False):
                plain = tracing.through_dynamo(spec)
            return _by_torch_export(plain)
    if spec.translations:  # TorchScript's exporter would not use them
        return None
    with contextlib.suppress(ExportError):
        return _by_torchscript(spec, error.cause.splitlines()[0].rstrip("."))
    return None


def _by_torch_export(spec: CaptureSpec) -> Captured:
    program = None
    try:
        program = traced(spec)
        with quiet_libraries(printing=False):
            model = to_onnx(spec, program)
    except Exception as error:
        raise failures.explain(error, program) from error
    return Captured(model, guards.conditions(spec, program), spec)


def _by_torchscript(spec: CaptureSpec, why: str) -> Captured:
    try:
        with state.preserved(spec.module.get()), quiet_libraries(printing=False), quiet_drivers():
            model = torchscript.capture(spec)
    except Exception as error:
        raise failures.explain_torchscript(error) from error
    note = (
        f"{why}. So TorchScript's exporter captured it, which records no condition on sizes: only "
        "those that were tried are known to hold."
    )
    return Captured(model, [], None, note)


def _without_size_one(spec: CaptureSpec) -> CaptureSpec | None:
    """Much of PyTorch takes a path of its own at size 1. None if no dynamic axis has that size."""
    shapes = {
        name: tuple(
            2 if size == 1 and axis in spec.dynamic.get(name, {}) else size
            for axis, size in enumerate(array.shape)
        )
        for name, array in spec.example.items()
    }
    if all(shapes[name] == array.shape for name, array in spec.example.items()):
        return None
    return dataclasses.replace(spec, example=resized(spec.example, shapes))
