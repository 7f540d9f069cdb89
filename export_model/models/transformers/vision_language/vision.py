"""The families of the vision graph and of the embedding graph."""

from __future__ import annotations

import functools

import numpy as np
import torch
from PIL import Image
from transformers import ProcessorMixin

from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.exporters.spec import LazyModule
from export_model.inference.transformers.image_inputs import single_images
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import BATCH, Axis, Family
from export_model.models.transformers import preprocessing
from export_model.models.transformers.encoder import parameter_names
from export_model.models.transformers.vision_language import parts, prompts
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import EMBEDS
from export_model.shapes.vision_language import PIXELS

_IMAGE_SIZES = (*prompts.IMAGE_SIZES, (130, 170), (64, 100), (20, 20), (660, 620))
_IMAGE_TOKENS = "image_tokens"
_AXIS_NAMES = {2: ["patches"], 3: ["images", "patches"], 4: ["images", "", "height", "width"]}
"""By the rank of `pixel_values`, the name of each axis that may vary."""
_AXIS_NAMES[5] = ["images", "tiles", "", "height", "width"]


def vision_family(checkpoint: Checkpoint, module: LazyModule, processor: ProcessorMixin) -> Family:
    """Return the family of one image's features. Its axes vary as the processor's results do."""
    names = parameter_names(module.get().base_model.get_image_features)

    def processed(image: Image.Image) -> list[Arrays]:
        inputs = prompts.prompt_with(processor, [image]).inputs(processor)
        if PIXELS not in inputs or PIXELS not in names:
            cause = f"{type(module.get()).__name__} does not take its images as {PIXELS}."
            raise InputError(cause, parts.TEXT_ONLY_REMEDY)
        tiles = single_images({name: inputs[name] for name in names if name in inputs})
        return [{name: x.numpy() for name, x in tile.items()} for tile in tiles]

    # Black and white in turn, which also shows the range of the processor's values.
    plain = [Image.new("RGB", x[::-1], "#fff" if i % 2 else 0) for i, x in enumerate(_IMAGE_SIZES)]
    probes = [processed(image)[0] for image in plain]
    input_axes = _varying_axes(probes)
    sizes = [{x: probe[PIXELS].shape[i] for i, x in input_axes[PIXELS].items()} for probe in probes]

    def draw(context: SampleContext) -> Arrays:
        fitting = [x for x, axes in zip(_IMAGE_SIZES, sizes, strict=True) if axes == context.sizes]
        if not fitting:
            raise ValueError("No image is known that the processor gives these sizes for.")
        tiles = processed(prompts.photograph(context, fitting[context.index % len(fitting)]))
        return tiles[context.rng.integers(len(tiles)) if context.index % 2 else -1]

    traced = sizes[1]
    other = next((x for x in sizes if not x.items() & traced.items()), sizes[0])
    axes = {axis: Axis(sizes[0][axis], traced[axis], other[axis]) for axis in traced}
    family = Family(checkpoint, module, parts.image_features, axes, input_axes, draw)
    family.variant, family.max_saved_samples = "vision", 1
    family.peaks = {PIXELS: max(float(np.abs(probe[PIXELS]).max()) for probe in probes)}
    if axes:
        family.test_sizes = [x for index, x in enumerate(sizes) if x not in sizes[:index]]
    return family


def _varying_axes(probes: list[Arrays]) -> dict[str, dict[int, str]]:
    """Name the axes whose sizes differ. Another input's must follow one of the pixels'."""

    def varying(name: str) -> dict[int, tuple[int, ...]]:
        by_axis = zip(*(probe[name].shape for probe in probes), strict=True)
        return {index: sizes for index, sizes in enumerate(by_axis) if len(set(sizes)) > 1}

    names = dict(enumerate(_AXIS_NAMES.get(probes[0][PIXELS].ndim, ())))
    labels = {sizes: names.get(i) or f"size_{i}" for i, sizes in varying(PIXELS).items()}
    axes = {name: varying(name) for name in probes[0]}
    for name in axes:
        if not labels.keys() >= set(axes[name].values()):
            cause = f"The shape of the processor's '{name}' does not follow that of {PIXELS}."
            raise InputError(cause, parts.TEXT_ONLY_REMEDY)
    return {name: {i: labels[sizes] for i, sizes in axes[name].items()} for name in axes}


def embedding_family(
    checkpoint: Checkpoint, module: LazyModule, features: Arrays, takes_list: bool
) -> Family:
    """Return the family that embeds ids, and puts image features among them.

    `features` is a result of the vision graph. The graph only copies those, so the samples have
    noise of the embeddings' own size. Real ones are far larger, and would hide the table's error.
    """
    config, call = module.get().config, functools.partial(parts.embed, takes_list=takes_list)
    vocab_size = config.get_text_config(decoder=True).vocab_size
    empty = {name: torch.from_numpy(x[:0]) for name, x in features.items()}
    with torch.no_grad():
        ids = torch.arange(min(vocab_size, 256))[None]
        embeddings = call(module.get(), {"input_ids": ids} | empty)
    scale = float(embeddings[EMBEDS].std())

    def draw(context: SampleContext) -> Arrays:
        ids = context.rng.integers(vocab_size, size=context.shape("batch", "sequence"))
        count = context.sizes[_IMAGE_TOKENS]
        if count:
            ids[ids == config.image_token_id] = 0
            ids.flat[context.rng.choice(ids.size, count, replace=False)] = config.image_token_id
        noise = {name: scale * context.normal(count, *x.shape[1:]) for name, x in features.items()}
        return {"input_ids": ids} | noise

    limit = preprocessing.context_length(config)
    sequence = Axis(min(64, limit or 64), 11, 14, limit=limit)
    axes = {"batch": BATCH, "sequence": sequence, _IMAGE_TOKENS: Axis(4, 7, 9)}
    by_token = {0: "batch", 1: "sequence"}
    input_axes = {"input_ids": by_token} | {name: {0: _IMAGE_TOKENS} for name in features}
    output_axes = dict.fromkeys(embeddings, by_token)
    family = Family(checkpoint, module, call, axes, input_axes, draw, output_axes)
    family.variant, family.conditions = "embedding", [f"{_IMAGE_TOKENS} <= batch * sequence"]
    family.test_sizes = [
        dict(zip(axes, sizes, strict=True))
        for sizes in ((2, 11, 7), (1, 1, 0), (1, 2, 1), (3, 14, 0), (2, sequence.natural, 4))
    ]
    return family
