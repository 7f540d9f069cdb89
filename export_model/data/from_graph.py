"""Guessing samples for an ONNX file from its inputs' names, types and shapes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import logging
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.data import recordings, sample_media, synthetic
from export_model.data.corpus import Corpus, Split
from export_model.data.dataset import Dataset
from export_model.data.generator import SampleGenerator
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.graph import query as q
from export_model.graph.analysis.input_uses import (
    compared_values,
    expected_distribution,
    table_rows,
)
from export_model.graph.analysis.shapes import axis_role, input_shapes
from export_model.graph.ports import describe_ports
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import shapes_at, sizes_of
from export_model.shapes.expressions import Sizes
from export_model.shapes.limits import check_element_count

if TYPE_CHECKING:
    import tokenizers

logger = logging.getLogger(__name__)
_USUAL_NORMALIZATIONS = ((0.5, 0.5), (0.45, 0.225))
"""The mean and standard deviation that put pixels in [-1, 1], and about those of ImageNet."""
_STRING_TABLES = ("cats_strings", "keys_strings", "pool_strings")
"""The attributes in which ops list the categories or the words that they know."""
_PLAIN_WORDS = ("the", "Garden", "42", "déjà vu")


def guess_dataset(
    model: ir.Model, folder: Path, typical_shapes: dict[str, tuple[int, ...]], corpus: Corpus
) -> Dataset:
    """Make a dataset for a graph. `folder` may hold its tokenizer or its processor's config."""
    check_element_count(typical_shapes.values(), "The inputs")
    inputs = describe_ports(model.graph.inputs)
    guesser = _InputGuesser(model, folder, typical_shapes)
    typical = sizes_of(typical_shapes, inputs)
    generator = SampleGenerator(guesser.draw, _label, typical, corpus)
    if corpus:
        if corpus.texts and guesser.tokenizer is None:
            raise InputError(
                "--inputs has sentences, but no tokenizer.json is beside the model.",
                "Put the model's own there, or give its tensors as FILE.npz.",
            )
        generator.require_corpus_used("this graph")
        note = corpus.note
        if corpus.images and guesser.normalization is None:
            note += " No preprocessor_config.json is beside the model, so pixels go from -1 to 1."
        if corpus.sounds:
            note += " The model is assumed to take a plain waveform at 16 kHz."
        test, calibration = map(generator.corpus_samples, (Split.TEST, Split.CALIBRATION))
    else:
        roles = {axis_role(axis) for axis in typical}
        changed = {role: size for role, size in (("batch", 2), ("sequence", 24)) if role in roles}
        other = sizes_of(input_shapes(inputs, changed, typical_shapes), inputs)
        test = [generator.sample(typical, 0.98, 0), generator.sample(other, 0.02, 1)]
        calibration = [generator.sample(typical, 0, 2, False), generator.sample(other, 1, 3, False)]
        basis = "" if guesser.tokenizer is None else ", and the tokenizer beside the model"
        note = (
            f"The samples were guessed from the inputs' names{basis}. Real ones, given with "
            "--inputs, prove more."
        )
    add_note(note)
    return Dataset(test, calibration, typical_shapes, generator=generator)


def guess_sample(model: ir.Model, folder: Path, shapes: dict[str, tuple[int, ...]]) -> Sample:
    """Make one sample of these shapes, to see whether the graph runs on it."""
    check_element_count(shapes.values(), "The inputs")
    sizes = sizes_of(shapes, describe_ports(model.graph.inputs))
    generator = SampleGenerator(_InputGuesser(model, folder, shapes).draw, _label, sizes)
    return generator.sample(sizes, 0.98, 0)


def _label(sizes: Sizes, inputs: Arrays) -> str:
    return "guessed " + ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())


def _scores_pairs(output: ir.Value) -> bool:
    """Tell whether it is a reranker's one logit, or the start of an answer to a question."""
    dims = q.dims(output) or []
    return output.name == "start_logits" or (output.name == "logits" and dims[1:] == [1])


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[3] in (1, 3) and shape[1] > 4


