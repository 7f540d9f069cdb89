"""diffusers' UNet2DModel and UNet2DConditionModel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import diffusers
import numpy as np
from diffusers.configuration_utils import FrozenDict
from diffusers.models.upsampling import Upsample2D

from export_model.data import sample_media, synthetic
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.inference.diffusers.binding import DOWN_RESIDUALS, MID_RESIDUAL, unflatten
from export_model.kinds import Request
from export_model.models.family import BATCH, Axis, Family, image_axes
from export_model.models.opening import open_checkpoint
from export_model.shapes.arrays import Arrays

CLASSES = ["UNet2DModel", "UNet2DConditionModel"]
IMAGE = {0: "batch", 2: "height", 3: "width"}
INPUT_AXES = {
    "sample": IMAGE,
    "encoder_hidden_states": {0: "batch", 1: "sequence"},
    **{name: {0: "batch"} for name in ("text_embeds", "time_ids", "timestep_cond", "class_labels")},
}
TEXT = Axis(natural=77, traced=7, other=12)
_SUPPORTED = {"addition_embed_type": ["text", "text_time"], "encoder_hid_dim_type": ["text_proj"]}


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request, "unet")
    checkpoint.require(request.kind, CLASSES)
    module = checkpoint.on_demand(getattr(diffusers, checkpoint.class_name))
    config = module.get().config
    conditional = checkpoint.class_name == "UNet2DConditionModel"
    factor = downscale_factor(config.block_out_channels)
    multiple = 1 if conditional and _takes_any_size(module.get()) else factor
    axes = {"batch": BATCH, **image_axes(config.sample_size or 8 * factor, factor, multiple)}
    if conditional:
        axes["sequence"] = TEXT
    elif request.residuals:
        raise InputError("UNet2DModel takes no ControlNet residuals.", "Drop --residuals.")
    has_residuals = request.residuals or MID_RESIDUAL in request.sample_names()

    def make_inputs(context: SampleContext) -> Arrays:
        residuals = _sample_residuals(context, config) if has_residuals else {}
        return sample_inputs(context, config, conditional) | residuals

    input_axes = INPUT_AXES | residual_axes(config)
    family = Family(checkpoint, module, _call, axes, input_axes, make_inputs, {"out_sample": IMAGE})
    return family.specify(request)


def downscale_factor(block_channels: Sequence[int]) -> int:
    """Return how much these blocks shrink an image: each but the last halves it."""
    return 2 ** (len(block_channels) - 1)


def _takes_any_size(unet: diffusers.UNet2DConditionModel) -> bool:
    """Return whether all upsamplers are plain ones, which are told the skip connection's size."""
    upsamplers = (getattr(block, "upsamplers", None) or () for block in unet.up_blocks)
    return all(isinstance(layer, Upsample2D) for layers in upsamplers for layer in layers)


def _residuals(config: FrozenDict) -> dict[str, tuple[int, int]]:
    """Return each skip connection's channels, and its stride relative to the input."""
    widths = config.block_out_channels
    skips = [(widths[0], 1)]
    for level, layers in enumerate(np.broadcast_to(config.layers_per_block, len(widths))):
        skips += [(widths[level], 2**level)] * layers + [(widths[level], 2 ** (level + 1))]
    skips.pop()  # the last block does not downsample
    down = {f"{DOWN_RESIDUALS}.{index}": skip for index, skip in enumerate(skips)}
    return down | {MID_RESIDUAL: skips[-1]}


def _sample_residuals(context: SampleContext, config: FrozenDict) -> Arrays:
    residuals = {}
    for name, (channels, stride) in _residuals(config).items():
        height, width = (math.ceil(size / stride) for size in context.shape("height", "width"))
        residuals[name] = 0.5 * context.normal("batch", channels, height, width)
    return residuals


def residual_axes(config: FrozenDict) -> dict[str, dict[int, str]]:
    return {
        name: {
            axis: label if stride == 1 or axis == 0 else f"({label} + {stride - 1}) // {stride}"
            for axis, label in IMAGE.items()
        }
        for name, (_, stride) in _residuals(config).items()
    }


def _call(unet: diffusers.ModelMixin, inputs: Tensors) -> Tensors:
    arguments = unflatten(inputs)
    if unet.config.get("time_embedding_type") == "learned":
        arguments["timestep"] = arguments["timestep"].long()
    return {"out_sample": unet(**arguments, return_dict=False)[0]}


def noisy_latents(context: SampleContext, config: FrozenDict) -> np.ndarray:
    clean = sample_media.images(context, "batch", config.in_channels, "height", "width")
    return synthetic.add_diffusion_noise(context, clean)


def repeat_for_batch(context: SampleContext, *row: float) -> np.ndarray:
    return np.tile(np.array(row, np.float32), (context.sizes["batch"], 1))


def sample_inputs(context: SampleContext, config: FrozenDict, conditional: bool) -> Arrays:
    """Return synthetic inputs for a UNet or ControlNet with this config."""
    inputs = {"sample": noisy_latents(context, config), "timestep": synthetic.timestep(context)}
    if config.get("time_embedding_type") == "fourier":  # it takes a noise level, above 0
        inputs["timestep"] = np.array([0.01 * 5000**context.noise_level], np.float32)
    elif config.get("time_embedding_type") == "learned":
        step = round((config.num_train_timesteps - 1) * context.noise_level)
        inputs["timestep"] = np.array([step], np.float32)
    if conditional:
        inputs |= _conditioning(context, config)
    labels = _class_labels(context, config)
    return inputs if labels is None else inputs | {"class_labels": labels}


def _conditioning(context: SampleContext, config: FrozenDict) -> Arrays:
    for key, supported in _SUPPORTED.items():
        if config.get(key) not in (None, *supported):
            raise InputError(
                f"This model's {key} is '{config[key]}', whose inputs are not known here.",
                "Export it as FILE.py:FACTORY, with example inputs of your own.",
            )
    text_dim = config.get("encoder_hid_dim") or int(np.ravel(config.cross_attention_dim)[0])
    inputs = {"encoder_hidden_states": synthetic.text_states(context, text_dim)}
    if config.get("addition_embed_type") == "text_time":
        total, per_id = config.projection_class_embeddings_input_dim, config.addition_time_embed_dim
        size = [8 * side for side in context.shape("height", "width")]
        # SDXL's refiner has an aesthetic score in place of the target size, and so five ids.
        ids = [*size, 0, 0, 6] if total - 5 * per_id == text_dim else [*size, 0, 0, *size]
        inputs["text_embeds"] = context.normal("batch", total - len(ids) * per_id)
        inputs["time_ids"] = repeat_for_batch(context, *ids)
    if config.get("time_cond_proj_dim"):
        inputs["timestep_cond"] = np.sin(3 * context.normal("batch", config.time_cond_proj_dim))
    return inputs


def _class_labels(context: SampleContext, config: FrozenDict) -> np.ndarray | None:
    embedding, count = config.get("class_embed_type"), config.get("num_class_embeds")
    if embedding == "timestep" or (embedding is None and count):
        return context.rng.integers(count or 1000, size=context.shape("batch"))
    if embedding == "identity":
        dim = config.get("time_embedding_dim") or 4 * config.block_out_channels[0]
        return context.normal("batch", dim)
    if embedding is not None:
        return context.normal("batch", config.projection_class_embeddings_input_dim)
    return None
