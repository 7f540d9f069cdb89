"""Tracing a module with torch.export, with our model patches and decompositions in place."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from export_model.errors import ExportError
from export_model.exporters import torch_internals
from export_model.exporters.capture import call_log, script_interpreter, specialization
from export_model.exporters.capture.export_flags import flags_set_for_libraries, patched_flags
from export_model.exporters.capture.hidden_branches import CallMonitor
from export_model.exporters.capture.rewrites import rewrite_program
from export_model.exporters.patches import builtin_functions, layers
from export_model.exporters.quantized.as_floats import QuantizedAsFloats, patched_quantized_layers
from export_model.exporters.quantized.constants import fold_quantizers
from export_model.exporters.spec import CaptureSpec, LazyModule, Tensors
from export_model.exporters.torch_internals import export_patches, translating
from export_model.exporters.translations.nn import packed
from export_model.exporters.translations.tables import REPLACEMENTS, replaces
from export_model.inference.pytree import leaves
from export_model.inference.tensors import as_tensors

logger = logging.getLogger(__name__)
PREFIX = "module."
"""What the traced wrapper puts in front of every module path."""


class _TracedWrapper(torch.nn.Module):
    """The model as a function of its graph's inputs, in their order."""

    def __init__(self, spec: CaptureSpec, eager: CallMonitor | None) -> None:
        super().__init__()
        self.module, self._spec, self._eager = spec.module.get(), spec, eager
        self.log = call_log.CallLog()

    def _quantized_as_floats(self) -> contextlib.AbstractContextManager[object]:
        return QuantizedAsFloats() if self._spec.is_users_code else contextlib.nullcontext()

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        named = dict(zip(self._spec.example, inputs, strict=True))
        sizes: dict[str, int] = {}
        for name, tensor in named.items():
            for axis, label in self._spec.dynamic.get(name, {}).items():
                if isinstance(label, str):
                    size = tensor.shape[axis]
                    torch_internals.assume(size == sizes.setdefault(label, size))
        torch_internals.share_symbols(inputs)
        can_catch = self._eager is not None and self._eager.can_catch
        with (
            translating.decomposing_while_tracing(self._spec.translations),
            _ApplyReplacements(),
            self._quantized_as_floats(),
            builtin_functions.symbolic_math(),
            specialization.StopAtSpecialization(self._spec, named),
            packed.patched_recurrent_layers(),
            script_interpreter.interpreting(),
            CallMonitor(self._eager).monitoring(inputs) if can_catch else contextlib.nullcontext(),
            self.log.recording(self.module, named),
        ):
            return self.log.record_outputs(self._spec.call(self.module, named))