def _pixels(shape: tuple[int, ...], context: SampleContext) -> np.ndarray:
    """Return images from -1 to 1, with their channels where the shape has them."""
    if not _is_channels_last(shape):
        return sample_media.images(context, *shape)
    return np.moveaxis(sample_media.images(context, shape[0], shape[3], *shape[1:3]), 1, -1)


def _as_expected(value: ir.Value, standard: np.ndarray) -> np.ndarray:
    """Undo the graph's own normalization, so that its first layer reads these standard values."""
    implied = expected_distribution(value, by_weights=False)
    if implied is None:
        return standard
    mean, spread = implied
    is_near = np.abs(mean).max() <= 1 and spread.min() >= 1 / 4 and spread.max() <= 4
    return standard if is_near else np.asarray(mean + spread * standard)


def _file_bytes(shape: tuple[int, ...], context: SampleContext) -> np.ndarray:
    """Fill each row with UTF-8 text or, in turn, with a binary file."""
    texts = synthetic.sentences(dataclasses.replace(context, sizes={"batch": shape[0]}))
    files, rows = recordings.paths("images", context.split), np.empty(shape, np.uint8)
    for row, text in enumerate(texts):
        turn, is_binary = divmod(context.index + row, 2)
        content = files[turn % len(files)].read_bytes() if is_binary else text.encode()
        rows[row] = np.resize(np.frombuffer(content, np.uint8), shape[1])
    return rows


class _Tokens(NamedTuple):
    """A padded batch. `types` is 1 in the second text of a pair."""

    ids: np.ndarray
    mask: np.ndarray
    types: np.ndarray


