"""The strategies for capturing a model, and the order in which they are tried.

A model that is TorchScript throughout goes to TorchScript's exporter, and any other to non-strict
torch.export. If that fails on the user's own code, these are tried in turn:

1. the same, on an example in which no dynamic axis has size 1;
2. the same, with each `Dim.AUTO` axis of size 1 fixed, as one that is broadcast must be;
3. for a model that is partly TorchScript, scripting all of it;
4. strict torch.export, which reads bytecode with Dynamo;
5. the model's own export branches, such as `if torch.onnx.is_in_onnx_export():`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch.export import Dim

from export_model.data.augmentation import resized
from export_model.errors import ExportError, InputError
from export_model.exporters import failures
from export_model.exporters.capture import torchscript, tracing
from export_model.exporters.capture.export_flags import FLAG_FUNCTION
from export_model.exporters.capture.guards import Guards, guards_of
from export_model.exporters.capture.hidden_branches import CallMonitor
from export_model.exporters.capture.specialization import SpecializedAxisError
from export_model.exporters.capture.to_onnx import to_onnx
from export_model.exporters.spec import CaptureSpec, shapes_with
from export_model.exporters.state.preserving import preserved
from export_model.graph import query as q
from export_model.logs import quiet_drivers, quiet_libraries
from export_model.report.notes import add_note

logger = logging.getLogger(__name__)
_FALSE_IN_DYNAMO = {"is_in_onnx_export", "is_scripting", "is_tracing"}


class CaptureResult(NamedTuple):
    model: ir.Model
    guards: Guards
    traced_spec: CaptureSpec | None
    """What torch.export was given. It is None if TorchScript's exporter made the graph."""


def capture(spec: CaptureSpec) -> CaptureResult:
    """Capture with the first strategy that works. If none does, raise the error of the first."""
    script = torchscript.whole_script(spec.module.get())
    if script is not None:
        return _with_torchscript(spec, script)
    try:
        result = _with_torch_export(spec)
    except ExportError as error:
        is_specialized = isinstance(error, SpecializedAxisError) and not error.is_inherent
        if not spec.is_users_code or (isinstance(error, InputError) and not is_specialized):
            raise
        logger.debug("Non-strict torch.export failed", exc_info=True)
        fallback = (
            _with_larger_example(spec)
            or _with_size_one_fixed(spec)
            or _with_other_strategies(spec, error)
        )
        if fallback is None:
            raise
        return fallback
    size_one = {guard for guard in result.guards.conditions if re.fullmatch(r"\w+ == 1", guard)}
    if size_one and size_one.isdisjoint(result.guards.branches):
        logger.debug("A PyTorch op, not the model's code, assumed %s", sorted(size_one))
        larger = _with_larger_example(spec)
        # `squeeze` drops an axis only at size 1, so that graph could be wrong on the example.
        if larger is not None and _output_ranks(larger.model) == _output_ranks(result.model):
            return larger
    return result


def _output_ranks(model: ir.Model) -> list[int | None]:
    return [q.rank(output) for output in model.graph.outputs]


def export_program(spec: CaptureSpec) -> torch.export.ExportedProgram:
    """Trace with non-strict torch.export. The user's own code is first monitored in eager mode."""
    eager = _monitor_eager_call(spec) if spec.is_users_code else None
    with _calling_model(spec):
        return tracing.trace(spec, eager)


@contextlib.contextmanager
def _calling_model(
    spec: CaptureSpec,
    explain: Callable[[Exception], ExportError] = failures.capture_error,
    writes_weights: bool = False,
) -> Iterator[None]:
    """Explain failures, restore the module afterwards, and hide the graphs that torch prints."""
    with (
        failures.explained_by(explain),
        quiet_libraries(printing=False),
        preserved(spec.module.get(), weights=writes_weights),
    ):
        yield


def _monitor_eager_call(spec: CaptureSpec) -> CallMonitor:
    with _calling_model(spec, writes_weights=True):
        return tracing.monitor_eager_call(spec)


def _attempt(description: str, strategy: Callable[[], CaptureResult]) -> CaptureResult | None:
    """Run a fallback strategy. If it fails, log its exception and return None."""
    logger.debug("Capturing %s", description)
    try:
        return strategy()
    except ExportError:
        logger.debug("Capturing %s failed", description, exc_info=True)
        return None


def _with_larger_example(spec: CaptureSpec) -> CaptureResult | None:
    """Trace with size 2 for each dynamic axis of size 1, at which many ops take a special path."""
    shapes = shapes_with(spec.example, spec.dynamic, lambda _, size: 2 if size == 1 else size)
    if all(shapes[name] == array.shape for name, array in spec.example.items()):
        return None
    larger = dataclasses.replace(spec, example=resized(spec.example, shapes))
    result = _attempt("with no dynamic axis of size 1", lambda: _with_torch_export(larger))
    return result if result is not None and _takes_example(result.model, spec) else None


