"""Any transformers encoder, with its task head.

There is no table of architectures: the class comes from the config, and the inputs from the
signature of `forward`.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers

from export_model.errors import InputError
from export_model.exporters.spec import CaptureSpec, OnDemand, Tensors
from export_model.kinds import Request
from export_model.models import preprocessing
from export_model.models.checkpoint import Checkpoint, open_checkpoint
from export_model.models.family import BATCH, Family
from export_model.models.preprocessing import Modality
from export_model.samples.arrays import Arrays
from export_model.samples.realistic import Draw

_NO_GENERATION = "Generation with a KV cache is not supported yet"
_MODALITIES = {
    "input_ids": (preprocessing.text, "text_config"),
    "pixel_values": (preprocessing.images, "vision_config"),
    "input_values": (preprocessing.audio, "audio_config"),
    "input_features": (preprocessing.audio, "audio_config"),
}
"""For each input, what draws it, and its section in the config of a model that has several."""


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request)
    module, notes = _open_encoder(checkpoint)
    accepted = list(inspect.signature(module.get().forward).parameters)
    modalities = _modalities(checkpoint, module.get(), accepted)
    notes += [note for each in modalities for note in each.notes]
    left_out = []
    if any("pooler" in name.split(".") for name in checkpoint.missing) and _is_bare(module.get()):
        left_out.append("pooler_output")
        notes.append("The checkpoint has no pooler, so there is no pooler_output.")
    settings = {"return_dict": True} | ({"use_cache": False} if "use_cache" in accepted else {})

    def draw(d: Draw) -> Arrays:
        return {name: array for modality in modalities for name, array in modality.draw(d).items()}

    def call(model: Any, inputs: Tensors) -> Tensors:
        outputs = model(**inputs, **settings).items()
        return {k: x for k, x in outputs if isinstance(x, torch.Tensor) and k not in left_out}

    axes, further = {"batch": BATCH}, dict[str, dict[int, str]]()
    for each in modalities:
        axes |= each.axes
        further |= each.input_axes
    input_axes = {name: {0: "batch"} | further.get(name, {}) for name in accepted}
    return Family(checkpoint, module, call, axes, input_axes, draw, notes=notes).specify(request)


def _open_encoder(checkpoint: Checkpoint) -> tuple[OnDemand, list[str]]:
    """The part of the checkpoint that is exported, and notes on any part that is not."""
    config = _config(checkpoint)
    cls: Any = getattr(transformers, checkpoint.class_name, None)
    if transformers.PreTrainedModel not in getattr(cls, "__mro__", ()):
        cls = _default_class(checkpoint, config)
    if cls.can_generate():
        if not config.is_encoder_decoder:
            raise InputError(
                f"{checkpoint.repository.name} is a {cls.__name__}, which generates. "
                f"{_NO_GENERATION}.",
                "Export an encoder. For one pass with no cache, wrap the model in FILE.py:FACTORY.",
            )
        note = f"Only the encoder of {cls.__name__} is exported. {_NO_GENERATION}."
        return OnDemand(lambda: checkpoint.load(cls).get_encoder()), [note]
    module = checkpoint.on_demand(cls)
    if _was_saved_bare(checkpoint, module.get()):
        bare = type(module.get().base_model)
        note = f"The config names {cls.__name__}, but the weights are those of {bare.__name__}."
        return checkpoint.on_demand(bare), [f"{note} That is what is exported."]
    return module, []


def _is_bare(model: Any) -> bool:
    return getattr(model, "base_model", model) is model


def _was_saved_bare(checkpoint: Checkpoint, model: Any) -> bool:
    """sentence-transformers saves a model without its head, under the config of the whole."""
    prefix = f"{model.base_model_prefix}."
    if _is_bare(model) or not checkpoint.missing:
        return False
    return not any(name.startswith(prefix) for name in (*checkpoint.saved, *checkpoint.missing))


def _config(checkpoint: Checkpoint) -> Any:
    stated = checkpoint.config
    if stated.get("model_type") not in transformers.CONFIG_MAPPING and not _is_timm(stated):
        remedy = "Choose the KIND that fits it (see --help), or upgrade transformers."
        if "auto_map" in stated:
            remedy = "Remote code is never run. Load the model yourself, in FILE.py:FACTORY."
        raise InputError(
            f"{checkpoint.repository.name} holds {checkpoint.class_name or 'a model'}, which "
            "transformers does not know.",
            remedy,
        )
    with checkpoint.loading():
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def _is_timm(config: dict[str, Any]) -> bool:
    return "pretrained_cfg" in config


def _default_class(checkpoint: Checkpoint, config: Any) -> Any:
    """For a config that names no class."""
    if _is_timm(checkpoint.config) and checkpoint.config.get("num_classes"):
        return transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if type(config) not in transformers.MODEL_MAPPING:
        raise InputError(
            f"The config.json of {checkpoint.repository.name} names no class of transformers.",
            'Set its "architectures".',
        )
    return transformers.MODEL_MAPPING[type(config)]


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
