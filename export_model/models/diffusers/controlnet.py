"""diffusers' ControlNetModel. Its outputs have the names of the UNet inputs that they feed."""

from __future__ import annotations

from typing import Any

import diffusers
import numpy as np

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.inference.diffusers.calls import nested
from export_model.kinds import Request
from export_model.models.checkpoint import open_checkpoint
from export_model.models.diffusers import unet
from export_model.models.family import BATCH, Family, image_axes
from export_model.shapes.arrays import Arrays


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request, "controlnet")
    checkpoint.require(request.kind, ["ControlNetModel"])
    module = checkpoint.on_demand(diffusers.ControlNetModel)
    config = module.get().config
    factor, zoom = (
        2 ** (len(each) - 1)
        for each in (config.block_out_channels, config.conditioning_embedding_out_channels)
    )
    axes = {"batch": BATCH, **image_axes(8 * factor, factor), "sequence": unet.TEXT}
    residuals = unet.residual_axes(config)

    def draw(d: SampleContext) -> Arrays:
        size = (zoom * each for each in d.shape("height", "width"))
        picture = synthetic.images(d, "batch", config.conditioning_channels, *size) / 2 + 0.5
        control = {
            "controlnet_cond": picture,
            "conditioning_scale": np.array([0.5 + d.noise_level], np.float32),
        }
        return unet.draw_inputs(d, config, conditional=True) | control

    def call(model: Any, inputs: Tensors) -> Tensors:
        down, middle = model(**nested(inputs), return_dict=False)
        return dict(zip(residuals, (*down, middle), strict=True))

    input_axes = unet.INPUT_AXES | {
        "controlnet_cond": {0: "batch", 2: f"height * {zoom}", 3: f"width * {zoom}"}
    }
    return Family(checkpoint, module, call, axes, input_axes, draw, residuals).specify(request)