def _takes_example(model: ir.Model, spec: CaptureSpec) -> bool:
    """A trace may have fixed an enlarged axis, or tied it to one that it was broadcast to."""
    sizes: dict[q.Dim, int] = {}
    return all(
        size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size))
        for value in model.graph.inputs
        for dim, size in zip(q.dims(value) or (), spec.example[q.name_of(value)].shape, strict=True)
    )


def _with_size_one_fixed(spec: CaptureSpec) -> CaptureResult | None:
    ones = [
        (name, axis)
        for name, axes in spec.dynamic.items()
        for axis, dim in axes.items()
        if dim == Dim.AUTO and spec.example[name].shape[axis] == 1
    ]
    if not ones:
        return None
    dynamic = {
        name: {axis: dim for axis, dim in axes.items() if (name, axis) not in ones}
        for name, axes in spec.dynamic.items()
    }
    fixed = dataclasses.replace(spec, dynamic=dynamic)
    result = _attempt("with its Dim.AUTO axes of size 1 fixed", lambda: _with_torch_export(fixed))
    if result is not None:
        listed = ", ".join(f"axis {axis} of '{name}'" for name, axis in ones)
        add_note(
            f"The model could be captured only with these Dim.AUTO axes fixed at 1: {listed}. "
            "To keep one dynamic, make it larger in the example."
        )
    return result


def _with_other_strategies(spec: CaptureSpec, error: ExportError) -> CaptureResult | None:
    eager = _monitor_eager_call(spec)
    flags = sorted(filter(FLAG_FUNCTION.fullmatch, eager.names))
    if eager.calls_script or torchscript.holds_script(spec.module.get()):
        return _by_scripting(spec, error, script_is_equal="is_scripting" not in flags)
    # Dynamo takes its own side of these branches, and drops a write through `.data`.
    if set(flags) - _FALSE_IN_DYNAMO or eager.computes_in_a_try or eager.uses_data:
        logger.debug("Dynamo is not tried, since it could drop a step of this model")
    elif not isinstance(error, failures.UntranslatedError):
        result = _attempt("with Dynamo", lambda: _with_dynamo(spec))
        if result is not None:
            return result
    if not flags:
        return None
    if eager.reads_values:
        raise InputError(
            f"{error.cause}\nThe branch under {flags[0]}() is not taken in its place: what it "
            "skips reads the inputs' values, so it may give other results.",
            "Make one path that both runs and exports, with torch.where or torch.cond.",
        ) from error
    exporting = dataclasses.replace(spec, export_branches=True)
    result = _attempt(f"the branch under {flags[0]}()", lambda: _with_torch_export(exporting))
    if result is not None:
        add_note(
            f"The model's ordinary path could not be captured, so its branch under {flags[0]}() "
            "was. It is checked against the ordinary path."
        )
    return result


def _with_torch_export(spec: CaptureSpec, equivalent: CaptureSpec | None = None) -> CaptureResult:
    """Trace the model, or an `equivalent` one in its place, and translate the program."""
    program = export_program(equivalent or spec)
    with (
        failures.explained_by(lambda error: failures.translation_error(error, program)),
        quiet_libraries(printing=False),
    ):
        model = to_onnx(spec, program)
    guards = guards_of(spec, program)
    if equivalent is not None:  # it no longer shows which guards the model's own code tested
        guards = Guards(guards.conditions, branches=guards.conditions)
    return CaptureResult(model, guards, equivalent or spec)


def _with_dynamo(spec: CaptureSpec) -> CaptureResult:
    with _calling_model(spec, writes_weights=True):
        equivalent = tracing.through_dynamo(spec)
    return _with_torch_export(spec, equivalent)


def _by_scripting(spec: CaptureSpec, error: ExportError, script_is_equal: bool) -> CaptureResult:
    """Script the whole module, which keeps the loops and branches of its scripted parts."""

    def script_and_capture() -> CaptureResult:
        with _calling_model(spec, failures.torchscript_error):
            script = torch.jit.script(spec.module.get())
        return _with_torchscript(spec, script)

    # TorchScript's exporter would not use the user's translations.
    if script_is_equal and not spec.translations:
        result = _attempt("with torch.jit.script", script_and_capture)
        if result is not None:
            return result
    raise InputError(
        f"{error.cause}\nThe model is partly TorchScript, whose loops and branches are kept only "
        "if all of it can be scripted.",
        f"Script the whole module with torch.jit.script, and export that. Or: {error.remedy}",
    ) from error


def _with_torchscript(spec: CaptureSpec, script: torchscript.Script) -> CaptureResult:
    with _calling_model(spec, failures.torchscript_error), quiet_drivers():
        model = torchscript.capture(spec, script)
    add_note("The model holds TorchScript, so TorchScript's exporter translated it.")
    return CaptureResult(model, Guards(), None)
