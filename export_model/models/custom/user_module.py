"""Making a `CaptureSpec` from the user's own module and its example arguments."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import torch

from export_model.data.corpus import extract_corpus
from export_model.data.dataset import Dataset
from export_model.errors import InputError
from export_model.exporters import failures
from export_model.exporters.patches.detectors import set_pooling_scales
from export_model.exporters.quantized.observers import freeze_observers
from export_model.exporters.spec import CaptureSpec, DynamicAxes, LazyModule, Tensors
from export_model.exporters.state.detection import refuse_state
from export_model.exporters.state.draws import refuse_draws
from export_model.exporters.state.preserving import WeightWrites, apply_weight_updates
from export_model.exporters.state.snapshot import Snapshot
from export_model.exporters.translations.tables import Table
from export_model.inference.tensors import as_real, as_tensors
from export_model.kinds import Request
from export_model.logs import quiet_libraries
from export_model.models.custom import dynamic_shapes, upcasting
from export_model.models.custom.interface import Interface
from export_model.report import Port
from export_model.shapes import input_checks
from export_model.shapes.arrays import Arrays

logger = logging.getLogger(__name__)


def specify(
    model: object,
    args: object,
    kwargs: Mapping[str, object] | None,
    shapes: Any,
    request: Request,
    translations: object = None,
    undo: contextlib.ExitStack | None = None,
) -> CaptureSpec:
    """Check the module and describe its export. `shapes` is torch.export's `dynamic_shapes`.

    The module is put in eval mode and in fp32, and `undo` gets the steps that put it back.
    """
    undo = undo or contextlib.ExitStack()
    module = _as_module(model)
    _refuse_unusable_weights(module)
    _set_eval_mode(module, undo)
    freeze_observers(module, undo)
    args, kwargs = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
    signature = _signature(module)
    given = _named_arguments(signature, args, kwargs)
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    axes = dynamic_shapes.dynamic_axes(given, dynamic_shapes.by_argument(shapes, signature, given))
    interface = Interface(given, len(args), varying=axes)
    is_16_bit = upcasting.upcast_if_16_bit(module, interface.inputs, undo)
    example = {
        name: as_real(upcasting.upcast(tensor) if is_16_bit else tensor).numpy(force=True).copy()
        for name, tensor in interface.inputs.items()
    }
    dynamic = {interface.names[path]: dims for path, dims in axes.items()}
    example, dynamic = dynamic_shapes.fix_axes(example, dynamic, request)

    def call(model: torch.nn.Module, inputs: Tensors) -> Tensors:
        with upcasting.computing_in_fp32(is_16_bit):
            return interface.call(model, inputs)

    def call_eagerly(inputs: Tensors) -> Tensors:
        try:
            with quiet_libraries(printing=False):
                return call(module, inputs)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise failures.eager_error(error, "the example") from error

    dataset = _dataset(example, dynamic, request)
    by_overload = _translations_by_overload(translations or {})
    set_pooling_scales(module, lambda: call_eagerly(as_tensors(example)), undo)
    refuse_draws(module, call_eagerly, example)
    if refuse_state(module, call_eagerly, example, dynamic_shapes.at_other_sizes(example, dynamic)):
        apply_weight_updates(module, lambda: call_eagerly(as_tensors(example)), undo)
    return CaptureSpec(
        getattr(module, "original_name", type(module).__name__),
        request.kind,
        LazyModule(lambda: module),
        call,
        example,
        dynamic,
        dataset,
        axis_rules=dynamic_shapes.declared_ranges(dynamic),
        is_users_code=True,
        translations=by_overload,
    )


def _dataset(example: Arrays, dynamic: DynamicAxes, request: Request) -> Dataset:
    """Return the user's samples or, if there are none, the example alone."""
    given, corpus = extract_corpus(request.samples)
    if corpus:
        raise InputError(
            f"--inputs has {' and '.join(corpus.by_modality())}, but how your own model turns them "
            "into tensors is not known here.",
            "Give its tensors, as FILE.npz.",
        )
    shapes, ports = {name: array.shape for name, array in example.items()}, []
    for name, shape in shapes.items():
        dims = [None if axis in dynamic.get(name, {}) else size for axis, size in enumerate(shape)]
        ports.append(Port(name, example[name].dtype.name, [*dims]))
    samples = input_checks.load_samples(given or [example], ports)
    if not given:
        samples[0].label = "the example"
    return Dataset(samples, input_checks.calibration_split(samples), shapes)


class _ScriptFunction(torch.nn.Module):
    def __init__(self, function: torch.jit.ScriptFunction[Any, object]) -> None:
        super().__init__()
        self.function, self.original_name = function, function.name

    def forward(self, *inputs: object) -> object:
        return self.function(*inputs)


def _as_module(model: object) -> torch.nn.Module:
    """Return a module for anything that `torch.onnx.export` takes."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, torch.jit.ScriptFunction):
        return _ScriptFunction(model)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The model is a {type(model).__name__}.", "Give a torch.nn.Module.")
    return model


def _refuse_unusable_weights(module: torch.nn.Module) -> None:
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


def _set_eval_mode(module: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """Switch to eval mode. A layer's own `train` may change more than a flag, as a LoRA's does."""
    # A frozen script module has no modes, and an exported program cannot change its own.
    modes = {layer: layer.training for layer in module.modules() if hasattr(layer, "training")}
    if not any(modes.values()):
        return
    before, writes = Snapshot(module), WeightWrites(module)

    def restore() -> None:
        for layer, training in modes.items():  # parents come first
            if layer.training != training:
                with contextlib.suppress(NotImplementedError):
                    layer.train(training)
        for layer, training in modes.items():
            layer.training = training
        before.restore()  # merging and unmerging need not cancel exactly
        writes.restore()

    undo.callback(restore)
    try:
        with writes:
            module.eval()
    except NotImplementedError as error:
        logger.debug("The module stays in its own mode: %s", error)
    before.forget_unchanged()


def _signature(module: torch.nn.Module) -> inspect.Signature:
    if not isinstance(module.forward, torch.ScriptMethod):
        return inspect.signature(module.forward)
    parameters = []
    for argument in module.forward.schema.arguments[1:]:
        name = argument.name.replace(".", "_")
        default = argument.default_value if argument.has_default_value() else Parameter.empty
        parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)


def _named_arguments(
    signature: inspect.Signature, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, object]:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"The example arguments do not fit forward{signature}: {error}.",
            "Give them as a tuple, in the order that forward takes them.",
        ) from error
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    names = [arg.name for arg in signature.parameters.values() if arg.kind in positional]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _translations_by_overload(translations: object) -> Table:
    """Check the user's translations. An op's bare name stands for all of its overloads."""
    remedy = "Give a dict such as {torch.ops.aten.erfinv.default: function}."
    if not isinstance(translations, Mapping):
        raise InputError(f"translations is a {type(translations).__name__}.", remedy)
    table: Table = {}
    for key, function in translations.items():
        op: Any = getattr(key, "_opoverload", key)  # what torch.library.custom_op returns
        is_op = hasattr(op, "overloads") or hasattr(op, "overloadpacket")
        if not is_op or not callable(function):
            raise InputError(f"translations has {op!r}: {function!r}.", remedy)
        if hasattr(op, "overloadpacket"):
            table[op] = function
        else:
            table |= {getattr(op, overload): function for overload in op.overloads()}
    return table
