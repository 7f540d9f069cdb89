"""Model patches for nn.TransformerEncoder and its layer.

In eval mode without gradients they take a fast path, which cannot be traced and gives other results
than the slow one. The patches give the fast path's results wherever torch would take it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from export_model.exporters import torch_internals
from export_model.patching import wrapped_in_this_thread


def _is_fast(layer: nn.Module, src: Tensor) -> bool:
    return torch.backends.mha.get_fastpath_enabled() and not layer.training and src.ndim == 3


def _encoder_forward(
    unpatched: Callable[..., Tensor],
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Run the encoder. The fast path skips padded rows, which are zeros before the last norm."""
    # torch reads a mask's values to see whether it is causal. Just applying it gives the same.
    is_causal = is_causal is True
    is_nested = getattr(encoder, "use_nested_tensor", False) and _is_fast(encoder.layers[0], src)
    if not is_nested or mask is not None or src_key_padding_mask is None:
        return unpatched(encoder, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask.bool()
    skipped = torch.arange(src.shape[1]) >= (~padding).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):  # one gap anywhere turns it off for the whole batch
        skipped = skipped & (skipped == padding).all()
    else:
        padding = skipped
    padding = padding & ~skipped[:, :1]  # an empty sequence must not give NaN
    x = src.masked_fill(skipped[..., None], 0)
    for layer in encoder.layers:
        x = layer(x, src_mask=None, is_causal=is_causal, src_key_padding_mask=padding)
    x = x.masked_fill(skipped[..., None], 0)
    return x if encoder.norm is None else encoder.norm(x)


def _layer_forward(
    unpatched: Callable[..., Tensor],
    layer: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """Run one layer. The fast path casts masks to bool, and gives NaN for a fully masked row."""
    attention = layer.self_attn
    if not (
        (src_mask is not None or src_key_padding_mask is not None)
        and _is_fast(layer, src)
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention.kdim == attention.vdim == attention.embed_dim
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not any(x._forward_hooks or x._forward_pre_hooks for x in layer.modules())
    ):
        return unpatched(layer, src, src_mask, src_key_padding_mask, is_causal)
    mask, padding = (None if x is None else x.bool() for x in (src_mask, src_key_padding_mask))
    masked: Any = False if padding is None else padding[:, None, None]
    if mask is not None:
        heads = mask.unflatten(0, (-1, attention.num_heads)) if mask.ndim == 3 else mask[None, None]
        masked = heads if padding is None else heads | masked
    result = unpatched(layer, src, mask, padding, False)
    return result.masked_fill(masked.all(3).any(1)[..., None], torch.nan)


@contextlib.contextmanager
def patched_encoders() -> Iterator[None]:
    """Apply the patches, for a trace."""
    in_dynamo = torch.compiler.is_dynamo_compiling
    with (
        wrapped_in_this_thread(nn.TransformerEncoder, "forward", _encoder_forward, in_dynamo),
        wrapped_in_this_thread(nn.TransformerEncoderLayer, "forward", _layer_forward, in_dynamo),
    ):
        yield


def _without_function_modes(
    unpatched: Callable[..., Tensor], *args: object, **kwargs: object
) -> Tensor:
    with torch_internals.no_function_modes():
        return unpatched(*args, **kwargs)


@contextlib.contextmanager
def with_fast_path() -> Iterator[None]:
    """Let a reference run take the fast path, which any TorchFunctionMode would turn off."""
    with (
        wrapped_in_this_thread(nn.TransformerEncoder, "forward", _without_function_modes),
        wrapped_in_this_thread(nn.TransformerEncoderLayer, "forward", _without_function_modes),
    ):
        yield
