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
from export_model.exporters.spec import OnDemand, Spec, Tensors
from export_model.kinds import Request
from export_model.models import preprocessing
from export_model.models.checkpoint import Checkpoint, open_checkpoint
from export_model.models.family import BATCH, Family
from export_model.realistic import Draw
from export_model.samples import Arrays

_NO_GENERATION = "Generation with a KV cache is not supported yet"
_MODALITIES = {
    "input_ids": preprocessing.text,
    "pixel_values": preprocessing.images,
    "input_values": preprocessing.audio,
    "input_features": preprocessing.audio,
}


def specify(request: Request) -> Spec:
    checkpoint = open_checkpoint(request)
    cls = _model_class(checkpoint)
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    generates = cls.can_generate() if hasattr(cls, "can_generate") else False
    if generates and not config.is_encoder_decoder:
        raise InputError(
            f"{checkpoint.repository.name} is a {cls.__name__}, which generates. {_NO_GENERATION}.",
            "Export an encoder. For one pass with no cache, wrap the model in FILE.py:FACTORY.",
        )
    module = OnDemand(
        lambda: checkpoint.load(cls).get_encoder() if generates else checkpoint.load(cls)
    )
    accepted = list(inspect.signature(module.get().forward).parameters)
    config = module.get().config
    modalities = [
        make(
            checkpoint.folder,
            getattr(config, "vision_config" if name == "pixel_values" else "text_config", config),
            accepted,
        )
        for name, make in _MODALITIES.items()
        if name in accepted
    ]
    if not modalities:
        raise InputError(
            f"{cls.__name__} takes no text, image or audio input that is known here.",
            "Export it as FILE.py:FACTORY, with example inputs of your own.",
        )

    def draw(d: Draw) -> Arrays:
        return {name: array for modality in modalities for name, array in modality.draw(d).items()}

    def call(model: Any, inputs: Tensors) -> Tensors:
        outputs = model(
            **inputs, **{"use_cache": False} if "use_cache" in accepted else {}, return_dict=True
        )
        return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}

    axes = {"batch": BATCH} | {
        name: axis for each in modalities for name, axis in each.axes.items()
    }
    further = {name: found for each in modalities for name, found in each.input_axes.items()}
    input_axes = {name: {0: "batch"} | further.get(name, {}) for name in accepted}
    notes = [note for each in modalities for note in each.notes]
    notes += [f"Only the encoder of {cls.__name__} is exported. {_NO_GENERATION}."] * generates
    return Family(checkpoint, module, call, axes, input_axes, draw, notes=notes).specify(request)


def _model_class(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        remedy = "Choose the KIND that fits it (see --help), or upgrade transformers."
        if "auto_map" in config:
            remedy = "Remote code is never run. Load the model yourself, in FILE.py:FACTORY."
        raise InputError(
            f"{checkpoint.repository.name} holds {checkpoint.class_name or 'a model'}, which "
            "transformers does not know.",
            remedy,
        )
    named = getattr(transformers, checkpoint.class_name, None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    return transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
