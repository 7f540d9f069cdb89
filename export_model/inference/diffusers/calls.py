"""Between diffusers' keyword arguments and a graph's flat, named tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

DOWN = "down_block_additional_residuals"
MIDDLE = "mid_block_additional_residual"
_ADDED = ("text_embeds", "time_ids", "resolution", "aspect_ratio")
_AT_EVERY_STEP = {"controlnet", "unet", "transformer", "unconditional_transformer"}
_RESULT_FORMAT = ("return_dict", "output_hidden_states")

VAE_INPUTS = {"vae_decoder": "latent_sample", "vae_encoder": "sample"}
"""The name of each graph's first input, whatever the VAE's own method calls it."""


def nested(inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """A graph's inputs as the keyword arguments of a denoiser or ControlNet."""
    arguments: dict[str, Any] = {}
    for name, tensor in inputs.items():
        if name in _ADDED:
            arguments.setdefault("added_cond_kwargs", {})[name] = tensor
        elif name.startswith(f"{DOWN}."):
            arguments[DOWN] = (*arguments.get(DOWN, ()), tensor)
        else:
            arguments[name] = tensor
    return arguments


def flat(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments under a graph's input names. What asks for nothing is left out."""
    given = dict(arguments)
    given |= given.pop("added_cond_kwargs", None) or {}
    given |= {f"{DOWN}.{index}": tensor for index, tensor in enumerate(given.pop(DOWN, None) or ())}
    return {
        name: value
        for name, value in given.items()
        if name not in _RESULT_FORMAT
        and value is not None
        and value is not False
        and not (isinstance(value, dict) and not value)
    }


def take_turns(name: str, others: Iterable[str]) -> bool:
    """Whether these components are called in turn at every step, and so stay in memory together."""
    inside_one = len({each.partition(".")[0].partition("-")[0] for each in (name, *others)}) == 1
    return inside_one or {name, *others} <= _AT_EVERY_STEP
