"""Turning the user's texts, images and sounds into inputs, as the model's own pipeline would."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from export_model.data import media
from export_model.data.items import Item, Modality
from export_model.errors import InputError, first_line
from export_model.inference.transformers.loading import PROCESSOR_FILES, TOKENIZER_FILES, has_files
from export_model.inference.transformers.sentence_preprocessor import SentencePreprocessor
from export_model.models.transformers import preprocessing
from export_model.report import Report
from export_model.report.notes import add_note
from export_model.runtime.text.sentence_config import length_limit
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import DecoderSpec
from export_model.tasks import TEXT_FEATURES

_WINDOW_TOKENS = 512
"""A decoder gets a longer text in parts, since each token's logits can take half a megabyte."""
_WINDOW_SECONDS = 30


class ItemInputs(NamedTuple):
    parts: list[Arrays]
    """The inputs of each run that the item needs, with a batch size of 1."""
    truncated: bool = False
    """Whether a text fills the source model's length limit, beyond which it was cut off."""


class Preprocessor:
    """Applies the tokenizer or processor in `folder`, for the graph that `report` describes."""

    def __init__(self, folder: Path, report: Report) -> None:
        self.folder, self._report = folder, report
        self._shapes = {port.name: port.shape or [] for port in report.inputs}

    def can_process(self, modality: Modality) -> bool:
        files = TOKENIZER_FILES if modality == Modality.TEXT else PROCESSOR_FILES
        return has_files(self.folder, files)

    def __call__(self, item: Item) -> ItemInputs:
        try:
            if item.modality == Modality.TEXT:
                return self._text(item)
            return self._image(item) if item.modality == Modality.IMAGE else self._sound(item)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # tokenizers and processors raise errors of any class
            raise InputError(
                f"The model's own preprocessing fails on {item.location}: {first_line(error)}",
                "Correct that item, or leave it out.",
            ) from error

    def _inputs(self, encoded: Mapping[str, Any]) -> Arrays:
        return {name: np.asarray(encoded[name]) for name in self._shapes if name in encoded}

    @functools.cached_property
    def _config(self) -> Any:
        return preprocessing.saved_config(self.folder)

    @functools.cached_property
    def _settings(self) -> SentencePreprocessor:
        return SentencePreprocessor(self.folder)

    @functools.cached_property
    def _is_sentence_model(self) -> bool:
        return self._report.task in (None, TEXT_FEATURES) and self._settings.has_head

    @functools.cached_property
    def _uses_settings(self) -> bool:
        """Whether sentence-transformers' settings apply, as in `Embedder` and `Classifier`."""
        is_classifier = self._report.task == "text-classification"
        return self._is_sentence_model or (is_classifier and bool(self._settings.modules))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self._uses_settings:
            return self._settings.tokenizer()
        return preprocessing.saved_tokenizer(self.folder)

    @functools.cached_property
    def _max_length(self) -> int:
        config = getattr(self._config, "text_config", self._config)
        positions = getattr(config, "max_position_embeddings", None)
        saved = self._settings.max_length if self._uses_settings else None
        length = length_limit(saved, self._tokenizer.model_max_length, positions)
        return length or preprocessing.UNLIMITED

    def _text(self, item: Item) -> ItemInputs:
        texts = [item.text] if item.text_pair is None else [item.text, item.text_pair]
        groups = [texts]
        if len(texts) == 2 and not preprocessing.takes_pairs(self._config):
            add_note("This model takes no pairs, so each text and text_pair ran by itself.")
            groups = [[text] for text in texts]
        elif len(texts) == 1 and preprocessing.expects_pairs(self._config):
            add_note("This kind of model usually takes pairs, and some items have no text_pair.")
        if DecoderSpec.of(self._report) is not None:
            return ItemInputs([part for group in groups for part in self._windows(*group)])
        encodings = [self._encode(*group) for group in groups]
        truncated = any(len(encoded["input_ids"]) >= self._max_length for encoded in encodings)
        rows = [{name: [x] for name, x in self._padded(tokens).items()} for tokens in encodings]
        return ItemInputs(list(map(self._inputs, rows)), truncated)

    def _encode(self, *texts: str) -> Mapping[str, list[int]]:
        if self._is_sentence_model:
            return self._settings.tokens(self._tokenizer, texts[0], self._settings.prompt())
        wanted = {f"return_{x}": x in self._shapes for x in ("token_type_ids", "attention_mask")}
        options = {"truncation": True, "max_length": self._max_length}
        if self._uses_settings:
            texts = (self._settings.prompt() + texts[0], *texts[1:])
            options |= self._settings.call_options
        return self._tokenizer(*texts, **options, **wanted)

    def _padded(self, encoded: Mapping[str, list[int]]) -> Mapping[str, list[int]]:
        """Pad to a graph's fixed length, or to the one that a diffusion pipeline always gives."""
        length = (self._shapes["input_ids"] or [None])[-1]
        if self._report.kind.startswith("diffusers"):
            length = self._report.natural_shapes["input_ids"][-1]
        if not isinstance(length, int) or self._tokenizer.pad_token is None:
            return encoded
        return self._tokenizer.pad(dict(encoded), padding="max_length", max_length=length)

    def _windows(self, text: str) -> list[Arrays]:
        ids = np.array(self._tokenizer(text, verbose=False)["input_ids"], np.int64)
        limit = self._report.axis_rules.get("sequence", {}).get("limit", _WINDOW_TOKENS)
        length = min(limit, _WINDOW_TOKENS)
        if len(ids) > length:
            add_note(f"A text of over {length} tokens ran in parts, each from the first position.")
        return [{"input_ids": part[None]} for part in _split(ids, length)]

    @functools.cached_property
    def _image_processor(self) -> Any:
        return preprocessing.saved_image_processor(self.folder)

    def _image(self, item: Item) -> ItemInputs:
        is_gray = self._shapes["pixel_values"][1:2] == [1]
        image = media.read_image(Path(item.file), "L" if is_gray else "RGB")
        pixels = np.atleast_3d(np.array(image))
        encoded = self._image_processor(pixels, input_data_format="channels_last")
        return ItemInputs([self._inputs(encoded)])

    @functools.cached_property
    def _extractor(self) -> Any:
        return preprocessing.saved_feature_extractor(self.folder)

    def _sound(self, item: Item) -> ItemInputs:
        rate = self._extractor.sampling_rate
        sound = media.read_resampled(Path(item.file), rate)
        length = getattr(self._extractor, "n_samples", _WINDOW_SECONDS * rate)
        if len(sound) > length:
            add_note(f"A sound of over {length / rate:g} seconds ran in parts.")
        parts = _split(sound, length)
        encoded = (self._extractor([x], sampling_rate=rate, return_tensors="np") for x in parts)
        return ItemInputs(list(map(self._inputs, encoded)))


def _split(values: np.ndarray, longest: int) -> list[np.ndarray]:
    """Split into parts of equal length, so that the last is not a tiny one."""
    return np.array_split(values, max(1, math.ceil(len(values) / longest)))
