"""Samples for a transformers model, made by its own tokenizer or processor."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from export_model.errors import InputError, first_line
from export_model.models.family import Axis
from export_model.samples import realistic
from export_model.samples.arrays import Arrays
from export_model.samples.realistic import Draw

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_UNLIMITED = 1 << 20


@dataclass
class Modality:
    draw: Callable[[Draw], Arrays]
    axes: dict[str, Axis] = field(default_factory=dict)
    input_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    """Beyond the batch, which every input has first."""
    notes: list[str] = field(default_factory=list)


def _saved(auto: Any, folder: Path, files: Collection[str]) -> Any:
    if not any(any(folder.glob(pattern)) for pattern in files):
        return None
    try:
        return auto.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise InputError(
            f"The tokenizer or processor in {folder} does not load: {first_line(error)}",
            "Install what it needs, or download it again.",
        ) from error


def text(folder: Path, config: Any, accepted: Collection[str], natural: int = 128) -> Modality:
    tokenizer = _saved(transformers.AutoTokenizer, folder, _TOKENIZER_FILES)
    positions = getattr(config, "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else _UNLIMITED  # XLNet says -1
    # A tokenizer's limit is the real one where a model reserves positions, as RoBERTa does.
    limit = (
        min(positions, tokenizer.model_max_length)
        if tokenizer and positions < _UNLIMITED
        else positions
    )

    def draw(d: Draw) -> Arrays:
        length = d.sizes["sequence"]
        if tokenizer is None or tokenizer.pad_token is None:
            encoded = _random_tokens(d, config)
        else:
            encoded = tokenizer(
                realistic.sentences(d), padding="max_length", truncation=True, max_length=length
            )
        return {name: np.asarray(encoded[name], np.int64) for name in accepted if name in encoded}

    axis = Axis(
        min(natural, limit),
        min(24, limit - 2),
        min(41, limit - 1),
        limit=limit if limit < _UNLIMITED else None,
    )
    names = ("input_ids", "attention_mask", "token_type_ids")
    unreal = (
        "There is no tokenizer that can pad, so the samples are random tokens. Give real ones "
        "with --inputs."
    )
    notes = [unreal] if tokenizer is None or tokenizer.pad_token is None else []
    return Modality(draw, {"sequence": axis}, {name: {1: "sequence"} for name in names}, notes)


def _random_tokens(d: Draw, config: Any) -> Arrays:
    batch, length = d.shape("batch", "sequence")
    mask = np.arange(length) < np.maximum(length - 2 - 3 * np.arange(batch), 1)[:, None]
    tokens = d.rng.integers(3, config.vocab_size, (batch, length))
    return {
        "input_ids": np.where(mask, tokens, getattr(config, "pad_token_id", None) or 0),
        "attention_mask": mask,
    }


def images(folder: Path, config: Any, accepted: Collection[str]) -> Modality:
    """A model that states its image size is exported at one size. Any other takes all sizes."""
    processor = _saved(
        transformers.models.auto.image_processing_auto.AutoImageProcessor, folder, _PROCESSOR_FILES
    )
    stated, channels = getattr(config, "image_size", None), getattr(config, "num_channels", 3)
    height, width = (int(size) for size in np.broadcast_to(stated or 224, 2))
    mean = std = np.full((1, 1, 1), 0.5, np.float32)
    if processor is not None:
        blank = np.zeros((height, width, channels), np.uint8)
        height, width = np.shape(
            processor(blank, input_data_format="channels_last")["pixel_values"][0]
        )[-2:]
        normalizes = getattr(processor, "do_normalize", False)
        mean, std = (
            np.asarray(each, np.float32).reshape(-1, 1, 1)
            for each in ((processor.image_mean, processor.image_std) if normalizes else (0, 1))
        )

    def draw(d: Draw) -> Arrays:
        picture = realistic.pictures(d, "batch", channels, "height", "width")
        return {"pixel_values": (picture / 2 + 0.5 - mean) / std}

    axes = {
        "height": Axis(height, height, height) if stated else Axis(height, 161, 192),
        "width": Axis(width, width, width) if stated else Axis(width, 195, 160),
    }
    return Modality(draw, axes, {"pixel_values": {2: "height", 3: "width"}})


def audio(folder: Path, config: Any, accepted: Collection[str]) -> Modality:
    extractor = _saved(transformers.AutoFeatureExtractor, folder, _PROCESSOR_FILES)
    if extractor is None:
        raise InputError(
            f"{folder} has no preprocessor_config.json.",
            "Save the feature extractor beside the model.",
        )
    rate = extractor.sampling_rate

    def draw(d: Draw) -> Arrays:
        waves = realistic.speech(d, d.sizes.get("sequence", 4 * rate), rate)
        encoded = extractor(list(waves), sampling_rate=rate, return_tensors="np")
        return {name: np.asarray(encoded[name]) for name in accepted if name in encoded}

    (silence,) = extractor([np.zeros(rate)], sampling_rate=rate)[extractor.model_input_names[0]]
    if np.ndim(silence) > 1:
        return Modality(draw)  # a spectrogram, whose length the extractor decides
    axes = {"sequence": Axis(4 * rate, rate + 123, rate // 2)}
    return Modality(
        draw, axes, {name: {1: "sequence"} for name in ("input_values", "attention_mask")}
    )
