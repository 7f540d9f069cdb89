"""Patches of torch.export, so that a trace leaves other threads alone and may narrow a range."""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.non_strict_utils import _tensor_min_max
from torch.export import _trace
from torch.fx import _symbolic_trace
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, DimConstraints

from export_model.exporters.torch_internals.speedups import faster_tracing
from export_model.exporters.translations.tables import Function
from export_model.patching import wrapped_in_this_thread

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def thread_local_tracing() -> Iterator[None]:
    """Limit torch.export's patches of `max`, `Module.__call__` and oneDNN to this thread.

    It also spares the trace most of its symbolic arithmetic.
    """
    no_backends = _trace._ignore_backend_decomps

    def select_backend(unpatched: Function, *args: Any, **kwargs: Any) -> Any:
        with no_backends():  # the one step of a trace that reads these flags
            return unpatched(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in (
            (_trace, "_override_builtin_ops", lambda unpatched: _builtins_for_tensors()),
            (_trace, "_ignore_backend_decomps", lambda unpatched: contextlib.nullcontext()),
            (torch._C, "_select_conv_backend", select_backend),
            (_symbolic_trace._Patcher, "patch_method", _patch_for_this_thread),
            (_trace, "produce_guards_and_solve_constraints", _allowing_narrower_ranges),
            (DimConstraints, "prettify_results", _advice_if_any),
        ):
            stack.enter_context(wrapped_in_this_thread(owner, name, wrapper))
        stack.enter_context(faster_tracing())
        yield


@contextlib.contextmanager
def _builtins_for_tensors() -> Iterator[None]:
    """Do what torch.export's `_override_builtin_ops` does, but in this thread alone."""

    def extreme(op: object, unpatched: object, *args: Any, **kwargs: Any) -> Any:
        return _tensor_min_max(*args, real_callable=unpatched, tensor_callable=op, **kwargs)

    highest, lowest = (functools.partial(extreme, op) for op in (torch.maximum, torch.minimum))
    in_dynamo = torch.compiler.is_dynamo_compiling
    with (
        wrapped_in_this_thread(builtins, "max", highest, in_dynamo),
        wrapped_in_this_thread(builtins, "min", lowest, in_dynamo),
        wrapped_in_this_thread(math, "pow", lambda unpatched, x, y: x**y, in_dynamo),
    ):
        yield


def _patch_for_this_thread(
    unpatched: Function, patcher: object, cls: type, name: str, new: Function, **options: object
) -> None:
    old, thread = getattr(cls, name), threading.get_ident()

    @functools.wraps(new)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (new if threading.get_ident() == thread else old)(*args, **kwargs)

    unpatched(patcher, cls, name, method, **options)


def _allowing_narrower_ranges(unpatched: Function, fake_mode: Any, **kwargs: Any) -> None:
    """Keep a trace whose guards do not hold over an axis's whole range. We check them ourselves."""
    try:
        unpatched(fake_mode=fake_mode, **kwargs)
    except ConstraintViolationError as error:
        if any(size.is_number for size in fake_mode.shape_env.replacements.values()):
            raise  # a declared range may be what fixed that size
        logger.debug("The trace holds for a part of the declared ranges: %s", error)


def _advice_if_any(unpatched: Function, *args: Any) -> Any:
    """torch's advice on violated ranges fails where it would suggest a Dim of only one size."""
    try:
        return unpatched(*args)
    except AssertionError:
        logger.debug("torch could not suggest other ranges", exc_info=True)
        return ""
