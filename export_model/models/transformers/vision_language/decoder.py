"""The family of a vision-language model's decoder, whose samples have real images among their text.

It is the family of the text model's step, with embeddings in place of its ids.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, ProcessorMixin

from export_model.data.corpus import NO_CORPUS, Corpus, Split
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, first_line
from export_model.exporters.spec import LazyModule, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.inference.pytree import leaves
from export_model.inference.tensors import as_tensors
from export_model.models.family import Family, ModelCall
from export_model.models.transformers import preprocessing
from export_model.models.transformers.vision_language import parts, prompts
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import EMBEDS, TOKEN_TYPES

_POSITIONS = "position_ids"
_REPLY_TOKENS = 24
_MOST_IMAGE_TOKENS = 12
"""In a short sample. All its predictions are judged, and nothing reads those within an image."""


class ImageChat(NamedTuple):
    """A prompt with an image, as the whole model was seen to handle it."""

    inputs: Tensors
    """What the processor gave."""
    by_token: Arrays
    """The decoder's inputs, as [tokens, ...]. Positions are given as offsets from the index."""
    logits: np.ndarray
    """For the reply's first token."""
    reply: list[int]
    takes_list: bool
    """Whether the model has its image features in a list."""


class ImageChats:
    """Has the PyTorch model answer questions about photographs, each when it is first needed.

    In a row of ids, a prompt's tokens get negative ones, which stand for what was recorded.
    """

    def __init__(self, module: LazyModule, processor: ProcessorMixin) -> None:
        self._module, self._processor = module, processor
        self._chats: dict[object, tuple[ImageChat, list[int]]] = {}
        self._tokens: list[tuple[ImageChat, int]] = []

    def get(self, split: Split, corpus: Corpus, index: int) -> tuple[ImageChat, list[int]]:
        """Return a chat, and the ids of its prompt."""
        key = split, tuple(corpus.images), index
        if key not in self._chats:
            rng = np.random.default_rng([split, index])
            # The first photograph would be gray and dim.
            chat = self._record(SampleContext({}, rng, 0, split, corpus, index=1 + index))
            start, length = len(self._tokens), len(chat.by_token[EMBEDS])
            self._tokens += [(chat, place) for place in range(length)]
            self._chats[key] = chat, [~number for number in range(start, start + length)]
        return self._chats[key]

    def rows(self, split: Split, corpus: Corpus) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the ids of one prompt after another, each with those of its reply."""
        for chat, ids in (self.get(split, corpus, index) for index in itertools.count()):
            yield ids, chat.reply

    def token(self, negative_id: int) -> Arrays:
        chat, place = self._tokens[~negative_id]
        return {name: x[place] for name, x in chat.by_token.items()}

    def _record(self, context: SampleContext) -> ImageChat:
        model, calls = self._module.get(), list[dict[str, Any]]()
        limit = preprocessing.context_length(model.config) or preprocessing.UNLIMITED
        prompt = prompts.sample_prompt(self._processor, context, 1, limit - _REPLY_TOKENS)
        if prompt is None:
            cause = f"No prompt with an image, and a reply, fits in this model's {limit} positions."
            raise InputError(cause, parts.TEXT_ONLY_REMEDY)
        inputs = dict(prompt.inputs(self._processor))

        def keep(_: object, args: object, kwargs: dict[str, Any]) -> None:
            calls.append(dict(kwargs))

        with (
            preserved(model),
            model.register_forward_pre_hook(keep, with_kwargs=True),
            model.get_decoder().register_forward_pre_hook(keep, with_kwargs=True),
        ):
            result = _generate(model, inputs)
        whole, language = calls[:2]
        encoded = (whole.get("mm_encoder_outputs") or {}).get("image")
        features = getattr(encoded, "pooler_output", None)
        if language.get(EMBEDS) is None or features is None:
            cause = f"{type(model).__name__} does not put image features among its embeddings."
            raise InputError(cause, parts.TEXT_ONLY_REMEDY)
        layers = len(language.get(parts.DEEPSTACK_EMBEDS) or ())
        by_token = {name: x[0] for name, x in parts.embeddings_in(language, layers).items()}
        by_token |= {name: inputs[name][0] for name in TOKEN_TYPES if name in inputs}
        length, positions = inputs["input_ids"].shape[1], whole[_POSITIONS]
        # Before multimodal RoPE's three rows, `generate` puts the plain positions.
        positions = positions[0] if positions.ndim == 2 else positions[-3:, 0]
        by_token[_POSITIONS] = (positions - torch.arange(length)).movedim(-1, 0)
        return ImageChat(
            inputs,
            {name: x.numpy() for name, x in by_token.items()},
            result.logits[0][0].numpy(),
            result.sequences[0, length:].tolist(),
            takes_list=not isinstance(features, torch.Tensor),
        )


def _generate(model: PreTrainedModel, inputs: Tensors) -> Any:
    settings = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    settings |= {"min_new_tokens": _REPLY_TOKENS, "max_new_tokens": _REPLY_TOKENS}
    try:
        return model.generate(
            **inputs,
            **settings,
            stop_strings=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{type(model).__name__} fails on what its own processor gives: {first_line(error)}",
            f"Check that the processor's settings are this model's. {parts.TEXT_ONLY_REMEDY}",
        ) from error


def decoder_family(text: Family, embedding: Family, chats: ImageChats) -> tuple[Family, int | None]:
    """Turn the family of the text model's step into one that takes `embedding`'s results.

    If it takes token types, this also returns the type of a token that sees only earlier ones.
    """
    module, names = text.module, list(embedding.output_axes)
    first, _ = chats.get(Split.CALIBRATION, NO_CORPUS, 0)
    sizes = dict.fromkeys(embedding.axes, 0) | {"batch": 1, "sequence": 1}
    no_images = as_tensors(embedding.draw(preprocessing.probe_context(sizes)))

    def call(model: PreTrainedModel, inputs: Tensors) -> Tensors:
        ids = torch.zeros(inputs[EMBEDS].shape[:2], dtype=torch.int64)
        others = {name: x for name, x in inputs.items() if name not in names}
        with (
            parts.given_embeddings(model, {name: inputs[name] for name in names}),
            parts.as_first_step(model) if inputs.keys() & TOKEN_TYPES else contextlib.nullcontext(),
        ):
            return text.call(model, {"input_ids": ids} | others)

    def draw(context: SampleContext, causal_types: Mapping[str, int]) -> Arrays:
        inputs = text.draw(context)
        ids = inputs.pop("input_ids").copy()
        if not context.token_rows:
            _put_image(ids[0], chats, context, module.get().config.image_token_id)
        with torch.no_grad():
            tensors = no_images | {"input_ids": torch.from_numpy(ids.clip(0))}
            by_token = {x: y.numpy() for x, y in embedding.call(module.get(), tensors).items()}
        by_token |= {name: np.full_like(ids, value) for name, value in causal_types.items()}
        offsets = np.zeros((*ids.shape, *first.by_token[_POSITIONS].shape[1:]), np.int64)
        for row, place in np.argwhere(ids < 0):
            token = chats.token(ids[row, place])
            offsets[row, place:] = token[_POSITIONS]  # the text that follows goes on from there
            for name, array in by_token.items():
                array[row, place] = token[name]
        offsets = offsets if offsets.ndim == 2 else offsets.transpose(2, 0, 1)
        inputs[_POSITIONS] = np.ascontiguousarray((inputs[_POSITIONS] + offsets).clip(0))
        past = inputs["attention_mask"].shape[1] - ids.shape[1]
        for name, value in causal_types.items():
            inputs[name] = np.pad(by_token.pop(name), ((0, 0), (past, 0)), constant_values=value)
        return by_token | inputs

    traced = {name: axis.traced for name, axis in text.axes.items()}
    example = draw(preprocessing.probe_context(traced), {})
    types = _causal_types(module, call, example, first.by_token.keys() & TOKEN_TYPES)
    input_axes = text.input_axes | embedding.output_axes
    input_axes |= dict.fromkeys(types, text.input_axes["attention_mask"])
    if example[_POSITIONS].ndim == 3:
        input_axes[_POSITIONS] = {1: "batch", 2: "sequence"}
    family = dataclasses.replace(
        text,
        call=call,
        draw=functools.partial(draw, causal_types=types),
        input_axes=input_axes,
        variant="step on embeddings",
        image_chats=chats.rows,
    )
    return family, next(iter(types.values()), None)


def _put_image(row: np.ndarray, chats: ImageChats, context: SampleContext, token_id: int) -> None:
    """Replace some tokens in the first half of a row with the end of an image.

    The first token stays. Without that attention sink, rounding cost SmolVLM ten times the KL.
    """
    count = min(len(row) // 2, _MOST_IMAGE_TOKENS)
    chat, ids = chats.get(context.split, context.corpus, 0)
    image = np.array(ids)[chat.inputs["input_ids"][0].numpy() == token_id]
    image = image[max(len(image) - count, 0) :]
    row[1 : 1 + len(image)] = image


def _causal_types(
    module: LazyModule, call: ModelCall, example: Arrays, names: Iterable[str]
) -> dict[str, int]:
    """Return the inputs of token types that change the masks, each with its type that does not."""
    model = module.get()

    def language_model_tensors(types: Mapping[str, int]) -> dict[object, torch.Tensor]:
        inputs = example | {x: np.full_like(example["attention_mask"], types[x]) for x in types}
        with torch.no_grad(), preserved(model):
            arguments = parts.language_model_arguments(
                model, lambda: call(model, as_tensors(inputs))
            )
        return {path: x for path, x in leaves(arguments) if isinstance(x, torch.Tensor)}

    def has_no_effect(name: str, value: int) -> bool:
        given = language_model_tensors({name: value})
        return given.keys() == usual.keys() and all(given[x].equal(usual[x]) for x in given)

    usual = language_model_tensors({})
    harmless = {name: [x for x in (0, 1) if has_no_effect(name, x)] for name in names}
    if not all(harmless.values()):
        cause = f"{type(model).__name__} takes token types whose meaning is not known here."
        raise InputError(cause, parts.TEXT_ONLY_REMEDY)
    return {name: values[0] for name, values in harmless.items() if len(values) == 1}
