"""The encoder and the decoder of diffusers' AutoencoderKL and AutoencoderTiny."""

from __future__ import annotations

import dataclasses

import diffusers
import numpy as np
from diffusers.configuration_utils import FrozenDict

from export_model.data import sample_media
from export_model.data.synthetic import SampleContext
from export_model.exporters.spec import CaptureSpec, LazyModule, Tensors
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint
from export_model.models.diffusers.unet import IMAGE, downscale_factor
from export_model.models.family import BATCH, Axis, Family
from export_model.models.opening import open_checkpoint
from export_model.shapes.arrays import Arrays

_TINY = "AutoencoderTiny"


def specify_decoder(request: Request) -> CaptureSpec:
    """Specify a graph that takes latents which are already unscaled, as `decode` does."""
    checkpoint, module = _open(request)
    config = module.get().config
    factor, axes = downscale_factor(config.block_out_channels), _latent_axes(config)

    def make_inputs(context: SampleContext) -> Arrays:
        shape = ("batch", config.latent_channels, "height", "width")
        latents = 1.5 * sample_media.images(context, *shape) + 0.5 * context.normal(*shape)
        scale, shift = np.float32(config.scaling_factor), np.float32(config.shift_factor or 0)
        return {"latent_sample": latents / scale + shift}

    def call(vae: diffusers.ModelMixin, inputs: Tensors) -> Tensors:
        return {"sample": vae.decode(inputs["latent_sample"], return_dict=False)[0]}

    outputs = {"sample": {0: "batch", 2: f"height * {factor}", 3: f"width * {factor}"}}
    family = Family(checkpoint, module, call, axes, {"latent_sample": IMAGE}, make_inputs, outputs)
    return family.specify(request)


def specify_encoder(request: Request) -> CaptureSpec:
    """Specify a graph with no random op: for AutoencoderKL, the mean and the log variance."""
    checkpoint, module = _open(request)
    config = module.get().config
    factor, axes = downscale_factor(config.block_out_channels), _latent_axes(config)
    for side in ("height", "width"):
        axes[side] = Axis(*(factor * size for size in dataclasses.astuple(axes[side])[:3]))
    name = "latents" if checkpoint.class_name == _TINY else "latent_parameters"

    def make_inputs(context: SampleContext) -> Arrays:
        return {
            "sample": sample_media.images(context, "batch", config.in_channels, "height", "width")
        }

    def call(vae: diffusers.ModelMixin, inputs: Tensors) -> Tensors:
        (encoded,) = vae.encode(inputs["sample"], return_dict=False)
        return {name: getattr(encoded, "parameters", encoded)}

    outputs = {name: {0: "batch", 2: f"height // {factor}", 3: f"width // {factor}"}}
    family = Family(checkpoint, module, call, axes, {"sample": IMAGE}, make_inputs, outputs)
    return family.specify(request)


def _open(request: Request) -> tuple[Checkpoint, LazyModule]:
    checkpoint = open_checkpoint(request, "vae")
    checkpoint.require(request.kind, ["AutoencoderKL", _TINY])
    cls = diffusers.AutoencoderTiny if checkpoint.class_name == _TINY else diffusers.AutoencoderKL
    return checkpoint, checkpoint.on_demand(cls)


def _latent_axes(config: FrozenDict) -> dict[str, Axis]:
    factor = downscale_factor(config.block_out_channels)
    sides = np.broadcast_to(config.get("sample_size", 64 * factor), 2)
    height, width = (max(int(size) // factor, 1) for size in sides)
    return {"batch": BATCH, "height": Axis(height, 6, 9), "width": Axis(width, 10, 7)}
