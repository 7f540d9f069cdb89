"""Generating one text with a pipeline, and streaming it to the user."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import numpy as np
import soxr
import torch
import transformers
from PIL import Image
from transformers import Pipeline, PreTrainedTokenizerBase

from export_model.errors import InputError, first_line
from export_model.inference.transformers import chat, speech
from export_model.options import flag_of
from export_model.runtime.text.chats import Turn, turns_for
from export_model.runtime.text.lengths import max_new_tokens, warn_cut_off

_SPEECH_PROMPT_LENGTH = 8
"""Room for the tokens that start a transcript, and give its language and task."""


class _Streamer(transformers.TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: PreTrainedTokenizerBase, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)


class _TruncationDetector(transformers.StoppingCriteria):  # type: ignore[misc]
    """Records whether a text reaches `max_tokens` without an end token. It stops nothing."""

    def __init__(self, max_tokens: int, eos_ids: int | list[int]) -> None:
        self._max_tokens, self._eos_ids, self._length, self._count = max_tokens, eos_ids, 0, 0
        self.truncated = False

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        length = input_ids.shape[1]
        self._count = self._count + 1 if length == self._length + 1 else 1  # or a new window starts
        self._length = length
        has_ended = np.isin(input_ids[:, -1].numpy(), self._eos_ids).any()
        self.truncated |= self._count == self._max_tokens and not has_ended
        return torch.zeros(len(input_ids), dtype=torch.bool)


@contextlib.contextmanager
def _explaining_refusal() -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateError as error:
        raise InputError(
            f"The chat template refuses this: {first_line(error)}",
            "Leave out --system, or add --raw.",
        ) from error


@dataclass
class TextGenerator:
    """A pipeline with the user's settings. Those that are None come from its generation config."""

    pipeline: Pipeline
    show: Callable[[str], None]
    """Receives the text, piece by piece."""
    seed: int
    context_length: int | None
    max_tokens: int | None = None
    temperature: float | None = None
    beams: int | None = None
    raw: bool = False
    system: str | None = None
    language: str | None = None
    translate: bool = False
    timestamps: bool = False
    segments: list[speech.Segment] | None = field(default=None, init=False)
    """With `timestamps`, the parts of the last transcript."""

    def complete(self, prompt: str) -> str:
        """Continue a prompt, or answer it if the tokenizer has a chat template."""
        tokenizer = self.pipeline.tokenizer
        if turns := self._turns(prompt, tokenizer.chat_template):
            with _explaining_refusal():
                inputs = tokenizer.apply_chat_template(
                    chat.messages(tokenizer, turns),
                    add_generation_prompt=True,
                    return_dict=True,
                    return_tensors="pt",
                )
        else:
            inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        is_seq2seq = self.pipeline.model.config.is_encoder_decoder
        return self._generate(inputs, 1 if is_seq2seq else inputs["input_ids"].shape[1])

    def answer(self, prompt: str, images: Sequence[Image.Image]) -> str:
        """Have a vision-language model reply to a prompt about any number of images."""
        processor = self.pipeline.processor
        if turns := self._turns(prompt, processor.chat_template):
            with _explaining_refusal():
                text = chat.image_prompt(processor, turns, len(images))
        else:
            text = chat.with_image_tokens(processor, prompt, len(images))
        try:
            inputs = chat.prompt_inputs(processor, text, images)
        except (ValueError, IndexError, StopIteration) as error:
            raise InputError(
                f"The processor refuses this prompt or its images: {first_line(error)}",
                "Give other images, and leave the image token out of --prompt.",
            ) from error
        return self._generate(inputs, inputs["input_ids"].shape[1])

    def _turns(self, prompt: str, template: object) -> list[Turn]:
        return turns_for(prompt, self.system, bool(template) and not self.raw)

    def caption(self, image: Image.Image) -> str:
        return self._generate(self.pipeline.preprocess(image), 1)

    def transcribe(self, audio: np.ndarray, rate: int) -> str:
        """Transcribe audio. If it takes several windows it is not streamed, as they overlap."""
        model, extractor = self.pipeline.model, self.pipeline.feature_extractor
        prompt = speech.prompt_arguments(model, self.language, self.translate)
        if self.timestamps:
            speech.require_timestamps(model)
        duration, audio = len(audio) / rate, soxr.resample(audio, rate, extractor.sampling_rate)
        if not model.can_generate():
            self._refuse_search_settings()
            return self._finish(self.pipeline(audio)["text"], {}, False)
        # Each further window starts at the last timestamp of the one before.
        needs_times = self.timestamps or len(audio) > getattr(extractor, "n_samples", len(audio))
        kwargs = self._generate_kwargs(_SPEECH_PROMPT_LENGTH, may_stream=not needs_times)
        eos_ids = model.generation_config.eos_token_id
        detector = _TruncationDetector(kwargs["max_new_tokens"], eos_ids)
        kwargs["stopping_criteria"] = transformers.StoppingCriteriaList([detector])
        timestamps = {"return_timestamps": True} if needs_times else {}
        result = self.pipeline(audio, generate_kwargs=kwargs | prompt, **timestamps)
        text = result["text"]
        if self.timestamps:
            self.segments = speech.segments_of(result["chunks"], duration)
            text = "\n".join(map(str, self.segments))
        return self._finish(text, kwargs, detector.truncated)

    def _refuse_search_settings(self) -> None:
        for name in ("max_tokens", "temperature", "beams"):
            if getattr(self, name) is not None:
                raise InputError(
                    f"{flag_of(name)} does not apply to this {type(self.pipeline.model).__name__}, "
                    "which transcribes in one pass.",
                    "Drop it.",
                )

    def _generate(self, inputs: Mapping[str, torch.Tensor], prompt_length: int) -> str:
        model, kwargs = self.pipeline.model, self._generate_kwargs(prompt_length, may_stream=True)
        tokens = model.generate(**inputs, **kwargs)[0, prompt_length:]
        is_full = len(tokens) == kwargs["max_new_tokens"]
        truncated = is_full and not np.isin(tokens[-1].item(), model.generation_config.eos_token_id)
        text = self.pipeline.tokenizer.decode(tokens, skip_special_tokens=True)
        return self._finish(text, kwargs, truncated)

    def _generate_kwargs(self, prompt_length: int, may_stream: bool) -> dict[str, Any]:
        config = self.pipeline.model.generation_config
        torch.manual_seed(self.seed)
        kwargs: dict[str, Any] = {
            "max_new_tokens": max_new_tokens(self.max_tokens, prompt_length, self.context_length),
            "num_beams": self.beams or config.num_beams or 1,
        }
        if self.temperature is not None:
            kwargs["do_sample"] = self.temperature > 0
        if self.temperature:
            kwargs["temperature"] = self.temperature
        if config.stop_strings:
            kwargs["tokenizer"] = self.pipeline.tokenizer
        if may_stream and kwargs["num_beams"] == 1:  # the best beam changes until the end
            kwargs["streamer"] = _Streamer(self.pipeline.tokenizer, self.show)
        return kwargs

    def _finish(self, text: str, kwargs: Mapping[str, Any], truncated: bool) -> str:
        """Show the text unless it was streamed, and warn if it was truncated."""
        self.show("\n" if "streamer" in kwargs else f"{text}\n")
        if truncated:
            warn_cut_off(kwargs["max_new_tokens"])
        return text
