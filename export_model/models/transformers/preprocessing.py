"""Sample inputs for a transformers model, made by its own tokenizer or processor."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from export_model import remote_code
from export_model.data import sample_media, synthetic
from export_model.data.corpus import Split
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, first_line
from export_model.inference.transformers.loading import PROCESSOR_FILES, TOKENIZER_FILES, has_files
from export_model.models.family import Axis
from export_model.report.notes import add_note
from export_model.runtime.text.sentence_config import SentenceConfig, length_limit
from export_model.shapes.arrays import Arrays

UNLIMITED = 1 << 20
_PROBE_IMAGE_SIZES = ((360, 500), (500, 360), (333, 777), (601, 402), (450, 450))
RANDOM_TOKENS_NOTE = (
    "There is no tokenizer that can pad, so the samples are random tokens. Give real ones "
    "with --inputs."
)


class InputGenerator(NamedTuple):
    """Draws a model's text, image or audio inputs, and declares their axes other than the batch."""

    draw: Callable[[SampleContext], Arrays]
    axes: dict[str, Axis]
    input_axes: dict[str, dict[int, str]]
    peaks: Mapping[str, float] = {}


def probe_context(sizes: Mapping[str, int]) -> SampleContext:
    """Return the context for a sample that serves only to find out how a model behaves."""
    return SampleContext(sizes, np.random.default_rng(0), 0, Split.CALIBRATION)


def context_length(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that a model's decoder takes, if its config says."""
    config = config.get_text_config(decoder=True)
    names = ("max_target_positions", "max_position_embeddings", "max_seq_len")
    lengths = (getattr(config, name, None) or 0 for name in names)
    return next((length for length in lengths if length > 0), None)


def _load(auto_class: Any, folder: Path, files: tuple[str, ...]) -> Any:
    if not has_files(folder, files):
        return None
    try:
        return auto_class.from_pretrained(folder, trust_remote_code=remote_code.is_trusted())
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise InputError(
            f"The tokenizer or processor in {folder} does not load: {first_line(error)}",
            "Install what it needs, or download it again.",
        ) from error


def saved_tokenizer(folder: Path) -> PreTrainedTokenizerBase | None:
    """Load the folder's tokenizer, or return None where transformers would make up an empty one."""
    return _load(transformers.AutoTokenizer, folder, TOKENIZER_FILES)


def saved_config(folder: Path) -> PreTrainedConfig | None:
    return _load(transformers.AutoConfig, folder, ("config.json",))


def saved_image_processor(folder: Path) -> Any:
    auto_class = transformers.models.auto.image_processing_auto.AutoImageProcessor
    return _load(auto_class, folder, PROCESSOR_FILES)


def saved_feature_extractor(folder: Path) -> Any:
    return _load(transformers.AutoFeatureExtractor, folder, PROCESSOR_FILES)


def text(
    folder: Path,
    config: PreTrainedConfig,
    parameters: Collection[str],
    typical_length: int = 128,
    use_tokenizer_limit: bool = True,
) -> InputGenerator:
    """Generate sentences. The tokenizer's limit leaves out RoBERTa's reserved positions."""
    tokenizer = saved_tokenizer(folder)
    positions = getattr(config, "max_position_embeddings", None) or 0
    limit = positions if positions > 0 else UNLIMITED  # XLNet says -1
    if tokenizer and use_tokenizer_limit and limit < UNLIMITED:
        # The graph takes what either sentence-transformers or the plain tokenizer would give it.
        usual = tokenizer.model_max_length
        truncated_at = length_limit(SentenceConfig(folder).max_length, usual, positions)
        limit = min(limit, max(usual, truncated_at or limit))

    def draw(context: SampleContext) -> Arrays:
        if tokenizer is None or tokenizer.pad_token is None:
            encoded = _random_tokens(context, config)
        else:
            make = synthetic.sentence_pairs if _has_pairs(config, context) else synthetic.sentences
            texts, length = make(context), context.sizes["sequence"]
            encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=length)
        return {name: np.asarray(encoded[name], np.int64) for name in parameters if name in encoded}

    lengths = min(typical_length, limit), min(24, limit - 2), min(41, limit - 1)
    axis = Axis(*lengths, limit=limit if limit < UNLIMITED else None)
    names = ("input_ids", "attention_mask", "token_type_ids")
    return InputGenerator(draw, {"sequence": axis}, {name: {1: "sequence"} for name in names})


def _head(config: PreTrainedConfig | None) -> str:
    return next(iter(getattr(config, "architectures", None) or []), "").rpartition("For")[2]


def takes_pairs(config: PreTrainedConfig | None) -> bool:
    """Tell whether a model can read two texts as one input."""
    return _head(config) in ("SequenceClassification", "QuestionAnswering")


def expects_pairs(config: PreTrainedConfig) -> bool:
    """Tell whether a model is for question answering, reranking or entailment."""
    if _head(config) != "SequenceClassification":
        return takes_pairs(config)
    labels = (str(label).lower() for label in config.id2label.values())
    return config.num_labels == 1 or any(label.startswith("entail") for label in labels)


