"""Samples for a transformers model, made by its own tokenizer or processor."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, first_line
from export_model.exporters.spec import LazyModule
from export_model.exporters.state.preserving import preserved
from export_model.inference.transformers.loading import PROCESSOR_FILES, TOKENIZER_FILES, holds
from export_model.inference.transformers.sentence_texts import TextSettings
from export_model.models.family import Axis
from export_model.shapes.arrays import Arrays

_UNLIMITED = 1 << 20
_START_TOKENS = 8
_PICTURE_SIZES = ((360, 500), (500, 360), (333, 777), (601, 402), (450, 450))
_RANDOM_TOKENS = (
    "There is no tokenizer that can pad, so the samples are random tokens. Give real ones "
    "with --inputs."
)


@dataclass
class Modality:
    draw: Callable[[SampleContext], Arrays]
    axes: dict[str, Axis] = field(default_factory=dict)
    input_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    """Beyond the batch, which every input has first."""
    notes: list[str] = field(default_factory=list)


def _saved(auto: Any, folder: Path, files: tuple[str, ...]) -> Any:
    if not holds(folder, files):
        return None
    try:
        return auto.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise InputError(
            f"The tokenizer or processor in {folder} does not load: {first_line(error)}",
            "Install what it needs, or download it again.",
        ) from error


def saved_tokenizer(folder: Path) -> Any:
    """None if the folder has none, where transformers would make up an empty one."""
    return _saved(transformers.AutoTokenizer, folder, TOKENIZER_FILES)


def text(
    folder: Path, config: Any, accepted: Collection[str], natural: int = 128, reserves: bool = True
) -> Modality:
    """`reserves` if the model may keep some positions back, as RoBERTa does."""
    tokenizer = saved_tokenizer(folder)
    positions = getattr(config, "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else _UNLIMITED  # XLNet says -1
    limit = (
        min(positions, max(tokenizer.model_max_length, TextSettings(folder).stated_length or 0))
        if tokenizer and reserves and positions < _UNLIMITED
        else positions
    )

    def draw(d: SampleContext) -> Arrays:
        length = d.sizes["sequence"]
        if tokenizer is None or tokenizer.pad_token is None:
            encoded = _random_tokens(d, config)
        else:
            encoded = tokenizer(
                synthetic.sentences(d), padding="max_length", truncation=True, max_length=length
            )
        return {name: np.asarray(encoded[name], np.int64) for name in accepted if name in encoded}

    axis = Axis(
        min(natural, limit),
        min(24, limit - 2),
        min(41, limit - 1),
        limit=limit if limit < _UNLIMITED else None,
    )
    names = ("input_ids", "attention_mask", "token_type_ids")
    notes = [_RANDOM_TOKENS] if tokenizer is None or tokenizer.pad_token is None else []
    return Modality(draw, {"sequence": axis}, {name: {1: "sequence"} for name in names}, notes)


def _random_tokens(d: SampleContext, config: Any) -> Arrays:
    batch, length = d.shape("batch", "sequence")
    mask = np.arange(length) < np.maximum(length - 2 - 3 * np.arange(batch), 1)[:, None]
    tokens = d.rng.integers(3, config.vocab_size, (batch, length))
    return {
        "input_ids": np.where(mask, tokens, getattr(config, "pad_token_id", None) or 0),
        "attention_mask": mask,
    }


class RunningText:
    """Tokens for a decoder: unbroken prose, with each further row padded more on the left."""

    def __init__(
        self, folder: Path, config: Any, start: int | None, writer: LazyModule | None = None
    ) -> None:
        """`start` is a token that must come first. `writer` is a model that can continue a text."""
        self._tokenizer, self._start, self._writer = saved_tokenizer(folder), start, writer
        self._vocabulary = config.get_text_config(decoder=True).vocab_size
        self.notes = [_RANDOM_TOKENS] if self._tokenizer is None else []

    def draw(self, d: SampleContext, length: int, padded: bool) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and their mask."""
        batch, _ = d.shape("batch", length)
        gaps = np.minimum(3 * (np.arange(batch) % 4), length // 2) * padded
        rows = self._rows(d, length)
        words = sum(len(text.split()) for text in d.corpus.texts)
        if d.may_generate and self._writer and self._tokenizer and rows.size > 2 * max(words, 1024):
            rows = self._continued(d, rows)
        ids = np.array(list(map(np.roll, rows, gaps)), np.int64)
        return ids, (np.arange(length) >= gaps[:, None]).astype(np.int64)

    def _rows(self, d: SampleContext, length: int) -> np.ndarray:
        if self._tokenizer is None:
            rows = d.rng.integers(self._vocabulary, size=(d.sizes["batch"], length)).tolist()
        else:
            rows = self._tokenizer(synthetic.running_texts(d, length))["input_ids"]
        rows = [ids if self._start in (None, ids[0]) else [self._start, *ids] for ids in rows]
        return np.array([np.resize(ids, length) for ids in rows])

    def _continued(self, d: SampleContext, rows: np.ndarray) -> np.ndarray:
        """The model's own texts, from the start of each row. Every fourth is a chat, if it can."""
        assert self._writer is not None
        starts = rows[:, : min(_START_TOKENS, rows.shape[1] - 1)].copy()
        if self._tokenizer.chat_template:
            chat = [{"role": "user", "content": d.corpus.texts[0]}]
            ids = self._tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
            starts[::4] = np.resize(ids, starts.shape[1])
        model = self._writer.get()
        with torch.random.fork_rng([]), preserved(model):
            torch.manual_seed(int(d.rng.integers(1 << 31)))
            model.generation_config = transformers.GenerationConfig()  # so that no text ends early
            written = model.generate(
                torch.from_numpy(starts),
                attention_mask=torch.ones(starts.shape, dtype=torch.int64),
                do_sample=True,
                top_k=200,
                max_length=rows.shape[1],
            )
        return np.asarray(written)


def images(folder: Path, config: Any, accepted: Collection[str]) -> Modality:
    """A model that states its image size is fixed at one, if its processor gives only one."""
    processor = _saved(
        transformers.models.auto.image_processing_auto.AutoImageProcessor, folder, PROCESSOR_FILES
    )
    stated, channels = getattr(config, "image_size", None), getattr(config, "num_channels", 3)
    height, width = (int(size) for size in np.broadcast_to(stated or 224, 2))
    mean = std = np.full((1, 1, 1), 0.5, np.float32)
    is_fixed, step = bool(stated), 1

    def processed(size: tuple[int, int]) -> tuple[int, ...]:
        blank = np.zeros((*size, channels), np.uint8)
        return np.shape(processor(blank, input_data_format="channels_last")["pixel_values"][0])[-2:]

    if processor is not None:
        height, width = processed((height, width))
        if len(sizes := set(map(processed, _PICTURE_SIZES))) > 1:
            step = math.gcd(*(side for size in sizes for side in size))
            # One that does not resize leaves the choice of size to the user.
            is_fixed &= not getattr(processor, "do_resize", True)
        normalizes = getattr(processor, "do_normalize", False)
        mean, std = (
            np.asarray(each, np.float32).reshape(-1, 1, 1)
            for each in ((processor.image_mean, processor.image_std) if normalizes else (0, 1))
        )

    def draw(d: SampleContext) -> Arrays:
        picture = synthetic.images(d, "batch", channels, "height", "width")
        return {"pixel_values": (picture / 2 + 0.5 - mean) / std}

    def axis(natural: int, *others: int) -> Axis:
        traced, other = (natural if is_fixed else size + -size % step for size in others)
        return Axis(natural, traced, other + step * (traced == other and not is_fixed))

    axes = {"height": axis(height, 161, 192), "width": axis(width, 195, 160)}
    return Modality(draw, axes, {"pixel_values": {2: "height", 3: "width"}})


def audio(folder: Path, config: Any, accepted: Collection[str]) -> Modality:
    extractor = _saved(transformers.AutoFeatureExtractor, folder, PROCESSOR_FILES)
    if extractor is None:
        raise InputError(
            f"{folder} has no preprocessor_config.json.",
            "Save the feature extractor beside the model.",
        )
    rate = extractor.sampling_rate

    main = extractor.model_input_names[0]

    def shape_at(samples: int) -> tuple[int, ...]:
        return np.shape(extractor([np.zeros(samples)], sampling_rate=rate)[main])

    def extracted(d: SampleContext, samples: int) -> Arrays:
        waves = synthetic.speech(d, samples, rate)
        encoded = extractor(list(waves), sampling_rate=rate, return_tensors="np")
        return {name: np.asarray(encoded[name]) for name in accepted if name in encoded}

    natural, traced, other = map(shape_at, (4 * rate, rate + 123, rate // 2))
    if natural == other:
        return Modality(lambda d: extracted(d, 4 * rate))  # the extractor pads to one length
    time = next(index for index, size in enumerate(natural) if size != other[index])
    axes = {"sequence": Axis(natural[time], traced[time], other[time])}
    places = {main: time, "attention_mask": 1}

    def draw(d: SampleContext) -> Arrays:
        length = d.sizes["sequence"]
        if len(natural) == 2:  # a waveform
            return extracted(d, length)
        found = extracted(d, math.ceil((length + 4) * 4 * rate / natural[time]))
        return {
            x: found[x].take(range(length), places[x]) if x in places else found[x] for x in found
        }

    return Modality(draw, axes, {name: {index: "sequence"} for name, index in places.items()})
