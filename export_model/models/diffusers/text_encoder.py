"""The text encoders of diffusion pipelines: CLIP, with and without projection, and T5."""

from __future__ import annotations

from pathlib import Path

import transformers

from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import BATCH, Family
from export_model.models.opening import open_checkpoint
from export_model.models.transformers import preprocessing

CLASSES = ["CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel"]


def tokenizer_folder(checkpoint: Checkpoint) -> Path:
    """Return the folder of a pipeline's matching tokenizer, or else the encoder's own."""
    own = checkpoint.weights_folder.absolute()  # "." has no name
    folder = own.parent / own.name.replace("text_encoder", "tokenizer")
    return folder if folder.is_dir() else checkpoint.folder


def specify(request: Request) -> CaptureSpec:
    checkpoint = open_checkpoint(request, "text_encoder")
    checkpoint.require(request.kind, [*CLASSES, "T5ForConditionalGeneration"])
    is_clip = checkpoint.class_name.startswith("CLIP")
    cls = getattr(transformers, checkpoint.class_name if is_clip else "T5EncoderModel")
    module = checkpoint.on_demand(cls)
    # Most pipelines pass no mask, and optimum's runtime cannot.
    masked = "attention_mask" in request.sample_names()
    inputs = ["input_ids", "attention_mask"] if masked else ["input_ids"]
    folder = tokenizer_folder(checkpoint)
    text = preprocessing.text(folder, module.get().config, inputs, 77, use_tokenizer_limit=False)

    def call(encoder: transformers.PreTrainedModel, tensors: Tensors) -> Tensors:
        result = dict(encoder(**tensors, output_hidden_states=is_clip, return_dict=True))
        layers = result.pop("hidden_states", ())
        return result | {f"hidden_states.{index}": layer for index, layer in enumerate(layers)}

    input_axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    family = Family(checkpoint, module, call, {"batch": BATCH, **text.axes}, input_axes, text.draw)
    return family.specify(request)