class _InputGuesser:
    def __init__(
        self, model: ir.Model, folder: Path, typical_shapes: dict[str, tuple[int, ...]]
    ) -> None:
        self._inputs, self._typical_shapes = model.graph.inputs, typical_shapes
        self._takes_pairs = any(map(_scores_pairs, model.graph.outputs))
        self._classifies = any(x.name == "logits" and q.rank(x) == 2 for x in model.graph.outputs)
        attributes = (x for node in q.all_nodes(model.graph) for x in node.attributes.values())
        tables = (x.value for x in attributes if x.name in _STRING_TABLES)
        self._strings = [text for table in tables for text in table]
        self._folders, self._text_rng = (folder, folder.parent), np.random.default_rng(0)

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer | None:
        for folder in self._folders:
            try:
                import tokenizers

                return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            except Exception as error:  # tokenizers raises a plain Exception, or is not installed
                logger.debug("No tokenizer is read from %s: %s", folder, error)
        return None

    @functools.cached_property
    def normalization(self) -> list[np.ndarray] | None:
        """The mean and standard deviation that the model's processor applies to pixels."""
        for folder in self._folders:
            try:
                config = json.loads((folder / "preprocessor_config.json").read_bytes())
                normalizes = config.get("do_normalize", True)
                stats = (config["image_mean"], config["image_std"]) if normalizes else (0, 1)
                return [np.reshape(values, (-1, 1, 1)) for values in stats]
            except (OSError, ValueError, KeyError, AttributeError) as error:
                logger.debug("No image normalization is read from %s: %r", folder, error)
        return None

    def draw(self, context: SampleContext) -> Arrays:
        inputs = describe_ports(self._inputs)
        shapes = shapes_at(context.sizes, inputs, self._typical_shapes)
        # Token ids and their mask must come from the same text, so each gets a copy of one state.
        rng = context.rng if context.corpus.texts else np.random.default_rng(int(context.held_out))
        self._text_rng = copy.deepcopy(rng)
        arrays: Arrays = {}
        for value, port in zip(self._inputs, inputs, strict=True):
            is_plain = q.is_plain_tensor(value) or q.is_tensor(value, ir.DataType.STRING)
            guess = self._guess(value, shapes[port.name], context) if is_plain else None
            if guess is None:
                raise InputError(
                    f"Values for input '{port.name}', {port.signature}, cannot be guessed.",
                    "Give a real sample with --inputs FILE.npz, or pass --no-validate.",
                )
            arrays[port.name] = np.array(guess, port.dtype, order="C")
        return arrays

    def _guess(
        self, value: ir.Value, shape: tuple[int, ...], context: SampleContext
    ) -> np.ndarray | None:
        name = q.name_of(value).lower()
        if value.dtype == ir.DataType.STRING:
            return context.rng.choice(self._strings or _PLAIN_WORDS, shape)
        if "timestep" in name:
            return np.full(shape, round(999 * context.noise_level))
        if "mask" in name and shape:
            return self._tokens(shape, context).mask if len(shape) == 2 else np.ones(shape)
        if value.dtype is not None and value.dtype.is_floating_point():
            if len(shape) == 2 and re.search("input_values|waveform|audio$|speech$", name):
                return sample_media.speech(context, *shape, rate=recordings.SAMPLING_RATE)
            is_image = len(shape) == 4
            values = self._image(shape, context) if is_image else context.normal(*shape)
            is_stated = is_image and (context.corpus.images or self.normalization is not None)
            return _as_expected(value, values) if context.index % 2 and not is_stated else values
        if "token_type" in name or "segment" in name:
            return self._tokens(shape, context).types if len(shape) == 2 else np.zeros(shape)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if len(shape) == 2 and (rows := table_rows(value)) is not None:
            return self._tokens(shape, context).ids % rows
        if "byte" in name and len(shape) == 2:
            return _file_bytes(shape, context)
        if value.dtype == ir.DataType.UINT8 and len(shape) == 4:
            return np.round(127.5 + 127.5 * _pixels(shape, context))
        if value.dtype == q.BOOL:  # it may choose a branch, so consecutive samples differ
            return (np.arange(math.prod(shape)).reshape(shape) + context.index) % 2
        known = compared_values(value)
        return None if known is None else context.rng.choice(known or [0], shape)

    def _image(self, shape: tuple[int, ...], context: SampleContext) -> np.ndarray:
        clean = _pixels(shape, context)
        denoises = any("timestep" in q.name_of(value).lower() for value in self._inputs)
        if _is_channels_last(shape) and not denoises:
            return clean
        if denoises or shape[1] not in (1, 3):
            return synthetic.add_diffusion_noise(context, clean)
        stated = self.normalization
        if stated is not None and any(len(values) not in (1, shape[1]) for values in stated):
            stated = None  # it is for another input, such as the image beside this depth map
        usual = _USUAL_NORMALIZATIONS[0 if context.corpus.images else context.index % 2]
        mean, deviation = stated or usual
        return np.asarray((clean / 2 + 0.5 - mean) / deviation)

    def _tokens(self, shape: tuple[int, ...], context: SampleContext) -> _Tokens:
        (batch, length), tokenizer, rng = shape, self.tokenizer, copy.deepcopy(self._text_rng)
        if tokenizer is None:
            mask = np.arange(length) < np.maximum(length - 3 * np.arange(batch), 1)[:, None]
            types = mask & (np.arange(length) > length // 3) & self._takes_pairs
            return _Tokens(rng.integers(1 << 30, size=shape) * mask, mask, types)
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=(tokenizer.padding or {}).get("pad_id", 0))
        has_pairs = self._takes_pairs or (self._classifies and context.corpus.has_pairs)
        make = synthetic.sentence_pairs if has_pairs else synthetic.sentences
        texts = make(dataclasses.replace(context, sizes={"batch": batch}, rng=rng))
        encoded = tokenizer.encode_batch(texts)
        rows = np.array([(x.ids, x.attention_mask, x.type_ids) for x in encoded])
        return _Tokens(*rows.swapaxes(0, 1))
