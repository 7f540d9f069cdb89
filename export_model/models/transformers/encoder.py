"""Families for a transformers model that runs in one pass. Its `forward` names the inputs."""

from __future__ import annotations

import dataclasses
import inspect
import logging
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, is_internal_error
from export_model.exporters.spec import LazyModule, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.inference.tensors import as_tensors
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import BATCH, Family, ModelCall
from export_model.models.transformers import preprocessing
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays
from export_model.tasks import IMAGE_FEATURES, TEXT_FEATURES

logger = logging.getLogger(__name__)
IMAGE_BATCH = "image_batch"
_GENERATORS = {
    "input_ids": (preprocessing.text, "text_config"),
    "pixel_values": (preprocessing.images, "vision_config"),
    "input_values": (preprocessing.audio, "audio_config"),
    "input_features": (preprocessing.audio, "audio_config"),
}
"""For each input, the factory of its generator, and its section in a multimodal model's config."""
_DUAL_ENCODER_HALVES = {
    TEXT_FEATURES: ("get_text_features", "text_embeds"),
    IMAGE_FEATURES: ("get_image_features", "image_embeds"),
}
"""For each task, the method of a dual encoder that does it, and the name of its result."""


def parameter_names(method: Callable[..., object]) -> list[str]:
    return list(inspect.signature(method).parameters)


def is_base_model(model: PreTrainedModel) -> bool:
    """Tell whether a model has no head."""
    return getattr(model, "base_model", model) is model


def is_dual_encoder(cls: type[PreTrainedModel]) -> bool:
    """Tell whether a class embeds texts and images with one encoder each, as CLIP does."""
    methods = (method for method, _ in _DUAL_ENCODER_HALVES.values())
    return not cls.can_generate() and all(hasattr(cls, method) for method in methods)


def whole_model(checkpoint: Checkpoint, module: LazyModule) -> Family:
    """Return the family of a model's `forward`, with every tensor that it returns."""
    model, omitted = module.get(), []
    parameters = parameter_names(model.forward)
    if any("pooler" in name.split(".") for name in checkpoint.missing) and is_base_model(model):
        omitted.append("pooler_output")
        add_note("The checkpoint has no pooler, so there is no pooler_output.")
    no_cache = {"use_cache": False} if "use_cache" in parameters else {}

    def call(model: PreTrainedModel, inputs: Tensors) -> Tensors:
        outputs = model(**inputs, **no_cache, return_dict=True).items()
        return {name: x for name, x in outputs if torch.is_tensor(x) and name not in omitted}

    family = family_of(checkpoint, module, call, model, parameters)
    return _with_separate_image_batch(family) if is_dual_encoder(type(model)) else family


def dual_encoder_half(checkpoint: Checkpoint, cls: type[PreTrainedModel], task: str) -> Family:
    """Return the family of the text or image encoder. Its embedding is L2-normalized."""
    (method, name), module = _DUAL_ENCODER_HALVES[task], checkpoint.on_demand(cls)

    def call(model: PreTrainedModel, inputs: Tensors) -> Tensors:
        features = getattr(model, method)(**inputs, return_dict=True).pooler_output
        return {name: torch.nn.functional.normalize(features, dim=-1)}

    parameters = parameter_names(getattr(module.get(), method))
    return family_of(checkpoint, module, call, module.get(), parameters)


def family_of(
    checkpoint: Checkpoint,
    module: LazyModule,
    call: ModelCall,
    receiver: PreTrainedModel,
    parameters: list[str],
) -> Family:
    """Return a family with the known inputs among `parameters`. `call` gives them to `receiver`."""
    generators = [
        make(checkpoint.folder, getattr(receiver.config, section, receiver.config), parameters)
        for name, (make, section) in _GENERATORS.items()
        if name in parameters
    ]
    if not generators:
        raise InputError(
            f"{type(receiver).__name__} takes no text, image or audio input that is known here.",
            "Export it as FILE.py:FACTORY, with example inputs of your own.",
        )

    def draw(context: SampleContext) -> Arrays:
        return {name: x for generator in generators for name, x in generator.draw(context).items()}

    axes, other_axes = {"batch": BATCH}, dict[str, dict[int, str]]()
    for generator in generators:
        axes |= generator.axes
        other_axes |= generator.input_axes
    input_axes = {name: {0: "batch"} | other_axes.get(name, {}) for name in parameters}
    peaks = {name: peak for generator in generators for name, peak in generator.peaks.items()}
    return Family(checkpoint, module, call, axes, input_axes, draw, peaks=peaks)


def _with_separate_image_batch(family: Family) -> Family:
    """Give the images a batch axis of their own, unless the model pairs each with one text."""

    def draw(context: SampleContext) -> Arrays:
        sizes = {**context.sizes, "batch": context.sizes[IMAGE_BATCH]}
        for_images = dataclasses.replace(context, sizes=sizes)
        return family.draw(context) | {"pixel_values": family.draw(for_images)["pixel_values"]}

    axes = family.axes | {IMAGE_BATCH: dataclasses.replace(BATCH, traced=3, other=2)}
    inputs = draw(preprocessing.probe_context({name: axis.traced for name, axis in axes.items()}))
    try:
        with torch.no_grad(), preserved(family.module.get()):
            family.call(family.module.get(), as_tensors(inputs))
    except (RuntimeError, ValueError) as error:
        if is_internal_error(error):
            raise
        logger.debug("Texts and images share one batch axis, since the model fails: %s", error)
        return family
    image_axes = family.input_axes["pixel_values"] | {0: IMAGE_BATCH}
    input_axes = family.input_axes | {"pixel_values": image_axes}
    return dataclasses.replace(family, axes=axes, input_axes=input_axes, draw=draw)
