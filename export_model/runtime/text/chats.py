"""Messages in the form that a chat template takes: with strings, or with lists of typed parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jinja2

from export_model.errors import InputError

Turn = tuple[str, str]
"""A role, and its text."""
Chat = list[dict[str, Any]]


def turns_for(prompt: str, system: str | None, uses_template: bool) -> list[Turn]:
    """Return the chat, or nothing if the prompt is to be continued as it is."""
    if uses_template:
        return [("system", system), ("user", prompt)] if system else [("user", prompt)]
    if system:
        raise InputError("--system needs a chat template.", "Put that text in --prompt.")
    return []


def in_parts(turns: Sequence[Turn]) -> Chat:
    return [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]


def as_chat(turns: Sequence[Turn], render: Callable[[Chat], str]) -> Chat:
    """Return the messages. A multimodal model's template may leave out a text that is a string."""

    def keeps_text(chat: Chat) -> bool:
        try:
            return "Hello" in render(chat)
        except (jinja2.TemplateError, TypeError, InputError):
            return False

    takes_strings = keeps_text([{"role": "user", "content": "Hello"}])
    if not takes_strings and keeps_text(in_parts([("user", "Hello")])):
        return in_parts(turns)
    return [{"role": role, "content": text} for role, text in turns]
