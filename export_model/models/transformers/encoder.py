"""A transformers model that answers in one pass. The signature of `forward` gives its inputs."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
import torch

from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.exporters.spec import LazyModule, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.exporters.tensors import as_tensors
from export_model.inference.exceptions import is_ours
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import BATCH, Family
from export_model.models.transformers import preprocessing, sentence
from export_model.models.transformers.preprocessing import Modality
from export_model.shapes.arrays import Arrays

_MODALITIES = {
    "input_ids": (preprocessing.text, "text_config"),
    "pixel_values": (preprocessing.images, "vision_config"),
    "input_values": (preprocessing.audio, "audio_config"),
    "input_features": (preprocessing.audio, "audio_config"),
}
"""For each input, what draws it, and its section in the config of a model that has several."""
TOWERS = {
    "feature-extraction": ("get_text_features", "text_embeds"),
    "image-feature-extraction": ("get_image_features", "image_embeds"),
}
"""For each task, the method of a CLIP-like model that does it, and the name of its result."""
IMAGE_BATCH = "image_batch"


def accepted_by(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)


def has_towers(cls: Any) -> bool:
    return not cls.can_generate() and all(hasattr(cls, method) for method, _ in TOWERS.values())


def whole(checkpoint: Checkpoint, module: LazyModule) -> Family:
    model, notes, left_out = module.get(), [], []
    accepted = accepted_by(model.forward)
    if any("pooler" in name.split(".") for name in checkpoint.missing) and is_bare(model):
        left_out.append("pooler_output")
        notes.append("The checkpoint has no pooler, so there is no pooler_output.")
    settings = {"return_dict": True} | ({"use_cache": False} if "use_cache" in accepted else {})

    def call(model: Any, inputs: Tensors) -> Tensors:
        outputs = model(**inputs, **settings).items()
        return {k: x for k, x in outputs if isinstance(x, torch.Tensor) and k not in left_out}

    found = family(checkpoint, module, call, accepted)
    found.notes[:0] = notes
    return _with_own_image_batch(found) if has_towers(model) else found


def tower(checkpoint: Checkpoint, module: LazyModule, task: str) -> Family:
    """Its result has unit length, as the whole model's output of that name has."""
    method, name = TOWERS[task]

    def call(model: Any, inputs: Tensors) -> Tensors:
        features = getattr(model, method)(**inputs, return_dict=True).pooler_output
        return {name: torch.nn.functional.normalize(features, dim=-1)}

    return family(checkpoint, module, call, accepted_by(getattr(module.get(), method)))


def with_sentence_embedding(checkpoint: Checkpoint, module: LazyModule) -> Family:
    head, found = sentence.load_head(checkpoint), whole(checkpoint, module)

    def load() -> Any:
        model = module.get()
        module.release()
        model.sentence_head = head
        return model

    def call(model: Any, inputs: Tensors) -> Tensors:
        outputs = found.call(model, inputs)
        states = next(iter(outputs.values()))
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        return outputs | {"sentence_embedding": model.sentence_head(states, mask)}

    return dataclasses.replace(found, module=LazyModule(load), call=call, variant=repr(head))


def family(
    checkpoint: Checkpoint, module: LazyModule, call: Any, accepted: list[str], part: Any = None
) -> Family:
    """`part` is the submodule that takes the inputs, if the module itself does not."""
    found = _modalities(checkpoint, part or module.get(), accepted)

    def draw(d: SampleContext) -> Arrays:
        return {name: array for modality in found for name, array in modality.draw(d).items()}

    axes, further = {"batch": BATCH}, dict[str, dict[int, str]]()
    for each in found:
        axes |= each.axes
        further |= each.input_axes
    input_axes = {name: {0: "batch"} | further.get(name, {}) for name in accepted}
    notes = [note for each in found for note in each.notes]
    return Family(checkpoint, module, call, axes, input_axes, draw, notes=notes)


def _with_own_image_batch(together: Family) -> Family:
    """Unless the model pairs each text with one image, and so fails on different numbers."""

    def draw(d: SampleContext) -> Arrays:
        pictures = dataclasses.replace(d, sizes={**d.sizes, "batch": d.sizes[IMAGE_BATCH]})
        return together.draw(d) | {"pixel_values": together.draw(pictures)["pixel_values"]}

    axes = together.axes | {IMAGE_BATCH: dataclasses.replace(BATCH, traced=3, other=2)}
    sizes = {name: axis.traced for name, axis in axes.items()}
    inputs = as_tensors(draw(SampleContext(sizes, np.random.default_rng(0), 0, False)))
    try:
        with torch.no_grad(), preserved(together.module.get()):
            together.call(together.module.get(), inputs)
    except (RuntimeError, ValueError) as error:
        if is_ours(error):
            raise
        return together
    own = {"pixel_values": together.input_axes["pixel_values"] | {0: IMAGE_BATCH}}
    return dataclasses.replace(together, axes=axes, input_axes=together.input_axes | own, draw=draw)


def is_bare(model: Any) -> bool:
    return getattr(model, "base_model", model) is model


def _modalities(checkpoint: Checkpoint, model: Any, accepted: list[str]) -> list[Modality]:
    found = [
        make(checkpoint.folder, getattr(model.config, section, model.config), accepted)
        for name, (make, section) in _MODALITIES.items()
        if name in accepted
    ]
    if not found:
        raise InputError(
            f"{type(model).__name__} takes no text, image or audio input that is known here.",
            "Export it as FILE.py:FACTORY, with example inputs of your own.",
        )
    return found