class _ApplyReplacements(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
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
    packed.forget_padded_form(tensor)
    torch_internals.set_data(tensor, value)


def monitor_eager_call(spec: CaptureSpec) -> CallMonitor:
    """Run the user's code on the example, and refuse a branch that an `except` hides."""
    module, inputs, monitor = spec.module.get(), as_tensors(spec.example), CallMonitor()
    with (
        torch.no_grad(),
        patched_flags(spec.export_branches),
        layers.patched_layers(module, is_users_code=True),
        script_interpreter.recording_calls() as scripts,
        monitor.monitoring(inputs.values()),
    ):
        spec.call(module, inputs)
    monitor.calls_script = bool(scripts)
    return monitor


def log_eager_calls(spec: CaptureSpec, inputs: Tensors) -> list[Any]:
    """Return the PyTorch calls of one eager run, with the same model patches as a trace has."""
    module, log = spec.module.get(), call_log.CallLog()
    with (
        torch.no_grad(),
        flags_set_for_libraries(),
        layers.patched_layers(module, spec.is_users_code),
        patched_quantized_layers(module),
        torch_internals.without_distribution_checks(),
        QuantizedAsFloats(),
        log.recording(module, inputs),
    ):
        log.record_outputs(spec.call(module, inputs))
    return log.calls


def trace(spec: CaptureSpec, eager: CallMonitor | None) -> ExportedProgram:
    """Return a program that is ready to translate. `eager` monitored a call on the same example."""
    with (
        export_patches.thread_local_tracing(),
        patched_flags(spec.export_branches or not spec.is_users_code),
        layers.patched_layers(spec.module.get(), spec.is_users_code),
        patched_quantized_layers(spec.module.get()),
        torch_internals.without_distribution_checks(),
        builtin_functions.symbolic_isinstance(eager.isinstance_namespaces if eager else []),
    ):
        with specialization.explaining_specialization(spec):
            program = _export(spec, eager) if spec.is_users_code else _export_library_model(spec)
        specialization.refuse_specialized_axes(spec, program)
        rewrite_program(program)
        log = program.graph_module.meta.pop(call_log.KEY)
        program = translating.prepare(program, spec.translations)
        program.graph_module.meta[call_log.KEY] = log
    if spec.is_users_code:  # a library's graph is cached, and so must hold no weights
        fold_quantizers(program)
    specialization.refuse_specialized_axes(spec, program)  # decomposing may specialize too
    return program


def through_dynamo(spec: CaptureSpec) -> CaptureSpec:
    """Return the same model as plain torch ops. Dynamo reads bytecode, so it follows numpy too."""
    module, inputs = spec.module.get(), as_tensors(spec.example)
    shapes: Any = torch.export.ShapesCollection()
    for name, axes in spec.dynamic.items():
        shapes[inputs[name]] = dict.fromkeys(axes, Dim.AUTO)
    graph_modules = []

    def export_and_call(*args: object, **kwargs: object) -> object:
        passed = {id(leaf) for _, leaf in leaves((args, kwargs))}
        if not passed >= set(map(id, inputs.values())):
            raise ExportError("Dynamo would make a constant of an input that is a number.")
        with (
            export_patches.thread_local_tracing(),
            patched_flags(export_branches=False),
            layers.patched_layers(module, is_users_code=True),
            torch_internals.size_one_stays_dynamic(),
        ):
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=True)
            graph_modules.append(program.module())
        return module(*args, **kwargs)

    with torch.no_grad():
        spec.call(export_and_call, inputs)
    return dataclasses.replace(spec, module=LazyModule(lambda: graph_modules[0]))


def _export_library_model(spec: CaptureSpec) -> ExportedProgram:
    try:
        with builtin_functions.symbolic_int_and_len(spec.module.get()):
            return _export(spec, None)
    except TypeError:  # the model may use `int` as a tensor's type, which the patch is not
        logger.debug("Tracing again, with the built-in `int` and `len`", exc_info=True)
        return _export(spec, None)


def _export(spec: CaptureSpec, eager: CallMonitor | None) -> ExportedProgram:
    """Trace over the declared ranges of the axes or, failing that, let torch narrow them."""
    try:
        return _export_with(spec, eager, lambda dim: Dim.DYNAMIC if isinstance(dim, str) else dim)
    except Exception as error:
        if not torch_internals.is_range_violation(error):
            raise
        logger.debug("Tracing again, with Dim.AUTO for each dynamic axis: %s", error)
        return _export_with(spec, eager, lambda dim: Dim.AUTO)


def _export_with(
    spec: CaptureSpec, eager: CallMonitor | None, as_dim: Callable[[object], object]
) -> ExportedProgram:
    shapes = tuple(
        {axis: as_dim(dim) for axis, dim in spec.dynamic.get(name, {}).items()} or None
        for name in spec.example
    )
    inputs, wrapper = tuple(as_tensors(spec.example).values()), _TracedWrapper(spec, eager)
    with torch.no_grad(), torch_internals.size_one_stays_dynamic():
        program = torch.export.export(
            wrapper, inputs, dynamic_shapes=(shapes,) if inputs else None, strict=False
        )
    program.graph_module.meta[call_log.KEY] = wrapper.log
    return program
