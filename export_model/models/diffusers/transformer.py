"""Diffusion transformers: SD3, Flux and PixArt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import diffusers
import numpy as np

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.inference.diffusers.calls import nested
from export_model.kinds import Request
from export_model.models.checkpoint import open_checkpoint
from export_model.models.diffusers.unet import IMAGE, TEXT
from export_model.models.family import BATCH, Axis, Family
from export_model.shapes.arrays import Arrays

_TEXT = {0: "batch", 1: "sequence"}
COMMON_AXES = {
    "encoder_hidden_states": _TEXT,
    "encoder_attention_mask": _TEXT,
    "txt_ids": {0: "sequence"},
    "img_ids": {0: "tokens"},
    **{
        name: {0: "batch"}
        for name in ("pooled_projections", "timestep", "guidance", "resolution", "aspect_ratio")
    },
}


def _latents(d: SampleContext, config: Any) -> np.ndarray:
    return synthetic.noised(d, synthetic.images(d, "batch", config.in_channels, "height", "width"))


def _each(d: SampleContext, *values: float) -> np.ndarray:
    return np.tile(np.array(values, np.float32), (d.sizes["batch"], 1))


def _sd3(d: SampleContext, config: Any) -> Arrays:
    return {
        "hidden_states": _latents(d, config),
        "encoder_hidden_states": synthetic.text_states(d, config.joint_attention_dim),
        "pooled_projections": d.normal("batch", config.pooled_projection_dim),
        "timestep": _each(d, 1000 * d.noise_level)[:, 0],
    }


def _flux(d: SampleContext, config: Any) -> Arrays:
    """The image comes as a sequence of packed patches, each with its row and column."""
    tokens = np.arange(d.sizes["tokens"], dtype=np.float32)
    inputs = {
        "hidden_states": synthetic.noised(d, d.normal("batch", "tokens", config.in_channels)),
        "encoder_hidden_states": synthetic.text_states(d, config.joint_attention_dim),
        "pooled_projections": d.normal("batch", config.pooled_projection_dim),
        "timestep": _each(d, d.noise_level)[:, 0],
        "txt_ids": np.zeros(d.shape("sequence", 3), np.float32),
        "img_ids": np.stack([0 * tokens, *np.divmod(tokens, int(len(tokens) ** 0.5))], axis=1),
    }
    return inputs | ({"guidance": _each(d, 3.5)[:, 0]} if config.guidance_embeds else {})


def _pixart(d: SampleContext, config: Any) -> Arrays:
    height, width, length = d.shape("height", "width", "sequence")
    inputs = {
        "hidden_states": _latents(d, config),
        "encoder_hidden_states": synthetic.text_states(
            d, config.caption_channels or config.cross_attention_dim
        ),
        "encoder_attention_mask": (
            np.arange(length) <= d.rng.integers(length, size=d.shape("batch", 1))
        ).astype(np.int64),
        "timestep": _each(d, 999 * d.noise_level)[:, 0],
    }
    sized = config.use_additional_conditions or (
        config.use_additional_conditions is None and config.sample_size == 128
    )
    return inputs | (
        {"resolution": _each(d, 8 * height, 8 * width), "aspect_ratio": _each(d, height / width)}
        if sized
        else {}
    )


INPUTS: dict[str, Callable[[SampleContext, Any], Arrays]] = {
    "SD3Transformer2DModel": _sd3,
    "FluxTransformer2DModel": _flux,
    "PixArtTransformer2DModel": _pixart,
}


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request, "transformer")
    checkpoint.require(request.kind, list(INPUTS))
    module = checkpoint.on_demand(getattr(diffusers, checkpoint.class_name))
    config, inputs = module.get().config, INPUTS[checkpoint.class_name]
    axes = {"batch": BATCH, "sequence": TEXT}
    if "sample_size" in config:
        patch, most = config.patch_size, config.get("pos_embed_max_size")
        sizes = [min(count, (most or 99) - 1) * patch for count in (3, 6, 5, 2)]
        limit = most and most * patch
        axes["height"] = Axis(
            config.sample_size, sizes[0], sizes[1] + patch * (sizes[0] == sizes[1]), patch, limit
        )
        axes["width"] = Axis(config.sample_size, sizes[2], sizes[3], patch, limit)
        image = IMAGE
    else:
        axes["tokens"], image = Axis(1024, 20, 36), {0: "batch", 1: "tokens"}

    def call(model: Any, given: Tensors) -> Tensors:
        return {"out_hidden_states": model(**nested(given), return_dict=False)[0]}

    input_axes = COMMON_AXES | {"hidden_states": image}
    return Family(
        checkpoint,
        module,
        call,
        axes,
        input_axes,
        lambda d: inputs(d, config),
        {"out_hidden_states": image},
    ).specify(request)
