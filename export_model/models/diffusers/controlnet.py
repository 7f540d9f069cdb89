"""diffusers' ControlNetModel. Its outputs have the names of the UNet inputs that they feed."""

from __future__ import annotations

import diffusers
import numpy as np

from export_model.data import sample_media
from export_model.data.synthetic import SampleContext
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.inference.diffusers.binding import unflatten
from export_model.kinds import Request
from export_model.models.diffusers import unet
from export_model.models.family import BATCH, Family, image_axes
from export_model.models.opening import open_checkpoint
from export_model.shapes.arrays import Arrays


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request, "controlnet")
    checkpoint.require(request.kind, ["ControlNetModel"])
    module = checkpoint.on_demand(diffusers.ControlNetModel)
    config = module.get().config
    factor = unet.downscale_factor(config.block_out_channels)
    scale = unet.downscale_factor(config.conditioning_embedding_out_channels)
    axes = {"batch": BATCH, **image_axes(8 * factor, factor), "sequence": unet.TEXT}
    residuals = unet.residual_axes(config)

    def make_inputs(context: SampleContext) -> Arrays:
        size = (scale * side for side in context.shape("height", "width"))
        image = sample_media.images(context, "batch", config.conditioning_channels, *size) / 2 + 0.5
        return unet.sample_inputs(context, config, conditional=True) | {
            "controlnet_cond": image,
            "conditioning_scale": np.array([0.5 + context.noise_level], np.float32),
        }

    def call(model: diffusers.ControlNetModel, inputs: Tensors) -> Tensors:
        down, mid = model(**unflatten(inputs), return_dict=False)
        return dict(zip(residuals, (*down, mid), strict=True))

    image_dims = {0: "batch", 2: f"height * {scale}", 3: f"width * {scale}"}
    input_axes = unet.INPUT_AXES | {"controlnet_cond": image_dims}
    family = Family(checkpoint, module, call, axes, input_axes, make_inputs, residuals)
    return family.specify(request)
