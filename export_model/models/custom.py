"""The user's own module, with example arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from export_model.errors import InputError
from export_model.exporters.nesting import Path, flat_names, leaves, rebuilt
from export_model.exporters.spec import CaptureSpec, OnDemand, Tensors
from export_model.exporters.tensors import as_real
from export_model.exporters.translations.tables import is_from_sizes
from export_model.kinds import Request
from export_model.models import dynamic_shapes
from export_model.models.widening import Widening, widened
from export_model.report import Port
from export_model.samples import conforming
from export_model.samples.material import separate

_NUMBERS = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float32,
}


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
    _evaluate(module, undo)
    args, kwargs = tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
    signature = _signature(module)
    given = _named_arguments(signature, args, kwargs)
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    axes = dynamic_shapes.dynamic_axes(given, dynamic_shapes.by_argument(shapes, signature, given))
    values = {p: x for p, x in leaves(given) if isinstance(x, torch.Tensor) or p in axes}
    names, tensors = flat_names(values), {p: torch.as_tensor(x) for p, x in values.items()}
    widening = Widening(module, list(tensors.values()))
    widening.widen_weights(undo)
    example = {
        names[path]: as_real(widened(x) if widening.is_narrow else x).numpy(force=True)
        for path, x in tensors.items()
    }
    dynamic = {names[path]: each for path, each in axes.items()}
    example, dynamic = dynamic_shapes.fix_axes(example, dynamic, request)
    outputs = _Outputs()

    def call(model: Any, inputs: Tensors) -> Tensors:
        parts = {path: _as_given(inputs[names[path]], x) for path, x in values.items()}
        found = list(rebuilt(given, parts).values())
        with widening.computing():
            result = model(
                *found[: len(args)], **dict(zip(kwargs, found[len(args) :], strict=True))
            )
        return outputs.named(result, taken=inputs)

    ports = [
        Port(
            name,
            x.dtype.name,
            [None if i in dynamic.get(name, {}) else n for i, n in enumerate(x.shape)],
        )
        for name, x in example.items()
    ]
    given_samples, material = separate(request.samples)
    if material:
        raise InputError(
            f"--inputs has {' and '.join(material.kinds())}, but how your own model turns them "
            "into tensors is not known here.",
            "Give its tensors, as FILE.npz.",
        )
    own = conforming.gather(given_samples or [example], ports)
    if not request.samples:
        own[0].label = "the example"
    return CaptureSpec(
        getattr(module, "original_name", type(module).__name__),
        request.kind,
        OnDemand(lambda: module),
        call,
        example,
        dynamic,
        natural_shapes={name: x.shape for name, x in example.items()},
        samples=own,
        calibration=conforming.for_calibration(own),
        axis_rules=dynamic_shapes.declared_ranges(dynamic),
        notes=widening.notes,
        translations=_checked(translations or {}),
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
    # A frozen script module has no modes, and an exported program cannot change its own.
    modes = {each: each.training for each in module.modules() if hasattr(each, "training")}
    for each, training in modes.items():
        undo.callback(setattr, each, "training", training)
    if any(modes.values()):
        with contextlib.suppress(NotImplementedError):
            module.eval()


def _as_given(tensor: torch.Tensor, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return tensor.item()
    return torch.view_as_complex(tensor) if example.is_complex() else tensor


def _as_tensor(number: Any) -> torch.Tensor:
    dtype = next(dtype for kinds, dtype in _NUMBERS.items() if isinstance(number, kinds))
    return torch.scalar_tensor(number, dtype=dtype)


class _Outputs:
    """A result's tensors, and after them its numbers, if those vary or are all that it has."""

    def __init__(self) -> None:
        self._varying: set[Path] = set()
        """Tracing shows which, and comes before any reference is made."""

    def named(self, result: Any, taken: Tensors) -> Tensors:
        has_names = (
            isinstance(result, Mapping)
            or hasattr(result, "_fields")
            or dataclasses.is_dataclass(result)
        )
        found: dict[Path, Any] = dict(leaves(result if has_names else {"output": result}))
        tensors = {p: x for p, x in found.items() if isinstance(x, torch.Tensor)}
        self._varying |= {p for p, x in found.items() if is_from_sizes(x)}
        tensors |= {
            path: _as_tensor(x)
            for path, x in found.items()
            if isinstance(x, tuple(_NUMBERS)) and (path in self._varying or not tensors)
        }
        if not tensors:
            raise InputError(
                "The model returns no tensor.", "Return a tensor, or a tuple or dict of them."
            )
        labels = flat_names(tensors, taken)
        return {
            labels[p]: x.float() if x.dtype == torch.bfloat16 else x for p, x in tensors.items()
        }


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
