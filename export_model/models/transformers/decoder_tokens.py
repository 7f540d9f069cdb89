"""Tokens for a decoder's samples, from its own tokenizer and chat template."""

from __future__ import annotations

import datetime
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import numpy as np
from transformers import PreTrainedTokenizerBase

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, first_line
from export_model.inference.transformers import chat
from export_model.models.transformers.preprocessing import RANDOM_TOKENS_NOTE
from export_model.report.notes import add_note

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEMPLATE_DATE = datetime.date(2025, 1, 1)
"""Some chat templates write today's date, and samples must not change from day to day."""
_PREAMBLE_START, _PREAMBLE_END = 32, 8
"""The tokens that are kept of a long default system prompt, which would fill every row."""


@dataclass
class TokenSampler:
    """Draws tokens for a decoder: continuous text, left-padded by a different amount per row."""

    tokenizer: PreTrainedTokenizerBase | None
    vocab_size: int
    start_token: int | None
    """What every text starts with, even if the tokenizer does not add it."""

    def draw(self, context: SampleContext, length: int, pad: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and their mask. Without `pad`, given rows are cut to the shortest."""
        batch, _ = context.shape("batch", length)
        rows = context.token_rows
        if not rows:
            padding = np.minimum(3 * (np.arange(batch) % 4), length // 2) * pad
            ids = np.array(list(map(np.roll, self._corpus_rows(context, length), padding)))
        else:
            length = length if pad else min(map(len, rows))
            padding = np.array([max(0, length - len(row)) for row in rows])
            ids = np.array([np.pad(row, (length, 0), "edge")[-length:] for row in rows])
        return ids.astype(np.int64), (np.arange(length) >= padding[:, None]).astype(np.int64)

    def _corpus_rows(self, context: SampleContext, length: int) -> np.ndarray:
        if self.tokenizer is None:
            add_note(RANDOM_TOKENS_NOTE)
            shape = context.sizes["batch"], length
            rows = context.rng.integers(self.vocab_size, size=shape).tolist()
        else:
            rows = [_encode(self.tokenizer, text) for text in synthetic.long_texts(context, length)]
        return np.array([np.resize(_with_start(ids, self.start_token), length) for ids in rows])


@dataclass
class DecoderTokenizer:
    """Implements `Tokenizer`. With no chat template, a chat is plain questions and answers."""

    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    """The model's. A tokenizer can have more tokens than that."""
    start_token: int | None = None

    def encode(self, text: str) -> list[int]:
        ids = _with_start(_encode(self.tokenizer, text), self.start_token)
        return ids[:-1] if ids[-1:] == [self.tokenizer.eos_token_id] else ids

    def can_represent(self, text: str) -> bool:
        kept = self.tokenizer.decode(self.encode(text), skip_special_tokens=True)
        return len("".join(kept.split())) > 0.75 * len("".join(text.split()))

    def encode_chat(self, turns: Sequence[str], leave_open: bool = False) -> list[int]:
        if not self._has_template:
            lines = map("{}: {}".format, itertools.cycle(["Question", "Answer"]), turns)
            return self.encode("\n".join(lines) + "\nAnswer:" * (len(turns) % 2))
        ids = self._templated(turns[:-1], turns[-1]) if leave_open else self._templated(turns)
        end = max(_PREAMBLE_START, self._preamble_length - _PREAMBLE_END)
        return ids[:_PREAMBLE_START] + ids[end:]

    @functools.cached_property
    def _has_template(self) -> bool:
        if not self.tokenizer.chat_template:
            return False
        try:
            short, long = self._templated(["Hi"]), self._templated(["Hi", "Hello", "Hi"])
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            fault = f"fails ({first_line(error)})"
        else:
            if len(long) <= len(short):
                fault = "keeps only one turn"
            elif max(long) >= self.vocab_size:
                fault = "has tokens that the model has no embedding for"
            else:
                return True
        add_note(f"The chat template {fault}, so chats were given as plain questions and answers.")
        return False

    @functools.cached_property
    def _preamble_length(self) -> int:
        """How many tokens the template writes before the first question."""
        pairs = zip(self._templated(["Who"]), self._templated(["Is it"]), strict=False)
        return next((index for index, (a, b) in enumerate(pairs) if a != b), 0)

    def _templated(self, turns: Sequence[str], reply: str = "") -> list[int]:
        template = self.tokenizer.get_chat_template()
        template = _TODAY.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)
        roles = itertools.cycle(["user", "assistant"])
        text = self.tokenizer.apply_chat_template(
            chat.messages(self.tokenizer, list(zip(roles, turns, strict=False))),
            add_generation_prompt=len(turns) % 2 == 1,
            tokenize=False,
            chat_template=template,
        )
        return _encode(self.tokenizer, text + reply, add_special_tokens=False)


def _with_start(ids: list[int], start: int | None) -> list[int]:
    return ids if start is None or ids[:1] == [start] else [start, *ids]


def _encode(tokenizer: PreTrainedTokenizerBase, text: str, **options: bool) -> list[int]:
    try:
        return list(tokenizer(text, verbose=False, **options)["input_ids"])
    except Exception as error:  # the tokenizers package raises no narrower class
        raise InputError(
            f"The tokenizer cannot encode a sample text: {first_line(error)}",
            "Add an unknown token to its vocabulary, for the characters that it lacks.",
        ) from error
