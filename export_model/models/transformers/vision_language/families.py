"""Choosing the three families of a vision-language model, and refusing one that they miss."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from export_model.data.corpus import NO_CORPUS, Split
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.exporters.spec import LazyModule, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.folder.layout import EMBEDDING, VISION
from export_model.inference.tensors import as_tensors
from export_model.inference.transformers.image_inputs import single_images
from export_model.inference.transformers.loading import PROCESSOR_FILES, TOKENIZER_FILES, has_files
from export_model.inference.transformers.multimodal_processor import load_processor
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import Family
from export_model.models.transformers.decoder import decoder_only
from export_model.models.transformers.decoder_tokens import DecoderTokenizer
from export_model.models.transformers.encoder import parameter_names
from export_model.models.transformers.vision_language import decoder, parts, vision
from export_model.shapes.decoder import LOGITS
from export_model.shapes.vision_language import CAUSAL_TYPE_KEY

_NEEDED = ("mm_encoder_outputs", "attention_mask", "position_ids")
_LARGEST_ERROR = 1e-3
"""Of the logits' peak. Rounding in fp32 stays far below it."""


class Families(NamedTuple):
    decoder: Family
    others: dict[str, Family]
    """By subfolder. The embedding is first, since the decoder shares weights only with that."""
    settings: dict[str, int]
    """What the runtime needs to find in config.json."""


def require_parts(checkpoint: Checkpoint, cls: type[PreTrainedModel]) -> None:
    """Refuse what shows without loading the weights."""
    if missing := [name for name in _NEEDED if name not in parameter_names(cls.forward)]:
        raise InputError(
            f"{cls.__name__} cannot be divided into a vision graph and a decoder: its forward "
            f"takes no {missing[0]}.",
            parts.TEXT_ONLY_REMEDY,
        )
    for what, files in (("tokenizer", TOKENIZER_FILES), ("image processor", PROCESSOR_FILES)):
        if not has_files(checkpoint.folder, files):
            raise InputError(
                f"{checkpoint.repository.name} has no {what}, which its samples need.",
                f"Save its processor beside it. Or: {parts.TEXT_ONLY_REMEDY}",
            )


def families(checkpoint: Checkpoint, module: LazyModule) -> Families:
    """Return the families, once they have been seen to give the whole model's logits."""
    processor, model = load_processor(checkpoint.folder), module.get()
    images = vision.vision_family(checkpoint, module, processor)
    chats = decoder.ImageChats(module, processor)
    chat, ids = chats.get(Split.CALIBRATION, NO_CORPUS, 0)
    checkpoint.refuse_missing_weights(lambda: {LOGITS: torch.from_numpy(chat.logits)})
    with torch.no_grad(), preserved(model):
        tiles = single_images({name: chat.inputs[name] for name in images.input_axes})
        by_tile = [images.call(model, tile) for tile in tiles]
    features = {name: np.concatenate([x[name] for x in by_tile]) for name in by_tile[0]}
    embedding = vision.embedding_family(checkpoint, module, features, chat.takes_list)
    # Every prompt has the template's first token. Without it, SmolVLM's KL was twice as high.
    first = int(chat.inputs["input_ids"][0, 0])
    is_start = first == processor.tokenizer.bos_token_id
    text = decoder_only(checkpoint, module, first if is_start else None)
    assert isinstance(text.tokenizer, DecoderTokenizer)
    tokenizer = text.tokenizer.tokenizer
    tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    step, causal_type = decoder.decoder_family(text, embedding, chats)

    sizes = {"batch": 1, "sequence": len(ids), "past": 0}
    context = SampleContext(sizes, np.random.default_rng(0), 0, Split.CALIBRATION, token_rows=[ids])
    inputs: Tensors = as_tensors(step.draw(context))
    with torch.no_grad(), preserved(model):
        inputs |= embedding.call(
            model, {"input_ids": chat.inputs["input_ids"]} | as_tensors(features)
        )
        logits = step.call(model, inputs)[LOGITS][0, -1].numpy()
    if not np.abs(logits - chat.logits).max() <= _LARGEST_ERROR * np.abs(chat.logits).max():
        raise InputError(
            f"{type(model).__name__} gives other logits when its images, its embeddings and its "
            "language model are run one after another, as the graphs would be.",
            parts.TEXT_ONLY_REMEDY,
        )
    settings = {} if causal_type is None else {CAUSAL_TYPE_KEY: causal_type}
    return Families(step, {EMBEDDING: embedding, VISION: images}, settings)
