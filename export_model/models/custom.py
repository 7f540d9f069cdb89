"""The user's own module, with example arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from export_model.errors import InputError, unknown
from export_model.exporters.spec import CaptureSpec, OnDemand, Tensors
from export_model.kinds import Request
from export_model.models.nesting import Path, children_of, flat_names, leaves, rebuilt
from export_model.report import Port
from export_model.samples import conforming, limits
from export_model.samples.arrays import Arrays
from export_model.samples.conforming import AxisRules
from export_model.samples.material import separate
from export_model.samples.varying import resized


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
    names = flat_names(given)
    tensors = {names[path]: tensor for path, tensor in leaves(given)}
    if any(tensor.dtype == torch.bfloat16 or tensor.is_complex() for tensor in tensors.values()):
        raise InputError("bfloat16 and complex inputs are not supported.", "Pass float32 tensors.")
    example = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    dynamic = _dynamic_axes(module, args, kwargs or {}, given, dynamic_shapes)
    example, dynamic = _fix_axes(example, dynamic, request)

    def call(model: Any, inputs: Tensors) -> Tensors:
        values = list(rebuilt(given, lambda path: inputs[names[path]]).values())
        result = model(
            *values[: len(args)], **dict(zip(kwargs or {}, values[len(args) :], strict=True))
        )
        named = (
            isinstance(result, Mapping)
            or hasattr(result, "_fields")
            or dataclasses.is_dataclass(result)
        )
        tree = result if named else {"output": result}
        labels = flat_names(tree, taken=inputs)
        if not labels:
            raise InputError(
                "The model returns no tensor.", "Return a tensor, or a tuple or dict of them."
            )
        return {labels[path]: tensor for path, tensor in leaves(tree)}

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
        type(module).__name__,
        request.kind,
        OnDemand(lambda: module),
        call,
        example,
        dynamic,
        natural_shapes={name: x.shape for name, x in example.items()},
        samples=own,
        calibration=conforming.for_calibration(own),
        axis_rules=_declared_ranges(dynamic),
    )


def _declared_ranges(dynamic: dict[str, dict[int, Any]]) -> AxisRules:
    rules: AxisRules = {}
    for dim in (getattr(dim, "root", dim) for axes in dynamic.values() for dim in axes.values()):
        if (label := _label(dim)) and not isinstance(dim, str):
            # As in torch, a minimum of 2 lets 1 in too. No maximum is an infinite one, and no int.
            rule = {"minimum": int(dim.min)} if dim.min > 2 else {}
            rule |= {"limit": dim.max} if isinstance(dim.max, int) else {}
            rules |= {label: rule} if rule else {}
    return rules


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

    names = flat_names(given)

    def visit(value: Any, path: Path, spec: Any) -> None:
        name = names.get(path, "_".join(map(str, path)))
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
        children = children_of(value)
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
            visit(children[key], (*path, key), child)

    visit(given, (), shapes)
    return axes


def _label(dim: Any) -> str | None:
    return dim if isinstance(dim, str) else getattr(dim, "__name__", None)


def _fix_axes(
    example: Arrays, dynamic: dict[str, dict[int, Any]], request: Request
) -> tuple[Arrays, dict[str, dict[int, Any]]]:
    limits.check_axes(request.shape)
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
    shapes = {
        name: [sizes.get(name, {}).get(axis, size) for axis, size in enumerate(array.shape)]
        for name, array in example.items()
    }
    limits.check_values(shapes.values(), "The inputs")
    return resized(example, shapes), {} if request.static else left


def _allows(dim: Any, size: int) -> bool:
    low, high = getattr(dim, "min", None), getattr(dim, "max", None)
    return (low is None or size >= low) and (high is None or size <= high)
