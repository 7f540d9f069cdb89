"""torch.export capture."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from export_model.errors import ExportError
from export_model.exporters import torch_internals
from export_model.exporters.capture import call_log, export_flags, script_parts
from export_model.exporters.capture.frozen_axes import (
    StopAtFreeze,
    explaining_a_stop,
    refuse_frozen_axes,
)
from export_model.exporters.capture.hidden_branches import Watch
from export_model.exporters.capture.rewrites import respell
from export_model.exporters.nesting import leaves
from export_model.exporters.patches import layers
from export_model.exporters.spec import CaptureSpec, LazyModule, Tensors
from export_model.exporters.tensors import as_tensors
from export_model.exporters.translations.nn import packed
from export_model.exporters.translations.tables import REPLACEMENTS, replaces

PREFIX = "module."
"""What `Positional` puts in front of every module path."""


class Positional(torch.nn.Module):
    """The model as a function of its graph's inputs, in their order."""

    def __init__(self, spec: CaptureSpec) -> None:
        super().__init__()
        self.module, self._spec = spec.module.get(), spec

    def run(self, inputs: tuple[torch.Tensor, ...]) -> Tensors:
        return self._spec.call(self.module, dict(zip(self._spec.example, inputs, strict=True)))


class _Traced(Positional):
    def __init__(self, spec: CaptureSpec, eager: Watch | None) -> None:
        super().__init__(spec)
        self.log = call_log.CallLog()
        can_catch = eager is not None and eager.has_a_catch
        self._watching = (lambda inputs: Watch(eager).over(inputs)) if can_catch else None

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        sizes: dict[str, int] = {}
        for name, tensor in zip(self._spec.example, inputs, strict=True):
            for axis, label in self._spec.dynamic.get(name, {}).items():
                if isinstance(label, str):
                    torch_internals.assume(
                        tensor.shape[axis] == sizes.setdefault(label, tensor.shape[axis])
                    )
        with (
            torch_internals.decomposing_at_once(self._spec.translations),
            _Replacing(),
            layers.arithmetic_keeps_sizes(),
            StopAtFreeze(self._spec, inputs),
            packed.recurrent_layers(),
            script_parts.interpreted(),
            self._watching(inputs) if self._watching else contextlib.nullcontext(),
            self.log.recording(self.module, dict(zip(self._spec.example, inputs, strict=True))),
        ):
            return self.log.returning(self.run(inputs))


class _Replacing(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in REPLACEMENTS and kwargs.get("out") is None:
            result = REPLACEMENTS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)


_DATA: Any = torch.Tensor.data
replaces(_DATA.__get__)(torch.Tensor.detach)  # a trace would lose the link to the tensor


@replaces(_DATA.__set__)
def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    packed.forget(tensor)
    torch_internals.set_data(tensor, value)


def watch_eager_call(spec: CaptureSpec) -> Watch:
    """What the user's code does on the example. A branch that an `except` hides is refused."""
    module, inputs, watch = spec.module.get(), as_tensors(spec.example), Watch()
    with (
        torch.no_grad(),
        export_flags.answering(spec.export_branches),
        layers.traceable_layers(module, is_users_code=True),
        script_parts.calls_noted() as scripts,
        watch.over(inputs.values()),
    ):
        spec.call(module, inputs)
    watch.calls_script = bool(scripts)
    return watch


def logged_calls(spec: CaptureSpec, inputs: Tensors) -> list[Any]:
    """The PyTorch calls of one eager run, with the same stand-ins as a trace has."""
    module, log = spec.module.get(), call_log.CallLog()
    with (
        torch.no_grad(),
        layers.traceable_layers(module, spec.is_users_code),
        log.recording(module, inputs),
    ):
        log.returning(spec.call(module, inputs))
    return log.calls


def trace(spec: CaptureSpec, eager: Watch | None = None) -> torch.export.ExportedProgram:
    """Capture the model, ready for translation. `eager` is its watched call on the same example."""
    is_users_code = spec.is_users_code
    with (
        torch_internals.sparing_other_threads(),
        export_flags.answering(spec.export_branches or not is_users_code),
        layers.traceable_layers(spec.module.get(), is_users_code),
        layers.sizes_are_ints(eager.testing_types if eager else []),
    ):
        with explaining_a_stop(spec):
            program = (
                _export_in_any_range(spec, eager)
                if is_users_code
                else _export_with_int_shadowed(spec)
            )
        refuse_frozen_axes(spec, program)
        respell(program)
        log = program.graph_module.meta.pop(call_log.KEY)
        program = torch_internals.prepare(program, spec.translations)
        program.graph_module.meta[call_log.KEY] = log
    refuse_frozen_axes(spec, program)  # a decomposition of torch's may have fixed one
    return program


def through_dynamo(spec: CaptureSpec) -> CaptureSpec:
    """The same model as plain torch ops. Dynamo reads bytecode, and so can follow numpy too."""
    inputs = as_tensors(spec.example)
    shapes: Any = torch.export.ShapesCollection()
    for name, axes in spec.dynamic.items():
        shapes[inputs[name]] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    found = []

    def export_and_call(*args: Any, **kwargs: Any) -> Any:
        given = {id(each) for _, each in leaves((args, kwargs))}
        if not given >= set(map(id, inputs.values())):
            raise ExportError("Dynamo would make a constant of an input that is a number.")
        with (
            torch_internals.sparing_other_threads(),
            export_flags.answering(export_branches=False),
            layers.traceable_layers(spec.module.get(), is_users_code=True),
            torch_internals.size_one_stays_dynamic(),
        ):
            found.append(
                torch.export.export(
                    spec.module.get(), args, kwargs, dynamic_shapes=shapes, strict=True
                ).module()
            )
        return spec.module.get()(*args, **kwargs)

    with torch.no_grad():
        spec.call(export_and_call, inputs)
    return dataclasses.replace(spec, module=LazyModule(lambda: found[0]))


def _export_with_int_shadowed(spec: CaptureSpec) -> torch.export.ExportedProgram:
    try:
        with layers.int_keeps_sizes(spec.module.get()):
            return _export_in_any_range(spec)
    except TypeError:  # the model may use `int` as a tensor's type, which the stand-in is not
        return _export_in_any_range(spec)


def _export_in_any_range(
    spec: CaptureSpec, eager: Watch | None = None
) -> torch.export.ExportedProgram:
    try:
        return _export(spec, eager, declared=True)
    except Exception as error:
        if not torch_internals.is_range_violation(error):
            raise
        return _export(spec, eager, declared=False)


def _export(spec: CaptureSpec, eager: Watch | None, declared: bool) -> torch.export.ExportedProgram:
    def hint(dim: Any) -> Any:
        keep = dim == torch.export.Dim.AUTO or (declared and not isinstance(dim, str))
        return dim if keep else torch.export.Dim.DYNAMIC if declared else torch.export.Dim.AUTO

    shapes = tuple(
        {axis: hint(dim) for axis, dim in spec.dynamic.get(name, {}).items()} or None
        for name in spec.example
    )
    inputs, traced = tuple(as_tensors(spec.example).values()), _Traced(spec, eager)
    with torch.no_grad(), torch_internals.size_one_stays_dynamic():
        program = torch.export.export(
            traced, inputs, dynamic_shapes=(shapes,) if inputs else None, strict=False
        )
    program.graph_module.meta[call_log.KEY] = traced.log
    return program
