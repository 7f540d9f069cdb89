"""The built-in texts for decoders: passages in several languages, code, and chat.

They are in `texts/`, one file for each subset. A language model wrote them for this project.
"""

from __future__ import annotations

import functools
import itertools
import json
from importlib import resources
from typing import Any

from export_model.data.corpus import Split

ENGLISH, CODE, CHAT = "English", "code", "chat"
OTHER = "other"
"""A few passages each in many more languages. It is too varied to be judged as one subset."""
JUDGED = (ENGLISH, "French", "German", "Spanish", "Russian", "Chinese", "Japanese", CODE)
_SPLIT_ORDER = (
    *(Split.TUNING, Split.CALIBRATION, Split.TEST),
    *(Split.CALIBRATION, Split.TEST, Split.CALIBRATION),
)
"""A file's items go to these splits in turn. The test split has enough for two samples."""


@functools.cache
def _items(subset: str, split: Split) -> tuple[Any, ...]:
    file = resources.files(__package__).joinpath("texts", f"{subset.lower()}.json")
    items = zip(json.loads(file.read_text("utf-8")), itertools.cycle(_SPLIT_ORDER))
    return tuple(item for item, its_split in items if its_split == split)


def passages(subset: str, split: Split) -> tuple[str, ...]:
    return _items(subset, split)


def all_passages(split: Split) -> list[str]:
    return [text for subset in (*JUDGED, OTHER) for text in passages(subset, split)]


def chats(split: Split) -> list[tuple[str, str]]:
    """Return pairs of a user's question and an assistant's reply."""
    return [(question, reply) for question, reply in _items(CHAT, split)]
