"""The user's own module, with example arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from export_model.errors import InputError, unknown
from export_model.exporters.spec import CaptureSpec, OnDemand, Tensors
from export_model.exporters.tracing import as_tensors
from export_model.kinds import Request
from export_model.report import Port
from export_model.samples import conforming
from export_model.samples.arrays import Arrays, Sample


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Put the module in eval mode, and leave it as it was found."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"The model is a {type(module).__name__}.", "Give a torch.nn.Module.")
    modes = [(each, each.training) for each in module.modules()]
    if any(training for _, training in modes):
        with contextlib.suppress(NotImplementedError):  # an exported program has no modes
            module.eval()
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training


def specify(
    module: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    request: Request,
) -> CaptureSpec:
    _require_fp32(module)
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    given = _named_arguments(module, args, kwargs or {})
    tensors = dict(leaf for name, value in given.items() for leaf in leaves(value, name))
    if any(tensor.dtype == torch.bfloat16 or tensor.is_complex() for tensor in tensors.values()):
        raise InputError("bfloat16 and complex inputs are not supported.", "Pass float32 tensors.")
    example = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    dynamic = _dynamic_axes(module, args, kwargs or {}, given, dynamic_shapes)
    example, dynamic = _fix_axes(example, dynamic, request)

    def call(model: Any, inputs: Tensors) -> Tensors:
        values = [_rebuilt(value, name, inputs.__getitem__) for name, value in given.items()]
        result = model(
            *values[: len(args)], **dict(zip(kwargs or {}, values[len(args) :], strict=True))
        )
        named = (
            isinstance(result, Mapping)
            or hasattr(result, "_fields")
            or dataclasses.is_dataclass(result)
        )
        outputs = dict(leaves(result, "" if named else "output"))
        if not outputs:
            raise InputError(
                "The model returns no tensor.", "Return a tensor, or a tuple or dict of them."
            )
        return {
            f"out_{name}" if name in inputs else name: tensor for name, tensor in outputs.items()
        }

    ports = [
        Port(
            name,
            x.dtype.name,
            [None if i in dynamic.get(name, {}) else n for i, n in enumerate(x.shape)],
        )
        for name, x in example.items()
    ]
    own = conforming.gather(request.samples, ports) or [Sample("the example", example)]
    checks = own + _at_other_sizes(module, call, own[0], dynamic)
    shapes = {name: x.shape for name, x in example.items()}
    name = type(module).__name__
    # A Dim with no stated maximum reports an infinite one, which is no int.
    dims = (dim for axes in dynamic.values() for dim in axes.values())
    rules = {
        label: {"limit": dim.max}
        for dim in dims
        if (label := _label(dim)) and isinstance(getattr(dim, "max", None), int)
    }
    return CaptureSpec(
        name,
        request.kind,
        OnDemand(lambda: module),
        call,
        example,
        dynamic,
        shapes,
        checks,
        checks,
        axis_rules=rules,
    )


def _require_fp32(module: torch.nn.Module) -> None:
    for name, tensor in module.named_parameters():
        if tensor.dtype in (torch.float16, torch.bfloat16) or tensor.device.type != "cpu":
            raise InputError(
                f"Parameter '{name}' is {tensor.dtype} on {tensor.device}, but the reference is "
                "the fp32 model on the CPU.",
                "Pass module.float().cpu(), and ask for half precision with fp16=True or --fp16.",
            )


def _named_arguments(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    signature = inspect.signature(module.forward)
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


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", itertools.count()), value, strict=False))
    return {}


def _join(name: str, key: Any) -> str:
    return f"{name}_{key}" if name else str(key)


def leaves(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    for key, child in _children(value).items():
        yield from leaves(child, _join(name, key))


def _rebuilt(value: Any, name: str, leaf: Callable[[str], torch.Tensor]) -> Any:
    """`value` with other tensors in it."""
    if isinstance(value, torch.Tensor):
        return leaf(name)
    parts = {
        key: _rebuilt(child, _join(name, key), leaf) for key, child in _children(value).items()
    }
    if not parts:
        return value
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return type(value)(**parts)
    return parts if isinstance(value, Mapping) else type(value)(parts.values())


def _dynamic_axes(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    given: dict[str, Any],
    shapes: Any,
) -> dict[str, dict[int, Any]]:
    """torch.export's `dynamic_shapes`, by flat input name."""
    if hasattr(shapes, "dynamic_shapes"):
        shapes = shapes.dynamic_shapes(module, args, dict(kwargs))
    axes: dict[str, dict[int, Any]] = {}

    def visit(value: Any, name: str, spec: Any) -> None:
        if spec is None:
            return
        if not isinstance(spec, Mapping | tuple | list):
            raise InputError(
                f"dynamic_shapes has {spec!r} for '{name}'.", "Give a dict from axis to Dim."
            )
        if isinstance(value, torch.Tensor):
            found = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
            dims = {
                i: d
                for i, d in found
                if not isinstance(d, int | None) and d != torch.export.Dim.STATIC
            }
            if not all(isinstance(i, int) and -value.ndim <= i < value.ndim for i in dims):
                raise InputError(
                    f"dynamic_shapes names an axis that '{name}' lacks.",
                    f"Its rank is {value.ndim}.",
                )
            axes[name] = {i % value.ndim: dim for i, dim in dims.items()}
            return
        children = _children(value)
        if not isinstance(spec, Mapping) and len(spec) > len(children):
            raise InputError(
                f"dynamic_shapes has {len(spec)} entries for {len(children)} inputs.",
                "Give one each.",
            )
        for key, child in (
            spec.items() if isinstance(spec, Mapping) else zip(children, spec, strict=False)
        ):
            if key not in children:
                raise unknown("input in dynamic_shapes", str(key), map(str, children))
            visit(children[key], _join(name, key), child)

    visit(given, "", shapes)
    return axes


