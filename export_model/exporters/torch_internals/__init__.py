"""Every use of torch's private modules. This file has the small ones, which many steps need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch._subclasses import FakeTensor
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import proxy_tensor
from torch.jit._recursive import wrap_cpp_module
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from export_model.logs import is_verbose
from export_model.patching import wrapped_in_this_thread


def size_one_stays_dynamic() -> contextlib.AbstractContextManager[None]:
    """Turn off 0/1 specialization, by which torch.export fixes an axis whose example size is 1."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def assume(condition: bool) -> None:
    """Let the tracer assume a condition on sizes, such as that two axes of one name are equal."""
    torch._check(condition)


def without_distribution_checks() -> contextlib.AbstractContextManager[None]:
    """Skip what torch.distributions checks of its arguments' values, which a trace cannot read."""
    return wrapped_in_this_thread(torch, "_is_all_true", lambda unpatched, valid: True)


def share_symbols(inputs: Sequence[torch.Tensor]) -> None:
    """Write the inputs' sizes that were assumed equal with one symbol, in place of an alias each.

    Fake tensors cache each op's result under the symbols as first written. Each layer of a decoder
    has its own state inputs, and so would never find the results of the layer before.
    """
    for tensor in inputs:
        for size in (*tensor.shape, *tensor.stride(), tensor.untyped_storage().nbytes()):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                size.node._expr = size.node.expr


def recorded_guards(inputs: Sequence[torch.Tensor]) -> list[str]:
    """Return each guard, assertion and narrowed range of the trace that made these fake tensors."""
    sizes = (size for tensor in inputs for size in tensor.shape)
    symbolic: Any = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if symbolic is None:
        return []
    shape_env = symbolic.node.shape_env
    asserted = (check for group in shape_env.deferred_runtime_asserts.values() for check in group)
    guards = [str(shape_env.replace(guard.expr)) for guard in (*shape_env.guards, *asserted)]
    for symbol, bounds in shape_env.var_to_range.items():
        if bounds.lower > 0:
            guards.append(f"{shape_env.replace(symbol)} >= {bounds.lower}")
        if str(bounds.upper).isdecimal():
            guards.append(f"{shape_env.replace(symbol)} <= {bounds.upper}")
    return guards


class DispatchMode(TorchDispatchMode):
    """A mode that sees each op of an eager call, and lets torch.cond through."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond compiles its branches, even in eager mode


class WriteObserver(DispatchMode):
    """Calls `before_write` with each tensor that an op is about to change in place."""

    def __init__(self, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_tensors(op, args, kwargs or {}):
            self._before_write(tensor)
        return op(*args, **kwargs or {})


def written_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Yield the arguments that an op changes in place."""
    if op is torch.ops.aten._fused_moving_avg_obs_fq_helper.default and not args[1].any():
        return  # with its observer off, it writes the values that are there
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    positional = dict(zip((argument.name for argument in arguments), args, strict=False))
    for argument in arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = (positional | kwargs).get(argument.name)
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, torch.Tensor):
                    yield tensor


def fp32_without_memory(cls: Any, like: torch.Tensor) -> Any:
    """Make an instance of a tensor subclass, with the shape, strides and offset of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=torch.float32,
        device=torch.device("cpu"),
    )


def is_range_violation(error: BaseException) -> bool:
    """Tell whether the model's code holds for only a part of a declared axis's range."""
    return isinstance(error, UserError) and error.error_type == UserErrorType.CONSTRAINT_VIOLATION


def specializing_line(size: int | torch.SymInt) -> str:
    """Return the line at which tracing made this size a constant, for the end of a message."""
    if not isinstance(size, torch.SymInt):
        return ""
    location = size.node.shape_env.replacements_slocs.get(size.node._expr)
    return "" if location is None else f"\n  {location}"


def no_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def constant_item(tensor: torch.Tensor) -> float:
    """Within a trace, return the number in a constant that is not a fake tensor."""
    with no_function_modes(), _disable_current_modes():
        return tensor.item()


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Trace `tensor.data = value`, so that later ops on the tensor read the new value."""
    is_alike = tensor.dtype == value.dtype and tensor.shape == value.shape
    if not is_alike or not isinstance(tensor, FakeTensor):
        raise NotImplementedError(
            "`.data` is assigned a tensor of another shape or type, or belongs to a constant."
        )
    mode: Any = proxy_tensor.get_proxy_mode()
    slot = proxy_tensor.get_proxy_slot(value.detach(), mode.tracer)
    proxy_tensor.set_proxy_slot(tensor, mode.tracer, slot)


def script_class_name(value: Any) -> str:
    return str(value._type().name())


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def no_torchscript_dump() -> contextlib.AbstractContextManager[object]:
    """Keep TorchScript's exporter from printing the graph on standard output when it fails."""
    return mock.patch.object(torch._C, "_jit_onnx_log", print if is_verbose() else lambda *_: None)


def as_submodule(script: Any) -> Any:
    """Wrap a frozen script module, which lacks what the compiler needs to use it in another."""
    is_frozen = isinstance(script, torch.jit.ScriptModule) and not hasattr(script, "_concrete_type")
    return wrap_cpp_module(script._c) if is_frozen else script
