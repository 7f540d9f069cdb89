"""diffusers' UNet2DModel and UNet2DConditionModel."""

from __future__ import annotations

import math
from typing import Any

import diffusers
import numpy as np
from diffusers.models.upsampling import Upsample2D

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.inference.diffusers.calls import DOWN, MIDDLE, nested
from export_model.kinds import Request
from export_model.models.checkpoint import open_checkpoint
from export_model.models.family import BATCH, Axis, Family, image_axes
from export_model.shapes.arrays import Arrays

CLASSES = ["UNet2DModel", "UNet2DConditionModel"]
IMAGE = {0: "batch", 2: "height", 3: "width"}
INPUT_AXES = {
    "sample": IMAGE,
    "encoder_hidden_states": {0: "batch", 1: "sequence"},
    **{name: {0: "batch"} for name in ("text_embeds", "time_ids", "timestep_cond", "class_labels")},
}
TEXT = Axis(natural=77, traced=7, other=12)


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request, "unet")
    checkpoint.require(request.kind, CLASSES)
    module = checkpoint.on_demand(getattr(diffusers, checkpoint.class_name))
    config = module.get().config
    conditional = checkpoint.class_name == "UNet2DConditionModel"
    factor = 2 ** (len(config.block_out_channels) - 1)
    size = config.sample_size or 8 * factor
    axes = {
        "batch": BATCH,
        **image_axes(size, factor, 1 if _takes_any_size(module.get()) else factor),
    }
    if conditional:
        axes["sequence"] = TEXT

    if request.residuals and not conditional:
        raise InputError("UNet2DModel takes no ControlNet residuals.", "Drop --residuals.")
    controlled = request.residuals or MIDDLE in request.sample_names()

    def draw(d: SampleContext) -> Arrays:
        residuals = _draw_residuals(d, config) if controlled else {}
        return draw_inputs(d, config, conditional) | residuals

    input_axes = INPUT_AXES | residual_axes(config)
    family = Family(checkpoint, module, _call, axes, input_axes, draw, {"out_sample": IMAGE})
    return family.specify(request)


def _takes_any_size(unet: Any) -> bool:
    """Only the conditional class's plain upsamplers are told the size of the skip connection."""
    layers = [
        layer for block in unet.up_blocks for layer in getattr(block, "upsamplers", None) or ()
    ]
    plain = all(isinstance(layer, Upsample2D) for layer in layers)
    return plain and isinstance(unet, diffusers.UNet2DConditionModel)


def _residuals(config: Any) -> dict[str, tuple[int, int]]:
    """Each skip connection's channels, and how many times smaller than the input it is."""
    widths = config.block_out_channels
    skips = [(widths[0], 1)]
    for level, layers in enumerate(np.broadcast_to(config.layers_per_block, len(widths))):
        skips += [(widths[level], 2**level)] * layers + [(widths[level], 2 ** (level + 1))]
    skips.pop()  # the last block does not downsample
    return {f"{DOWN}.{index}": skip for index, skip in enumerate(skips)} | {MIDDLE: skips[-1]}


def _draw_residuals(d: SampleContext, config: Any) -> Arrays:
    drawn = {}
    for name, (channels, shrunk) in _residuals(config).items():
        height, width = (math.ceil(size / shrunk) for size in d.shape("height", "width"))
        drawn[name] = 0.5 * d.normal("batch", channels, height, width)
    return drawn


def residual_axes(config: Any) -> dict[str, dict[int, str]]:
    return {
        name: {
            axis: size if shrunk == 1 or not axis else f"({size} + {shrunk - 1}) // {shrunk}"
            for axis, size in IMAGE.items()
        }
        for name, (_, shrunk) in _residuals(config).items()
    }


def _call(unet: Any, inputs: Tensors) -> Tensors:
    given = nested(inputs)
    if unet.config.get("time_embedding_type") == "learned":
        given["timestep"] = given["timestep"].long()
    return {"out_sample": unet(**given, return_dict=False)[0]}


def draw_inputs(d: SampleContext, config: Any, conditional: bool) -> Arrays:
    clean = synthetic.images(d, "batch", config.in_channels, "height", "width")
    inputs = {"sample": synthetic.noised(d, clean), "timestep": synthetic.timestep(d)}
    if config.get("time_embedding_type") == "fourier":
        inputs["timestep"] = np.array(
            [0.01 * 5000**d.noise_level], np.float32
        )  # a noise level, above 0
    elif config.get("time_embedding_type") == "learned":
        inputs["timestep"] = np.array(
            [round((config.num_train_timesteps - 1) * d.noise_level)], np.float32
        )
    if conditional:
        inputs |= _conditioning(d, config)
    return inputs | _class_labels(d, config)


def _conditioning(d: SampleContext, config: Any) -> Arrays:
    for key, known in (
        ("addition_embed_type", ("text", "text_time")),
        ("encoder_hid_dim_type", ("text_proj",)),
    ):
        if config.get(key) not in (None, *known):
            raise InputError(
                f"This model's {key} is '{config[key]}', whose inputs are not known here.",
                "Export it as FILE.py:FACTORY, with example inputs of your own.",
            )
    width = config.get("encoder_hid_dim") or int(np.ravel(config.cross_attention_dim)[0])
    inputs = {"encoder_hidden_states": synthetic.text_states(d, width)}
    if config.get("addition_embed_type") == "text_time":
        total, each = config.projection_class_embeddings_input_dim, config.addition_time_embed_dim
        # SDXL's refiner has an aesthetic score in place of the target size, and so five ids.
        refiner = total - 5 * each == width
        height, breadth = (8 * size for size in d.shape("height", "width"))
        ids = [height, breadth, 0, 0, 6] if refiner else [height, breadth, 0, 0, height, breadth]
        inputs["text_embeds"] = d.normal("batch", total - len(ids) * each)
        inputs["time_ids"] = np.tile(np.array(ids, np.float32), (d.sizes["batch"], 1))
    if config.get("time_cond_proj_dim"):
        inputs["timestep_cond"] = np.sin(3 * d.normal("batch", config.time_cond_proj_dim))
    return inputs


def _class_labels(d: SampleContext, config: Any) -> Arrays:
    form = config.get("class_embed_type")
    if form == "timestep" or (form is None and config.get("num_class_embeds")):
        return {
            "class_labels": d.rng.integers(
                config.get("num_class_embeds") or 1000, size=d.shape("batch")
            )
        }
    if form == "identity":
        width = config.get("time_embedding_dim") or 4 * config.block_out_channels[0]
        return {"class_labels": d.normal("batch", width)}
    if form is not None:
        return {"class_labels": d.normal("batch", config.projection_class_embeddings_input_dim)}
    return {}
