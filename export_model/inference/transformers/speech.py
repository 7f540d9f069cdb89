"""What a speech model is asked for: a language, a translation or timestamps.

A model takes each as a token in its prompt, as Whisper does. Its generation config lists those.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedModel
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from export_model.errors import InputError, unknown


class Segment(NamedTuple):
    """A part of a transcript, with its times in seconds from the start of the audio."""

    start: float
    end: float
    text: str

    def __str__(self) -> str:
        return f"[{_clock(self.start)} --> {_clock(self.end)}] {self.text}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def segments_of(chunks: Iterable[Mapping[str, Any]], duration: float) -> list[Segment]:
    """Convert a pipeline's chunks. One that the model left open lasts until the audio ends."""
    segments: list[Segment] = []
    for chunk in chunks:
        (start, end), text = chunk["timestamp"], chunk["text"].strip()
        if start is None:
            start = segments[-1].end if segments else 0.0
        if text:
            segments.append(Segment(start, max(start, duration) if end is None else end, text))
    return segments


def prompt_arguments(
    model: PreTrainedModel, language: str | None, translate: bool
) -> dict[str, str]:
    """Return the arguments of `generate` for a language and a translation, if either is wanted."""
    arguments = {}
    if language is not None:
        tokens = _multilingual_setting(model, "--language", "lang_to_id")
        arguments["language"] = _language_token(language, tokens)
    if translate:
        _multilingual_setting(model, "--translate", "task_to_id")
        arguments["task"] = "translate"
    return arguments


def require_timestamps(model: PreTrainedModel) -> None:
    _setting(model, "--timestamps", "no_timestamps_token_id")


def _multilingual_setting(model: PreTrainedModel, flag: str, name: str) -> Any:
    if model.can_generate() and getattr(model.generation_config, "is_multilingual", None) is False:
        raise InputError(
            f"{flag} does not apply to this checkpoint, which is English-only.",
            "Drop it, or export a multilingual checkpoint.",
        )
    return _setting(model, flag, name)


def _setting(model: PreTrainedModel, flag: str, name: str) -> Any:
    """Return the entry of the generation config that `flag` needs, or else refuse the flag."""
    cause = f"{flag} does not apply to this {type(model).__name__}"
    remedy = "Drop it, or export a Whisper checkpoint"
    if not model.can_generate():
        raise InputError(f"{cause}: it has no decoder to prompt.", f"{remedy}.")
    value = getattr(model.generation_config, name, None)
    if value is None:
        raise InputError(
            f"{cause}: its generation_config.json has no {name}.",
            f"{remedy} whose generation config has that entry.",
        )
    return value


def _language_token(language: str, tokens: Mapping[str, int]) -> str:
    """Return the token of a language, which is given by its code or its English name."""
    codes = {token.strip("<|>"): token for token in tokens}
    names = {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    token = (names | codes).get(language.strip().lower())
    if token is None:
        is_code = len(language.replace("_", "-").partition("-")[0]) <= 3
        raise unknown("language", language, codes if is_code else names or codes)
    return token
