"""Asking a pipeline for one text, and showing it as it is written."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import soxr
import torch
import transformers

from export_model.errors import InputError, first_line
from export_model.logs import ExportWarning

Show = Callable[[str], None]
_USUAL_TOKENS = 256


@dataclass
class Settings:
    """What is None is left to the model's generation config."""

    seed: int
    limit: int | None
    """The most tokens that the decoder takes, with its prompt."""
    max_tokens: int | None = None
    temperature: float | None = None
    beams: int | None = None
    raw: bool = False
    system: str | None = None


class _Streamer(transformers.TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, show: Show) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)


class _CutOff(transformers.StoppingCriteria):  # type: ignore[misc]
    """Stops nothing. It sees whether a pipeline's text reaches its last token without an end."""

    def __init__(self, most_tokens: int, ends: Any) -> None:
        self._most_tokens, self._ends, self._length, self._count = most_tokens, ends, 0, 0
        self.happened = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        length = input_ids.shape[1]
        self._count = self._count + 1 if length == self._length + 1 else 1  # or a new window starts
        self._length = length
        has_ended = np.isin(input_ids[:, -1].numpy(), self._ends).any()
        self.happened |= self._count == self._most_tokens and not has_ended
        return torch.zeros(len(input_ids), dtype=torch.bool)


def _tell_cut_off(count: int) -> None:
    cut = f"The text was cut off after {count:,} tokens. See --max-tokens."
    warnings.warn(cut, ExportWarning, stacklevel=1)


def _keywords(pipeline: Any, settings: Settings, used: int, show: Show | None) -> dict[str, Any]:
    """For `generate`. Beams cannot be streamed, since the best one changes until the end."""
    room = (settings.limit or 1 << 30) - used
    if room < 1:
        raise InputError(
            f"The prompt has {used:,} tokens, and this model takes {settings.limit:,} in all.",
            "Shorten it.",
        )
    torch.manual_seed(settings.seed)
    beams = settings.beams or pipeline.model.generation_config.num_beams or 1
    found: dict[str, Any] = {
        "max_new_tokens": min(settings.max_tokens or _USUAL_TOKENS, room),
        "num_beams": beams,
    }
    if settings.temperature is not None:
        found["do_sample"] = settings.temperature > 0
        found |= {"temperature": settings.temperature} if settings.temperature else {}
    if pipeline.model.generation_config.stop_strings:
        found["tokenizer"] = pipeline.tokenizer
    if show is not None and beams == 1:
        found["streamer"] = _Streamer(pipeline.tokenizer, show)
    return found


def _written(pipeline: Any, inputs: Any, used: int, settings: Settings, show: Show) -> str:
    """`used` is the number of tokens that the decoder starts with."""
    keywords = _keywords(pipeline, settings, used, show)
    tokens = pipeline.model.generate(**inputs, **keywords)[0, used:]
    text = str(pipeline.tokenizer.decode(tokens, skip_special_tokens=True))
    show("\n" if "streamer" in keywords else f"{text}\n")
    ends = pipeline.model.generation_config.eos_token_id
    if len(tokens) == keywords["max_new_tokens"] and not np.isin(tokens[-1].item(), ends):
        _tell_cut_off(len(tokens))
    return text


def answer(pipeline: Any, prompt: str, settings: Settings, show: Show) -> str:
    tokenizer = pipeline.tokenizer
    if tokenizer.chat_template and not settings.raw:
        turns = {"system": settings.system, "user": prompt}
        chat = [{"role": role, "content": text} for role, text in turns.items() if text]
        try:
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        except jinja2.TemplateError as error:
            raise InputError(
                f"The chat template refuses this: {first_line(error)}",
                "Leave out --system, or add --raw.",
            ) from error
    elif settings.system:
        raise InputError("--system needs a chat template.", "Put that text in --prompt.")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    used = 1 if pipeline.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return _written(pipeline, inputs, used, settings, show)


def describe(pipeline: Any, picture: Any, settings: Settings, show: Show) -> str:
    return _written(pipeline, pipeline.preprocess(picture), 1, settings, show)


def transcribe(pipeline: Any, sound: np.ndarray, rate: int, settings: Settings, show: Show) -> str:
    """A sound that takes several windows is shown at the end, since the windows overlap."""
    extractor, options = pipeline.feature_extractor, dict[str, Any]()
    sound = soxr.resample(sound, rate, extractor.sampling_rate)
    cut_off, most_tokens = None, 0
    if pipeline.model.can_generate():
        is_long = len(sound) > getattr(extractor, "n_samples", len(sound))
        # A few tokens go first, for the language and the task.
        keywords = _keywords(pipeline, settings, 8, None if is_long else show)
        most_tokens = keywords["max_new_tokens"]
        cut_off = _CutOff(most_tokens, pipeline.model.generation_config.eos_token_id)
        watching = transformers.StoppingCriteriaList([cut_off])
        options["generate_kwargs"] = keywords | {"stopping_criteria": watching}
        options |= {"return_timestamps": True} if is_long else {}
    streamed = "streamer" in options.get("generate_kwargs", {})
    text = str(pipeline(sound, **options)["text"])
    show("\n" if streamed else f"{text}\n")
    if cut_off is not None and cut_off.happened:
        _tell_cut_off(most_tokens)
    return text