def _has_pairs(config: PreTrainedConfig, context: SampleContext) -> bool:
    """Tell whether a sample is of pairs of texts, whose second has `token_type_ids` of 1.

    Any classifier with token types may be given pairs, so every third built-in sample has them.
    """
    if not takes_pairs(config):
        return False
    if expects_pairs(config) or context.corpus.has_pairs:
        return True
    has_token_types = (getattr(config, "type_vocab_size", None) or 0) > 1
    return has_token_types and not context.corpus.texts and context.index % 3 == 0


def _random_tokens(context: SampleContext, config: PreTrainedConfig) -> Arrays:
    add_note(RANDOM_TOKENS_NOTE)
    batch, length = context.shape("batch", "sequence")
    mask = np.arange(length) < np.maximum(length - 2 - 3 * np.arange(batch), 1)[:, None]
    tokens = context.rng.integers(3, config.vocab_size, (batch, length))
    pad_id = getattr(config, "pad_token_id", None) or 0
    return {"input_ids": np.where(mask, tokens, pad_id), "attention_mask": mask}


def images(folder: Path, config: PreTrainedConfig, parameters: Collection[str]) -> InputGenerator:
    """Generate images. Their size is fixed if both the config and the processor fix it."""
    processor = saved_image_processor(folder)
    image_size, channels = getattr(config, "image_size", None), getattr(config, "num_channels", 3)
    height, width = (int(size) for size in np.broadcast_to(image_size or 224, 2))
    mean = std = np.full((1, 1, 1), 0.5, np.float32)
    is_fixed, step, peaks = bool(image_size), 1, {}

    def processed(size: tuple[int, int], grey: int = 0) -> np.ndarray:
        blank = np.full((*size, channels), grey, np.uint8)
        return np.asarray(processor(blank, input_data_format="channels_last")["pixel_values"][0])

    def processed_size(size: tuple[int, int]) -> tuple[int, ...]:
        return processed(size).shape[-2:]

    if processor is not None:
        black_and_white = [processed((height, width), grey) for grey in (0, 255)]
        peaks["pixel_values"] = float(np.abs(black_and_white).max())
        height, width = processed_size((height, width))
        sizes = set(map(processed_size, _PROBE_IMAGE_SIZES))
        if len(sizes) > 1:
            step = math.gcd(*(side for size in sizes for side in size))
            # A processor that does not resize leaves the choice of size to the user.
            is_fixed &= not getattr(processor, "do_resize", True)
        normalizes = getattr(processor, "do_normalize", False)
        statistics = (processor.image_mean, processor.image_std) if normalizes else (0, 1)
        mean, std = (np.asarray(x, np.float32).reshape(-1, 1, 1) for x in statistics)

    def draw(context: SampleContext) -> Arrays:
        pixels = sample_media.images(context, "batch", channels, "height", "width")
        return {"pixel_values": (pixels / 2 + 0.5 - mean) / std}

    def axis(typical: int, *others: int) -> Axis:
        traced, other = (typical if is_fixed else size + -size % step for size in others)
        return Axis(typical, traced, other + step * (traced == other and not is_fixed))

    axes = {"height": axis(height, 161, 192), "width": axis(width, 195, 160)}
    return InputGenerator(draw, axes, {"pixel_values": {2: "height", 3: "width"}}, peaks)


def audio(folder: Path, config: PreTrainedConfig, parameters: Collection[str]) -> InputGenerator:
    """Generate the features of speech, with a time axis if their length varies."""
    extractor = saved_feature_extractor(folder)
    if extractor is None:
        raise InputError(
            f"{folder} has no preprocessor_config.json.",
            "Save the feature extractor beside the model.",
        )
    rate, main_input = extractor.sampling_rate, extractor.model_input_names[0]

    def shape_at(samples: int) -> tuple[int, ...]:
        return np.shape(extractor([np.zeros(samples)], sampling_rate=rate)[main_input])

    def extract(context: SampleContext, samples: int) -> Arrays:
        waves = sample_media.speech(context, "batch", samples, rate=rate)
        encoded = extractor(list(waves), sampling_rate=rate, return_tensors="np")
        return {name: np.asarray(encoded[name]) for name in parameters if name in encoded}

    typical, traced, other = map(shape_at, (4 * rate, rate + 123, rate // 2))
    if typical == other:  # the extractor pads to one length
        lengths = (4 * rate, max(4 * rate, getattr(extractor, "n_samples", 0)))
        return InputGenerator(lambda context: extract(context, lengths[context.index % 2]), {}, {})
    time = next(index for index, size in enumerate(typical) if size != other[index])
    time_axes = {main_input: time, "attention_mask": 1}

    def draw(context: SampleContext) -> Arrays:
        length = context.sizes["sequence"]
        if len(typical) == 2:  # a waveform
            return extract(context, length)
        features = extract(context, math.ceil((length + 4) * 4 * rate / typical[time]))
        for name in time_axes.keys() & features.keys():
            features[name] = features[name].take(range(length), time_axes[name])
        return features

    axes = {"sequence": Axis(typical[time], traced[time], other[time])}
    return InputGenerator(draw, axes, {name: {at: "sequence"} for name, at in time_axes.items()})
