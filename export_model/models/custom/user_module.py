"""The user's own module, with example arguments."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from export_model.data.corpus import separate
from export_model.data.dataset import Dataset
from export_model.errors import InputError, first_line
from export_model.exporters import failures
from export_model.exporters.spec import CaptureSpec, LazyModule, Tensors
from export_model.exporters.state.detection import refuse_state
from export_model.exporters.state.preserving import WeightWrites, settle_weights
from export_model.exporters.state.snapshot import Snapshot
from export_model.exporters.tensors import as_real, as_tensors
from export_model.kinds import Request
from export_model.models.custom import dynamic_shapes
from export_model.models.custom.interface import Interface
from export_model.models.custom.upcasting import Widening, refuse_unusable_weights, widened
from export_model.report import Port
from export_model.shapes import input_checks


def specify(
    module: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    shapes: Any,
    request: Request,
    translations: Mapping[Any, Any] | None = None,
    undo: contextlib.ExitStack | None = None,
) -> CaptureSpec:
    """The module is put in eval mode and in fp32. `undo` gets the steps that put it back."""
    undo = undo or contextlib.ExitStack()
    module = _as_module(module)
    refuse_unusable_weights(module)
    _evaluate(module, undo)
    args, kwargs = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
    signature = _signature(module)
    given = _named_arguments(signature, args, kwargs)
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    axes = dynamic_shapes.dynamic_axes(given, dynamic_shapes.by_argument(shapes, signature, given))
    interface = Interface(given, len(args), varying=axes)
    widening = Widening(module, list(interface.inputs.values()))
    widening.widen_weights(undo)
    example = {
        name: as_real(widened(x) if widening.is_narrow else x).numpy(force=True).copy()
        for name, x in interface.inputs.items()
    }
    dynamic = {interface.names[path]: each for path, each in axes.items()}
    example, dynamic = dynamic_shapes.fix_axes(example, dynamic, request)

    def call(model: Any, inputs: Tensors) -> Tensors:
        with widening.computing():
            return interface.call(model, inputs)

    def call_eagerly(inputs: Tensors) -> Tensors:
        try:
            return call(module, inputs)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                "The PyTorch model itself fails on the example: "
                f"{first_line(error)}{failures.place(error)}",
                "Check the shapes and values of the inputs.",
            ) from error

    ports = [
        Port(
            name,
            x.dtype.name,
            [None if i in dynamic.get(name, {}) else n for i, n in enumerate(x.shape)],
        )
        for name, x in example.items()
    ]
    given_samples, corpus = separate(request.samples)
    if corpus:
        raise InputError(
            f"--inputs has {' and '.join(corpus.kinds())}, but how your own model turns them "
            "into tensors is not known here.",
            "Give its tensors, as FILE.npz.",
        )
    own = input_checks.gather(given_samples or [example], ports)
    if not given_samples:
        own[0].label = "the example"
    translations = _checked(translations or {})
    if refuse_state(module, call_eagerly, example, dynamic_shapes.at_other_sizes(example, dynamic)):
        settle_weights(module, lambda: call_eagerly(as_tensors(example)), undo)
    return CaptureSpec(
        getattr(module, "original_name", type(module).__name__),
        request.kind,
        LazyModule(lambda: module),
        call,
        example,
        dynamic,
        Dataset(own, input_checks.for_calibration(own), {k: x.shape for k, x in example.items()}),
        axis_rules=dynamic_shapes.declared_ranges(dynamic),
        is_users_code=True,
        translations=translations,
    )


class _ScriptFunction(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function, self.original_name = function, function.name

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def _as_module(model: Any) -> torch.nn.Module:
    """Whatever `torch.onnx.export` takes."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, torch.jit.ScriptFunction):
        return _ScriptFunction(model)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The model is a {type(model).__name__}.", "Give a torch.nn.Module.")
    return model


def _evaluate(module: Any, undo: contextlib.ExitStack) -> None:
    """Switch to eval mode. A layer's own `train` may change more than a flag, as a LoRA's does."""
    # A frozen script module has no modes, and an exported program cannot change its own.
    modes = {each: each.training for each in module.modules() if hasattr(each, "training")}
    if not any(modes.values()):
        return
    before, writes = Snapshot(module), WeightWrites(module)

    def restore() -> None:
        for each, training in modes.items():  # parents come first
            if each.training != training:
                with contextlib.suppress(NotImplementedError):
                    each.train(training)
        for each, training in modes.items():
            each.training = training
        before.restore()  # merging and unmerging need not cancel exactly
        writes.restore()

    undo.callback(restore)
    with contextlib.suppress(NotImplementedError), writes:
        module.eval()
    before.forget_unchanged()


def _signature(module: torch.nn.Module) -> inspect.Signature:
    if not isinstance(module.forward, torch.ScriptMethod):
        return inspect.signature(module.forward)
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(
                each.name.replace(".", "_"),
                kind,
                default=each.default_value if each.has_default_value() else empty,
            )
            for each in module.forward.schema.arguments[1:]
        ]
    )


def _named_arguments(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"The example arguments do not fit forward{signature}: {error}.",
            "Give them as a tuple, in the order that forward takes them.",
        ) from error
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [name for name, each in signature.parameters.items() if each.kind in positional]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _checked(translations: Any) -> dict[Any, Callable[..., Any]]:
    """By overload. An op's bare name stands for all of its overloads."""
    remedy = "Give a dict such as {torch.ops.aten.erfinv.default: function}."
    if not isinstance(translations, Mapping):
        raise InputError(f"translations is a {type(translations).__name__}.", remedy)
    found: dict[Any, Callable[..., Any]] = {}
    for key, function in translations.items():
        op: Any = getattr(key, "_opoverload", key)  # what torch.library.custom_op returns
        is_op = hasattr(op, "overloads") or hasattr(op, "overloadpacket")
        if not is_op or not callable(function):
            raise InputError(f"translations has {op!r}: {function!r}.", remedy)
        overloads = (
            [op] if hasattr(op, "overloadpacket") else [getattr(op, x) for x in op.overloads()]
        )
        found |= dict.fromkeys(overloads, function)
    return found
