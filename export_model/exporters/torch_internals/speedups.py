"""Patches that spare a trace most of its symbolic arithmetic."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv

from export_model.exporters.capture import periodic_sizes
from export_model.exporters.translations import tables
from export_model.exporters.translations.tables import Function
from export_model.patching import wrapped_in_this_thread


@contextlib.contextmanager
def faster_tracing() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in (
            (proxy_tensor, "_extract_tensor_metadata", _without_memory_format),
            (SymNode, "__init__", _with_short_size),
            (FakeTensorMode, "dispatch", _with_known_shapes),
            (FakeTensorMode, "_get_output_info_for_cache_entry", _without_trial_output),
        ):
            stack.enter_context(wrapped_in_this_thread(owner, name, wrapper))
        stack.enter_context(mock.patch.object(SymNode, "expr", property(_current_expression)))
        yield


def _without_memory_format(unpatched: Function, tensor: torch.Tensor) -> object:
    """Nothing reads a traced node's memory format, and finding it takes symbolic arithmetic."""
    return unpatched(tensor, include_contiguity=False)


@functools.lru_cache(maxsize=4096)
def _shortened(size: Any) -> Any:
    return periodic_sizes.shortened(size, FloorDiv)


def _with_short_size(unpatched: Function, node: Any, *args: Any, **kwargs: Any) -> None:
    unpatched(node, *args, **kwargs)
    if node.pytype is int and not isinstance(node._expr, int):
        short = _shortened(node._expr)
        if short != node._expr:
            node._expr, node._optimized_summation = short, False


def _with_known_shapes(
    unpatched: Function, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Give the result of an activation or a batch norm the symbolic shape of its input.

    torch would find that by running the op's decomposition, with symbolic arithmetic in each step.
    """
    x, name = args[0] if args else None, op.__name__.partition(".")[0]
    is_norm = op is torch.ops.aten._native_batch_norm_legit_no_training.default
    if (
        (is_norm or (name.removesuffix("_") in tables.ACTIVATIONS and op.namespace == "aten"))
        and isinstance(x, FakeTensor)
        and x.dtype == torch.float32
        and x._has_symbolic_sizes_strides
        and "out" not in (kwargs or {})
        and (not is_norm or (isinstance(x.shape[1], int) and x.shape[1] == args[3].shape[0]))
    ):
        if name.endswith("_"):
            return x
        with mode:
            result = torch.empty_like(x)
            return (result, x.new_empty(0), x.new_empty(0)) if is_norm else result
    return unpatched(mode, op, types, args, kwargs or {})


def _without_trial_output(
    unpatched: Function, mode: Any, state: Any, key: Any, op: Any, args: Any, kwargs: Any, out: Any
) -> Any:
    """Cache a fake result without making it again from the cache, which torch does as a test.

    That test can fail only for a size that depends on values, or for another kind of tensor.
    """
    x = next((arg for arg in args if isinstance(arg, FakeTensor)), None)
    is_plain = (
        isinstance(out, FakeTensor)
        and x is not None
        and torch._C._dispatch_keys(out) == torch._C._dispatch_keys(x)
        and not (out.layout != torch.strided or out._is_zerotensor())
        and not has_free_unbacked_symbols(out)
    )
    if is_plain:
        mode._output_from_cache_entry = lambda *_: out
    try:
        return unpatched(mode, state, key, op, args, kwargs, out)
    finally:
        vars(mode).pop("_output_from_cache_entry", None)


def _current_expression(node: Any, unpatched: Any = SymNode.expr) -> Any:
    """Do what `SymNode.expr` does, without first walking the whole expression."""
    version = getattr(node.shape_env, "_replacements_version_counter", None)
    if version == 0:
        return node._expr
    return node._expr_cache if version == node._expr_ver else unpatched.fget(node)
