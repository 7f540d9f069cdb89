"""Model patches for transformers' causal convolutions and recurrent layers.

Each model's file has its own copy of the same few functions, which GPU kernels can take the place
of. They loop over chunks or tokens, so each is replaced by one op that takes any length.

Their callers choose other functions if there is a state and the sequence has one token. The patches
tell them that there is no state, and hand it to the replacement directly. So a trace has no guard
on the length.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from export_model.errors import ExportError
from export_model.exporters.translations.nn import mixers as ops
from export_model.patching import wrapped_in_this_thread

_MAMBA_1 = "mamba_selective_scan"
_L2_EPSILON = 1e-6


class _CachedState:
    """A layer's recurrent state, from when the layer asks the cache for it until its scan runs."""

    def __init__(self) -> None:
        self._state: Tensor | None = None
        self._cache: object = None

    def observe(self, unpatched: Callable[..., Tensor | None], *args: Any, **kwargs: Any) -> Any:
        """Stand in for `Cache.get_recurrent_state`, and remember its result."""
        self._state = unpatched(*args, **kwargs)
        return self._state

    def hide(self, unpatched: Callable[..., Any], cache: object, *args: Any, **kwargs: Any) -> None:
        """Like `observe`, but tell the layer that there is no state."""
        if cache is self._cache:  # another's state is left from a trace that failed
            self.require_taken()
        self._cache = cache
        self.observe(unpatched, cache, *args, **kwargs)

    def require_taken(self) -> None:
        if self._state is not None:
            raise ExportError(
                "A layer reads a recurrent state from the cache, and gives it to no scan that "
                "can be captured.",
                "Please report this, with the model's name and the version of transformers.",
            )

    def take(self, rank: int) -> Tensor | None:
        """Return the state. A layer that scans head by head gets those of axis 1 in turn."""
        state, self._state = self._state, None
        if state is None or state.ndim == rank:
            return state
        if state.shape[1] > 1:
            self._state = state[:, 1:]
        return state[:, 0]


def _causal_conv(
    unpatched: Callable[..., Tensor],
    conv1d: torch.nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: object,
) -> Tensor:
    from transformers.activations import ACT2FN

    x, taps = hidden_states, conv1d.kernel_size[0]
    state = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)
    is_first = state is None
    if state is None:
        width = taps - 1 if cache is None else taps  # transformers' cache keeps one spare input
        state = x.new_zeros(*x.shape[:2], width)
    bias = None if conv1d.bias is None else _fp32(conv1d.bias)
    y, state = ops.causal_conv(_fp32(x), _fp32(state), _fp32(conv1d.weight), bias)
    if cache is not None:
        layer = cache.layers[layer_idx]
        if is_first:
            layer.lazy_initialization(conv_states=state, state_idx=state_idx)
        layer.conv_states[state_idx], layer.has_previous_state[state_idx] = state, True
        if state_idx == 0:
            layer.cumulative_length_linear = layer.cumulative_length_linear + x.shape[2]
    return _as_type(y if activation is None else ACT2FN[activation](y), x.dtype)


def _as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _fp32(x: Tensor) -> Tensor:
    return _as_type(x, torch.float32)


def _l2_normalized(x: Tensor) -> Tensor:
    """This is written as an RMS norm, for which runtimes have a kernel."""
    size = x.shape[-1]
    normalized = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + _L2_EPSILON / size)
    return normalized * torch.full((size,), size**-0.5)


