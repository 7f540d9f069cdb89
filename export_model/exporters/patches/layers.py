"""Traceable replacements for the layers of transformers and diffusers that loop or branch.

They are in place only while a model is traced, so the reference is still the model's own code.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from export_model.exporters.patches import detectors, encoders, images, mixers
from export_model.exporters.patches.builtin_functions import Patch, patched
from export_model.exporters.patches.experts import chosen_experts, is_experts_module


def _dense_expert_modules(layer: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Any:
    """Run every expert on every token, and give those that were not chosen a weight of 0."""
    chosen, weights = (x.reshape(-1, layer.num_activated_experts) for x in (chosen, weights))
    return sum(
        expert(states) * ((chosen == number) * weights).sum(1, keepdim=True)
        for number, expert in enumerate(layer.experts)
    )


def _causal_frame_mask(
    layer: object, frames: int, pixels: int, dtype: object, device: object, batch_size: int
) -> Tensor:
    frame = torch.arange(frames * pixels) // pixels
    return (frame <= frame[:, None]).expand(batch_size, -1, -1)


def _norm_all_frames(layer: Any, video: Tensor) -> Tensor:
    frames = layer.norm_layer(video.transpose(1, 2).flatten(0, 1))
    return frames.unflatten(0, (video.shape[0], -1)).transpose(1, 2)


def _dynamic_rope(layer: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Apply dynamic RoPE scaling as the layer's next call would, with no branch on positions."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    length = position_ids.max() + 1
    is_short = length < layer.original_max_seq_len
    length = length.clamp(min=layer.max_seq_len_cached)
    scaled, _ = ROPE_INIT_FUNCTIONS["dynamic"](layer.config, x.device, seq_len=length)
    frequencies = torch.where(is_short, layer.original_inv_freq, scaled)
    with patched([(layer._buffers, "inv_freq", frequencies)]):
        return type(layer).forward(layer, x, position_ids)


_DIFFUSERS_PATCHES: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "HunyuanVideo15AttnBlock": ("prepare_causal_attention_mask", _causal_frame_mask),
    "MochiChunkedGroupNorm3D": ("forward", _norm_all_frames),
    "MOEFeedForwardSwiGLU": ("moe_infer", _dense_expert_modules),
}
"""By class name: a method that loops over frames or tokens, and its replacement."""


def _is_from_transformers(layer: torch.nn.Module) -> bool:
    return type(layer).__module__.startswith("transformers.models.")


def _loop_patches(model: torch.nn.Module) -> Iterator[tuple[object, str, Callable[..., Tensor]]]:
    """Yield each layer that loops, with the name of that method and its replacement."""
    for layer in model.modules():
        cls = type(layer)
        if is_experts_module(layer):
            yield layer, "forward", chosen_experts
        elif _is_from_transformers(layer) and hasattr(layer, "_deepstack_process"):
            yield layer, "_deepstack_process", images.add_deepstack
        elif cls.__name__ in _DIFFUSERS_PATCHES and cls.__module__.startswith("diffusers"):
            yield layer, *_DIFFUSERS_PATCHES[cls.__name__]


def patch_notes(model: torch.nn.Module) -> list[str]:
    """Return what the report should say about this model's patches."""
    is_dense = any(f is _dense_expert_modules for *_, f in _loop_patches(model))
    note = "Every expert runs on every token, so the graph does more arithmetic than PyTorch."
    return ([note] if is_dense else []) + mixers.notes(model)


@contextlib.contextmanager
def patched_layers(model: torch.nn.Module, is_users_code: bool) -> Iterator[None]:
    """Patch the layers of the model that torch.export could not follow."""
    patches: list[Patch] = [
        (vars(layer), method, functools.partial(replacement, layer))
        for layer, method, replacement in _loop_patches(model)
    ]
    for layer in filter(_is_from_transformers, model.modules()):
        if vars(layer).get("rope_type") == "dynamic":
            patches.append((vars(layer), "rope_type", "default"))
            # The scaling starts only past the model's last position, which our exports refuse.
            if is_users_code:
                patches.append((vars(layer), "forward", functools.partial(_dynamic_rope, layer)))
    with (
        encoders.patched_encoders(),
        mixers.patched_mixers(model),
        detectors.patched_torchvision(),
        patched(patches),
    ):
        yield
