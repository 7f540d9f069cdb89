"""The ways to capture a model, in the order in which they are tried."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from export_model.data.augmentation import resized
from export_model.errors import ExportError, InputError
from export_model.exporters import failures
from export_model.exporters.capture import guards, torchscript, tracing
from export_model.exporters.capture.export_flags import ASKING
from export_model.exporters.capture.frozen_axes import FrozenAxisError
from export_model.exporters.capture.hidden_branches import Watch
from export_model.exporters.capture.to_onnx import to_onnx
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.state import preserving
from export_model.logs import quiet_drivers, quiet_libraries

_FALSE_IN_DYNAMO = {"is_in_onnx_export", "is_scripting", "is_tracing"}


@dataclass
class Captured:
    model: ir.Model
    guards: guards.Guards
    traced: CaptureSpec | None
    """What torch.export was given. None if TorchScript's exporter made the graph."""
    note: str | None = None


@contextlib.contextmanager
def _quiet_and_undone(spec: CaptureSpec) -> Iterator[None]:
    """torch prints whole graphs when it fails, which only -v shows."""
    with quiet_libraries(printing=False), preserving.preserved(spec.module.get()):
        yield


def _watched(spec: CaptureSpec) -> Watch:
    try:
        with _quiet_and_undone(spec), preserving.weights_preserved(spec.module.get()):
            return tracing.watch_eager_call(spec)
    except ExportError:
        raise
    except Exception as error:
        raise failures.explain(error, None) from error


def traced(spec: CaptureSpec) -> torch.export.ExportedProgram:
    eager = _watched(spec) if spec.is_users_code else None
    with _quiet_and_undone(spec):
        return tracing.trace(spec, eager)


def capture(spec: CaptureSpec) -> Captured:
    """If no way works, the error is that of the first."""
    if (script := torchscript.whole_script(spec.module.get())) is not None:
        return _by_torchscript(spec, script)
    try:
        captured = _by_torch_export(spec)
    except ExportError as error:
        could_differ = not isinstance(error, InputError) or (
            isinstance(error, FrozenAxisError) and not error.is_inherent
        )
        if spec.is_users_code and could_differ and (found := _by_other_ways(spec, error)):
            return found
        raise
    if _holds_only_at_size_one(captured.guards) and (larger := _without_size_one(spec)):
        with contextlib.suppress(ExportError):
            return _by_torch_export(larger)
    return captured


def _holds_only_at_size_one(found: guards.Guards) -> bool:
    """Whether an op of PyTorch's, and not the model's own code, took its path for a size of 1."""
    pinning = {text for text in found.conditions if re.fullmatch(r"\w+ == 1", text)}
    return bool(pinning) and pinning.isdisjoint(found.branches)


def _by_other_ways(spec: CaptureSpec, error: ExportError) -> Captured | None:
    if (larger := _without_size_one(spec)) is not None:
        with contextlib.suppress(ExportError):
            return _by_torch_export(larger)
    seen = _watched(spec)
    asked = sorted(filter(ASKING.fullmatch, seen.names))
    if seen.calls_script or torchscript.holds_script(spec.module.get()):
        return _by_compiling(spec, error, is_same="is_scripting" not in asked)
    # Dynamo takes its own side of these branches, and drops a write through `.data`.
    hides = set(asked) - _FALSE_IN_DYNAMO or seen.computes_in_a_try or seen.uses_data
    if not hides and not isinstance(error, failures.UntranslatedError):
        with contextlib.suppress(ExportError):
            return _by_dynamo(spec)
    if asked and seen.reads_values:
        raise InputError(
            f"{error.cause}\nThe branch under {asked[0]}() is not taken in its place: what it "
            "skips reads the inputs' values, so it may give other results.",
            "Make one path that both runs and exports, with torch.where or torch.cond.",
        ) from error
    if asked:
        note = (
            f"The model's ordinary path could not be captured, so its branch under {asked[0]}() "
            "was. It is checked against the ordinary path."
        )
        with contextlib.suppress(ExportError):
            found = _by_torch_export(dataclasses.replace(spec, export_branches=True))
            return dataclasses.replace(found, note=note)
    return None


def _by_torch_export(spec: CaptureSpec, plain: CaptureSpec | None = None) -> Captured:
    """`plain` is an equal model to trace in its place."""
    program = None
    try:
        program = traced(plain or spec)
        with quiet_libraries(printing=False):
            model = to_onnx(spec, program)
    except ExportError:
        raise
    except Exception as error:
        raise failures.explain(error, program) from error
    found = guards.guards_of(spec, program)
    if plain is not None:  # it no longer shows which of them the model's own code tested
        found = guards.Guards(found.conditions, branches=found.conditions)
    return Captured(model, found, plain or spec)


def _by_dynamo(spec: CaptureSpec) -> Captured:
    try:
        with _quiet_and_undone(spec), preserving.weights_preserved(spec.module.get()):
            plain = tracing.through_dynamo(spec)
    except ExportError:
        raise
    except Exception as error:
        raise failures.explain(error, None) from error
    return _by_torch_export(spec, plain)


def _by_compiling(spec: CaptureSpec, error: ExportError, is_same: bool) -> Captured:
    """For scripted parts with loops or branches. `is_same` if a script would compute the same."""
    module = spec.module.get()
    if is_same and not spec.translations:  # TorchScript's exporter would not use them
        with contextlib.suppress(Exception):  # the compiler raises many kinds
            with _quiet_and_undone(spec):
                script = torch.jit.script(module)
            return _by_torchscript(spec, script)
    raise InputError(
        f"{error.cause}\nThe model is partly TorchScript, whose loops and branches are kept only "
        "if all of it can be scripted.",
        f"Script the whole module with torch.jit.script, and export that. Or: {error.remedy}",
    ) from error


def _by_torchscript(spec: CaptureSpec, script: Any) -> Captured:
    try:
        with _quiet_and_undone(spec), quiet_drivers():
            model = torchscript.capture(spec, script)
    except ExportError:
        raise
    except Exception as error:
        raise failures.explain_torchscript(error) from error
    note = "The model holds TorchScript, so TorchScript's exporter translated it."
    return Captured(model, guards.Guards(), None, note)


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
