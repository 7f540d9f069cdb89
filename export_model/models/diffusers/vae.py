"""The two halves of diffusers' AutoencoderKL and AutoencoderTiny."""

from __future__ import annotations

import dataclasses
from typing import Any

import diffusers
import numpy as np

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.exporters.spec import CaptureSpec, LazyModule, Tensors
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint, open_checkpoint
from export_model.models.diffusers.unet import IMAGE
from export_model.models.family import BATCH, Axis, Family
from export_model.shapes.arrays import Arrays

_TINY = "AutoencoderTiny"


def specify_decoder(request: Request) -> CaptureSpec:
    """Takes latents that are already unscaled, as `AutoencoderKL.decode` does."""
    checkpoint, module = _open(request)
    config = module.get().config
    factor, axes = _factor(config), _latent_axes(config)

    def draw(d: SampleContext) -> Arrays:
        shape = ("batch", config.latent_channels, "height", "width")
        unit = 1.5 * synthetic.images(d, *shape) + 0.5 * d.normal(*shape)
        scale, shift = np.float32(config.scaling_factor), np.float32(config.shift_factor or 0)
        return {"latent_sample": unit / scale + shift}

    def call(vae: Any, inputs: Tensors) -> Tensors:
        return {"sample": vae.decode(inputs["latent_sample"], return_dict=False)[0]}

    result = {"sample": {0: "batch", 2: f"height * {factor}", 3: f"width * {factor}"}}
    family = Family(checkpoint, module, call, axes, {"latent_sample": IMAGE}, draw, result)
    return family.specify(request)


def specify_encoder(request: Request) -> CaptureSpec:
    """AutoencoderKL's gives the mean and the log variance, so the graph holds no random op."""
    checkpoint, module = _open(request)
    config = module.get().config
    factor, axes = _factor(config), _latent_axes(config)
    for name in ("height", "width"):
        axes[name] = Axis(*(factor * size for size in dataclasses.astuple(axes[name])[:3]))

    def draw(d: SampleContext) -> Arrays:
        return {"sample": synthetic.images(d, "batch", config.in_channels, "height", "width")}

    name = "latents" if checkpoint.class_name == _TINY else "latent_parameters"

    def call(vae: Any, inputs: Tensors) -> Tensors:
        (encoded,) = vae.encode(inputs["sample"], return_dict=False)
        return {name: getattr(encoded, "parameters", encoded)}

    result = {name: {0: "batch", 2: f"height // {factor}", 3: f"width // {factor}"}}
    return Family(checkpoint, module, call, axes, {"sample": IMAGE}, draw, result).specify(request)


def _open(request: Request) -> tuple[Checkpoint, LazyModule]:
    checkpoint = open_checkpoint(request, "vae")
    checkpoint.require(request.kind, ["AutoencoderKL", _TINY])
    is_tiny = checkpoint.class_name == _TINY
    return checkpoint, checkpoint.on_demand(
        getattr(diffusers, _TINY if is_tiny else "AutoencoderKL")
    )


def _factor(config: Any) -> int:
    return int(2 ** (len(config.block_out_channels) - 1))


def _latent_axes(config: Any) -> dict[str, Axis]:
    sides = np.broadcast_to(config.get("sample_size", 64 * _factor(config)), 2)
    height, width = (max(int(size) // _factor(config), 1) for size in sides)
    return {"batch": BATCH, "height": Axis(height, 6, 9), "width": Axis(width, 10, 7)}
