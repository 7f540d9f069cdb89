"""Input binding: between a model's keyword arguments and the inputs of its family's graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

DOWN_RESIDUALS = "down_block_additional_residuals"
MID_RESIDUAL = "mid_block_additional_residual"
VAE_INPUTS = {"vae_decoder": "latent_sample", "vae_encoder": "sample"}
"""The name of each graph's first input, whatever the VAE's own method calls it."""
_ADDED_CONDITIONS = ("text_embeds", "time_ids", "resolution", "aspect_ratio")
_IN_DENOISING_LOOP = {"controlnet", "unet", "transformer", "unconditional_transformer"}
_RESULT_FORMAT = ("return_dict", "output_hidden_states")


def unflatten(inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Return a graph's inputs as the keyword arguments of a denoiser or ControlNet."""
    arguments: dict[str, Any] = {}
    for name, tensor in inputs.items():
        if name in _ADDED_CONDITIONS:
            arguments.setdefault("added_cond_kwargs", {})[name] = tensor
        elif name.startswith(f"{DOWN_RESIDUALS}."):
            arguments[DOWN_RESIDUALS] = (*arguments.get(DOWN_RESIDUALS, ()), tensor)
        else:
            arguments[name] = tensor
    return arguments


def flatten(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments under a graph's input names, leaving out None, False and `{}`."""
    flat = dict(arguments)
    flat |= flat.pop("added_cond_kwargs", None) or {}
    for index, tensor in enumerate(flat.pop(DOWN_RESIDUALS, None) or ()):
        flat[f"{DOWN_RESIDUALS}.{index}"] = tensor
    return {
        name: value
        for name, value in flat.items()
        if name not in _RESULT_FORMAT
        and not (value is None or value is False or (isinstance(value, dict) and not value))
    }


def graph_inputs(entry: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs, in their types and shapes, that the family's graph takes for a call."""
    inputs = flatten(arguments)
    first: Any = next(iter(inputs.values()), None)
    if entry in VAE_INPUTS:
        return {VAE_INPUTS[entry]: first}
    if "timestep" in inputs:
        steps = torch.as_tensor(inputs["timestep"]).float().reshape(-1)
        inputs["timestep"] = steps.expand(len(first)) if entry == "transformer" else steps.unique()
    if entry == "controlnet":
        scale = inputs.get("conditioning_scale", 1.0)
        inputs["conditioning_scale"] = torch.as_tensor(scale).float().reshape(1)
    return inputs


def share_a_loop(name: str, others: Iterable[str]) -> bool:
    """Return whether these graphs are called in turn at every step, and so stay loaded together."""
    owners = {each.partition(".")[0].partition("-")[0] for each in (name, *others)}
    return len(owners) == 1 or {name, *others} <= _IN_DENOISING_LOOP
