"""Diffusion transformers: SD3, Flux and PixArt."""

from __future__ import annotations

import functools

import diffusers
import numpy as np
from diffusers.configuration_utils import FrozenDict

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.inference.diffusers.binding import unflatten
from export_model.kinds import Request
from export_model.models.diffusers.unet import IMAGE, TEXT, noisy_latents, repeat_for_batch
from export_model.models.family import BATCH, Axis, Family
from export_model.models.opening import open_checkpoint
from export_model.shapes.arrays import Arrays

_BATCHED = ("pooled_projections", "timestep", "guidance", "resolution", "aspect_ratio")
COMMON_AXES = {
    "encoder_hidden_states": {0: "batch", 1: "sequence"},
    "encoder_attention_mask": {0: "batch", 1: "sequence"},
    "txt_ids": {0: "sequence"},
    "img_ids": {0: "tokens"},
    **{name: {0: "batch"} for name in _BATCHED},
}


def _sd3_inputs(config: FrozenDict, context: SampleContext) -> Arrays:
    return {
        "hidden_states": noisy_latents(context, config),
        "encoder_hidden_states": synthetic.text_states(context, config.joint_attention_dim),
        "pooled_projections": context.normal("batch", config.pooled_projection_dim),
        "timestep": repeat_for_batch(context, 1000 * context.noise_level)[:, 0],
    }


def _flux_inputs(config: FrozenDict, context: SampleContext) -> Arrays:
    # The image comes as a sequence of packed patches, each with its row and column.
    tokens = np.arange(context.sizes["tokens"], dtype=np.float32)
    patches = context.normal("batch", "tokens", config.in_channels)
    inputs = {
        "hidden_states": synthetic.add_diffusion_noise(context, patches),
        "encoder_hidden_states": synthetic.text_states(context, config.joint_attention_dim),
        "pooled_projections": context.normal("batch", config.pooled_projection_dim),
        "timestep": repeat_for_batch(context, context.noise_level)[:, 0],
        "txt_ids": np.zeros(context.shape("sequence", 3), np.float32),
        "img_ids": np.stack([0 * tokens, *np.divmod(tokens, int(len(tokens) ** 0.5))], axis=1),
    }
    if config.guidance_embeds:
        inputs["guidance"] = repeat_for_batch(context, 3.5)[:, 0]
    return inputs


def _pixart_inputs(config: FrozenDict, context: SampleContext) -> Arrays:
    height, width, length = context.shape("height", "width", "sequence")
    latents = noisy_latents(context, config)
    text = synthetic.text_states(context, config.caption_channels or config.cross_attention_dim)
    last_token = context.rng.integers(length, size=context.shape("batch", 1))
    inputs = {
        "hidden_states": latents,
        "encoder_hidden_states": text,
        "encoder_attention_mask": (np.arange(length) <= last_token).astype(np.int64),
        "timestep": repeat_for_batch(context, 999 * context.noise_level)[:, 0],
    }
    takes_size = config.use_additional_conditions
    if takes_size or (takes_size is None and config.sample_size == 128):
        inputs["resolution"] = repeat_for_batch(context, 8 * height, 8 * width)
        inputs["aspect_ratio"] = repeat_for_batch(context, height / width)
    return inputs


INPUTS = {
    "SD3Transformer2DModel": _sd3_inputs,
    "FluxTransformer2DModel": _flux_inputs,
    "PixArtTransformer2DModel": _pixart_inputs,
}


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request, "transformer")
    checkpoint.require(request.kind, list(INPUTS))
    module = checkpoint.on_demand(getattr(diffusers, checkpoint.class_name))
    config, axes = module.get().config, {"batch": BATCH, "sequence": TEXT}
    if "sample_size" in config:
        patch, max_patches = config.patch_size, config.get("pos_embed_max_size")
        sizes = [min(count, (max_patches or 99) - 1) * patch for count in (3, 6, 5, 2)]
        if sizes[1] == sizes[0]:
            sizes[1] += patch
        limit = max_patches and max_patches * patch
        axes["height"] = Axis(config.sample_size, sizes[0], sizes[1], patch, limit)
        axes["width"] = Axis(config.sample_size, sizes[2], sizes[3], patch, limit)
        image = IMAGE
    else:
        axes["tokens"], image = Axis(1024, 20, 36), {0: "batch", 1: "tokens"}

    def call(model: diffusers.ModelMixin, inputs: Tensors) -> Tensors:
        return {"out_hidden_states": model(**unflatten(inputs), return_dict=False)[0]}

    make_inputs = functools.partial(INPUTS[checkpoint.class_name], config)
    input_axes, output_axes = COMMON_AXES | {"hidden_states": image}, {"out_hidden_states": image}
    family = Family(checkpoint, module, call, axes, input_axes, make_inputs, output_axes)
    return family.specify(request)
