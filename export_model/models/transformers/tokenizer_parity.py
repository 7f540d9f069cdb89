"""Checking that the `tokenizers` package alone gives the tokens that transformers gives.

transformers may build a tokenizer anew from its config, and ignore parts of the checkpoint's
tokenizer.json. The file in an export is the tokenizer as it was built, so only Python code around
it can make a difference. We look for such code, and then compare the two on some texts.
"""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from export_model.errors import InputError
from export_model.folder.layout import read_config
from export_model.report.notes import add_note
from export_model.runtime.text.tokenizer import CONFIG, MISMATCH_KEY, SavedTokenizer, Text, Tokens

logger = logging.getLogger(__name__)
_ENCODING_METHODS = ("__call__", "_encode_plus", "apply_chat_template")
_TEXTS = (
    "",
    "Hello, World! It's 3.14 o'clock. Is n't it ?",
    "  two  spaces\tand a tab\r\n\n",
    "Ça coûte 5 €, Straße, cafe\u0301, \ufb01n \uff21\u00a0\u200b",
    "Привет, мир. 你好世界。こんにちは 안녕 مرحبا 🙂",
)


def record(tokenizer: PreTrainedTokenizerBase, folder: Path, decodes: bool) -> None:
    """Add to the config in `folder` the result of the check, and what the class alone would say.

    Decoding is compared only if the runtime `decodes`. Many encoders' tokenizers differ there.
    """
    config = read_config(folder / CONFIG) | {MISMATCH_KEY: False}
    sides = ("padding_side", "truncation_side")
    config |= {name: "left" for name in sides if getattr(tokenizer, name) == "left"}
    (folder / CONFIG).write_text(json.dumps(config), "utf-8")
    if (mismatch := _mismatch(tokenizer, folder, decodes)) is not None:
        add_note(f"Only transformers can tokenize for this export: {mismatch}.")
        (folder / CONFIG).write_text(json.dumps(config | {MISMATCH_KEY: mismatch}), "utf-8")


def _mismatch(tokenizer: PreTrainedTokenizerBase, folder: Path, decodes: bool) -> str | None:
    """Say how the tokenizer that is saved in `folder` differs from `tokenizer`, if it does."""
    cls = type(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or any(
        getattr(cls, name) is not getattr(PreTrainedTokenizerFast, name)
        for name in _ENCODING_METHODS
    ):
        return f"{cls.__name__} has Python code of its own"
    try:
        saved = SavedTokenizer(folder)
    except InputError as error:
        return error.cause.replace(str(folder), "the export").rstrip(".")
    mismatch = _token_mismatch(tokenizer, saved) or _chat_mismatch(tokenizer, saved)
    return mismatch or (_decoding_mismatch(tokenizer, saved) if decodes else None)


def _result(function: Callable[..., object], *args: object) -> object:
    """Return None if the call raises, so that both tokenizers must refuse the same probes."""
    try:
        return function(*args)
    except Exception as error:  # a vocabulary may lack an unknown token, and a template may raise
        logger.debug("The tokenizer refuses %r: %s", args, error)
        return None


def _probes(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return texts to compare on. The last are of the vocabulary's own words."""
    size = tokenizer.vocab_size
    ids = list(range(0, size, size // 20 + 1))
    words = tokenizer.backend_tokenizer.decode(ids)
    return [*_TEXTS, " a ".join(tokenizer.all_special_tokens), words, *words.split()[:1]]


def _token_mismatch(tokenizer: PreTrainedTokenizerBase, saved: SavedTokenizer) -> str | None:
    def expected(item: Text, length: int | None) -> Tokens:
        options = {"truncation": length is not None, "max_length": length, "verbose": False}
        encoded = tokenizer([item], return_token_type_ids=True, **options)
        return Tokens(encoded["input_ids"][0], encoded["token_type_ids"][0])

    texts, is_compared = _probes(tokenizer), False
    items: list[Text] = [*texts, *zip(texts, reversed(texts), strict=True)]
    for length in (None, saved.backend.num_special_tokens_to_add(True) + 5):
        if length is not None:
            side = saved.config.get("truncation_side", "right")
            saved.backend.enable_truncation(length, direction=side)
        for item in items:
            tokens = _result(lambda x: saved.encode([x])[0], item)
            if tokens != _result(expected, item, length):
                verb = "gives other tokens for" if length is None else "truncates differently"
                return f"tokenizer.json alone {verb} {item!r:.60}"
            is_compared |= tokens is not None and any(item)
    return None if is_compared else "it takes none of the texts that we compare tokenizers on"


def _decoding_mismatch(tokenizer: PreTrainedTokenizerBase, saved: SavedTokenizer) -> str | None:
    def actual(text: str) -> object:
        return saved.decode(saved.encode([text])[0].ids)

    def expected(text: str) -> object:
        return tokenizer.decode(saved.encode([text])[0].ids, skip_special_tokens=True)

    saved.backend.no_truncation()
    for text in _probes(tokenizer):
        if _result(actual, text) != _result(expected, text):
            return f"tokenizer.json alone decodes the tokens of {text!r:.60} to another text"
    return None


def _chat_mismatch(tokenizer: PreTrainedTokenizerBase, saved: SavedTokenizer) -> str | None:
    """Compare each form of conversation that the runtime renders."""
    if not saved.chat_template:
        return None
    ours = functools.partial(saved.render, add_generation_prompt=True)
    theirs = functools.partial(
        tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False
    )
    for roles in (["user"], ["system", "user"]):
        turns = {role: f" {_TEXTS[3]} <{role}>" for role in roles}
        flat = [{"role": role, "content": text} for role, text in turns.items()]
        typed = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in flat]
        if any(_result(ours, chat) != _result(theirs, chat) for chat in (flat, typed)):
            return "its chat template gives another text outside transformers"
    return None