def _delta_rule(
    cached: _CachedState,
    unpatched: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, with a decay for each head or, as in Kimi's, for each key channel."""
    dtype, size = query.dtype, key.shape[3]
    query, key, value, g, beta = map(_fp32, (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        query, key = _l2_normalized(query), _l2_normalized(key)
    state = cached.take(4) if initial_state is None else initial_state
    if state is None:
        state = value.new_zeros(value.shape[0], value.shape[2], size, value.shape[3])
    decay = g if g.ndim == 4 else g.unsqueeze(3)
    y, state = ops.linear_recurrence(
        value, _fp32(state), query, key, decay, beta.unsqueeze(3), size**-0.5
    )
    return _as_type(y, dtype), state if output_final_state else None


def _is_later_token(x: Tensor, state: Tensor) -> Tensor:
    """Tell whether transformers would take its step for one token, which does not limit `dt`.

    It does not at the start of a text, where it has no state and a graph has one of zeros.
    """
    return (torch.full((), x.shape[1]) == 1) & (state[:, :, 0].abs().sum() > 0)


def _mamba_2(
    cached: _CachedState,
    unpatched: object,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba 2's scan is gated linear attention, with C as the query and B as the key."""
    x, dt, from_cache = _fp32(hidden_states), _fp32(dt), cached.take(4)
    dt = dt if dt_bias is None else dt + dt_bias
    dt = functional.softplus(dt) if dt_softplus else dt
    if not dt_softplus or tuple(dt_limit) != (0.0, math.inf):
        limited = dt.clamp(*dt_limit)
        dt = limited if from_cache is None else dt.where(_is_later_token(x, from_cache), limited)
    state = from_cache if initial_states is None else initial_states
    if state is None:
        state = x.new_zeros(x.shape[0], *x.shape[2:], B.shape[3])
    value, decay = x * dt.unsqueeze(3), (dt * A).unsqueeze(3)
    y, state = ops.linear_recurrence(
        value, _fp32(state).transpose(2, 3), _fp32(C), _fp32(B), decay, None, 1.0
    )
    y = y if D is None else y + x * D.unsqueeze(-1)
    return (y, state.transpose(2, 3)) if return_final_states else y


def _mamba_1(
    cached: _CachedState,
    unpatched: object,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    x, dt, b, c = (_fp32(each).transpose(1, 2) for each in (hidden_states, dt, B, C))
    dt = dt if delta_bias is None else dt + delta_bias
    dt = functional.softplus(dt) if delta_softplus else dt
    state = cached.take(3)
    if state is None:
        state = x.new_zeros(x.shape[0], *A.shape)
    y, state = ops.selective_scan(x * dt, _fp32(state), dt, _fp32(A), b, c)
    y = y if D is None else y + x * D
    y = (y if z is None else y * functional.silu(z.transpose(1, 2))).transpose(1, 2)
    return (y, state) if return_last_state else y


_SCANS: Mapping[str, Callable[..., object]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_2,
    _MAMBA_1: _mamba_1,
}
"""By the name of the function that each replaces."""


def _files_with(model: torch.nn.Module, function: str) -> list[ModuleType]:
    names = dict.fromkeys(type(layer).__module__ for layer in model.modules())
    files = (sys.modules[name] for name in names if name.startswith("transformers.models."))
    return [file for file in files if function in vars(file)]


@contextlib.contextmanager
def patched_mixers(model: torch.nn.Module) -> Iterator[None]:
    """Apply the patches, for a trace."""
    cached = _CachedState()
    patches: list[tuple[object, str, Callable[..., object]]] = [
        (file, name, functools.partial(replacement, cached))
        for name, replacement in _SCANS.items()
        for file in _files_with(model, name)
    ]
    if patches:
        from transformers.cache_utils import Cache

        patches.append((Cache, "get_recurrent_state", cached.hide))
    conv = "causal_conv1d_forward"
    patches += [(file, conv, _causal_conv) for file in _files_with(model, conv)]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(wrapped_in_this_thread(*patch, torch.compiler.is_dynamo_compiling))
        yield
    cached.require_taken()


def _token_by_token(
    cached: _CachedState,
    update: Callable[..., Tensor],
    unpatched: Callable[..., object],
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    **options: Any,
) -> object:
    state = cached.take(3)
    if state is None or not state.any():
        return unpatched(x, dt, A, B, C, **options)
    state = state.clone()  # `update` writes to it
    step = functools.partial(
        update, D=options["D"], dt_bias=options["delta_bias"], dt_softplus=options["delta_softplus"]
    )
    tokens = zip(*(each.unbind(2) for each in (x, dt, B, C, options["z"])), strict=True)
    return torch.stack([step(state, x, dt, A, b, c, z=z) for x, dt, b, c, z in tokens], 2), state


@contextlib.contextmanager
def continuing_from_state(model: torch.nn.Module) -> Iterator[None]:
    """Correct a reference run of Mamba 1, whose scan of several tokens starts from zeros.

    Where the cache has a state, the model's own step for a single token runs on each in turn.
    """
    cached = _CachedState()
    with contextlib.ExitStack() as stack:
        for file in _files_with(model, _MAMBA_1):
            from transformers.cache_utils import Cache

            scan = functools.partial(_token_by_token, cached, file.mamba_selective_state_update)
            stack.enter_context(wrapped_in_this_thread(file, _MAMBA_1, scan))
            stack.enter_context(
                wrapped_in_this_thread(Cache, "get_recurrent_state", cached.observe)
            )
        yield


def notes(model: torch.nn.Module) -> list[str]:
    """Return what the report should say about these patches."""
    note = (
        "Given several tokens and a cache, transformers' Mamba layers drop the cached state. The "
        "graph continues from it, and is compared with PyTorch run on one token at a time."
    )
    return [note] if _files_with(model, _MAMBA_1) else []