def _label(dim: Any) -> str | None:
    return dim if isinstance(dim, str) else getattr(dim, "__name__", None)


def _resized(arrays: Arrays, sizes: Mapping[str, Mapping[int, int]]) -> Arrays:
    """Crop or repeat along some axes."""
    resized = dict(arrays)
    for name, axes in sizes.items():
        for axis, size in axes.items():
            resized[name] = np.take(resized[name], range(size), axis, mode="wrap")
    return resized


def _fix_axes(
    example: Arrays, dynamic: dict[str, dict[int, Any]], request: Request
) -> tuple[Arrays, dict[str, dict[int, Any]]]:
    labels = {_label(dim): dim for axes in dynamic.values() for dim in axes.values()}
    for name, size in request.shape.items():
        if name not in labels:
            raise unknown("axis", name, filter(None, labels))
        if not _allows(labels[name], size):
            raise InputError(
                f"--shape {name}={size} is outside the range declared for it.", "Widen its Dim."
            )
    sizes = {
        name: {
            i: request.shape[label]
            for i, dim in axes.items()
            if (label := _label(dim) or "") in request.shape
        }
        for name, axes in dynamic.items()
    }
    left = {
        name: {i: d for i, d in axes.items() if i not in sizes[name]}
        for name, axes in dynamic.items()
    }
    return _resized(example, sizes), {} if request.static else left


def _allows(dim: Any, size: int) -> bool:
    low, high = getattr(dim, "min", None), getattr(dim, "max", None)
    return (low is None or size >= low) and (high is None or size <= high)


def _at_other_sizes(
    module: torch.nn.Module,
    call: Callable[[Any, Tensors], Tensors],
    sample: Sample,
    dynamic: dict[str, dict[int, Any]],
) -> list[Sample]:
    """The sample at another batch size, with other dynamic axes doubled, if PyTorch takes that."""
    dims = [(name, i, dim) for name, axes in dynamic.items() for i, dim in axes.items()]
    if any(dim == torch.export.Dim.AUTO or hasattr(dim, "root") for *_, dim in dims):
        return []  # which sizes may change, and how they are tied, is not known before capture
    leading = {_label(dim) for _, i, dim in dims if i == 0} - {None}
    sizes: dict[str, dict[int, int]] = {name: {} for name in dynamic}
    for name, i, dim in dims:
        size = sample.inputs[name].shape[i]
        wanted = 1 if size > 1 and (i == 0 or _label(dim) in leading) else 2 * size
        if size and _allows(dim, wanted):
            sizes[name][i] = wanted
    if not any(sizes.values()):
        return []
    inputs = _resized(sample.inputs, sizes)
    try:
        with torch.no_grad():
            usable = all(x.isfinite().all() for x in call(module, as_tensors(inputs)).values())
    except Exception:
        return []  # the guess is ours, so the model's refusal is no fault
    return [Sample(f"{sample.label}, resized", inputs)] if usable else []
