"""The real input that the parity check gives to each task's pipeline, and how it is passed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import Pipeline

from export_model.data import sample_media, synthetic
from export_model.data.corpus import Split
from export_model.exporters.spec import Tensors
from export_model.inference.transformers import chat
from export_model.models.transformers.vision_language import prompts
from export_model.tasks import IMAGE_TEXT_TO_TEXT, TASKS, TEXT_GENERATION

_NEW_TOKENS = 24
_LONG_PROMPT = 320
_QUESTION = "What is the capital of France?"


class PipelineCall(NamedTuple):
    """An input for a task's pipeline."""

    task: str
    max_length: int | None
    """The context length of a model that generates text. It is None for any other model."""
    description: str
    value: object
    processor_settings: Mapping[str, bool] = {}

    def arguments(self, pipeline: Pipeline) -> dict[str, object]:
        arguments: dict[str, object] = {}
        if self.max_length is not None:
            new_tokens = min(_NEW_TOKENS, self.max_length // 4)
            arguments = {"max_new_tokens": new_tokens, "do_sample": False, "use_cache": True}
        if self.task == TEXT_GENERATION:
            tokenizer = pipeline.tokenizer
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
            arguments |= {"batch_size": 2, "return_full_text": False}
        if self.task == IMAGE_TEXT_TO_TEXT:
            arguments = {"generate_kwargs": arguments, "return_full_text": False}
            arguments["processor_kwargs"] = dict(self.processor_settings)
        if TASKS[self.task].takes_labels:
            arguments["candidate_labels"] = ["travel", "cooking", "a landscape"]
        return arguments

    def run_with_hook(self, pipeline: Pipeline, hook: Callable[[Tensors, Tensors], None]) -> object:
        """Run, and call `hook(inputs, outputs)` after each forward. It may edit the outputs."""

        def after_forward(_: object, args: object, kwargs: dict[str, object], outputs: Any) -> None:
            inputs = {name: x for name, x in kwargs.items() if isinstance(x, torch.Tensor)}
            generates = self.max_length is not None
            hook(inputs, {"logits": outputs["logits"][:, -1]} if generates else outputs)

        with pipeline.model.register_forward_hook(after_forward, with_kwargs=True):
            return pipeline(self.value, **self.arguments(pipeline))


def sample_call(pipeline: Pipeline, task: str, max_length: int | None, seed: int) -> PipelineCall:
    rng = np.random.default_rng(seed)
    context = synthetic.SampleContext({"batch": 1}, rng, 0, Split.TEST, index=seed)
    takes, tokenizer = TASKS[task].takes, pipeline.tokenizer
    if task == IMAGE_TEXT_TO_TEXT and max_length is not None:
        return _image_text_call(pipeline.processor, context, max_length)
    if takes == "image":
        image = prompts.photograph(context, (360, 500))
        return PipelineCall(task, max_length, "a sample image, 500x360", image)
    if takes == "audio":
        rate = pipeline.feature_extractor.sampling_rate
        audio = sample_media.speech(context, 1, 3 * rate, rate=rate)[0]
        return PipelineCall(task, max_length, "3 seconds of speech", audio)
    if max_length is None:
        text = f"Ada loved her week in {tokenizer.mask_token if task == 'fill-mask' else 'Rome'}."
        return PipelineCall(task, None, text, text)
    length = min(_LONG_PROMPT, max_length // 2)
    tokens = tokenizer(synthetic.long_text(context, length), add_special_tokens=False)["input_ids"]
    texts = [_QUESTION, tokenizer.decode(tokens[:length])]
    if not tokenizer.chat_template:
        return PipelineCall(task, max_length, _QUESTION, texts)
    chats = [chat.messages(tokenizer, [("user", text)]) for text in texts]
    return PipelineCall(task, max_length, _QUESTION, chats)


def _image_text_call(
    processor: transformers.ProcessorMixin, context: synthetic.SampleContext, max_length: int
) -> PipelineCall:
    """Return a padded batch: a prompt with one image and, if it fits, one with two others."""
    room, start = max_length - _NEW_TOKENS, 7 + 3 * context.index
    contexts = {count: dataclasses.replace(context, index=start + count) for count in (1, 2)}
    drawn = (prompts.sample_prompt(processor, x, count, room) for count, x in contexts.items())
    rows = [row for row in drawn if row is not None]
    settings = chat.text_settings(processor, rows[0].text) | rows[-1].settings
    value = {"images": [row.images for row in rows], "text": [row.text for row in rows]}
    description = f"a photograph, and '{prompts.question(contexts[1])}'"
    return PipelineCall(IMAGE_TEXT_TO_TEXT, max_length, description, value, settings)
