"""Checking that the `tokenizers` package alone gives the tokens that transformers gives.

transformers may build a tokenizer anew from its config, and ignore parts of the checkpoint's
tokenizer.json. The file in an export is the tokenizer as it was built, so only Python code around
it can make a difference. We look for such code, and then compare the two on some texts.
"""

from __future__ import annotations

import json
from pathlib import Path

import jinja2
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from export_model.errors import InputError
from export_model.report.notes import add_note
from export_model.runtime.text.sentence_config import read_config
from export_model.runtime.text.tokenizer import CONFIG, MISMATCH_KEY, SavedTokenizer

_ENCODING_METHODS = ("__call__", "_encode_plus", "apply_chat_template")
_TEXTS = (
    "",
    "Hello, World! It's 3.14 o'clock.",
    "  two  spaces\tand a tab\r\n\n",
    "Ça coûte 5 €, Straße, cafe\u0301, \ufb01n \uff21\u00a0\u200b",
    "Привет, мир. 你好世界。こんにちは 안녕 مرحبا 🙂",
)


def record(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Add to the config in `folder` what the tokenizer's class implies, and any mismatch."""
    config = read_config(folder / CONFIG)
    config |= {"padding_side": tokenizer.padding_side, "truncation_side": tokenizer.truncation_side}
    config.pop(MISMATCH_KEY, None)
    (folder / CONFIG).write_text(json.dumps(config), "utf-8")
    if (mismatch := _mismatch(tokenizer, folder)) is not None:
        add_note(f"Only transformers can tokenize for this export: {mismatch}.")
        (folder / CONFIG).write_text(json.dumps(config | {MISMATCH_KEY: mismatch}), "utf-8")


def _mismatch(tokenizer: PreTrainedTokenizerBase, folder: Path) -> str | None:
    """Say how the tokenizer that is saved in `folder` differs from `tokenizer`, if it does."""
    cls = type(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or any(
        getattr(cls, name) is not getattr(PreTrainedTokenizerFast, name)
        for name in _ENCODING_METHODS
    ):
        return f"{cls.__name__} has Python code of its own"
    try:
        saved = SavedTokenizer(folder)
        return _token_mismatch(tokenizer, saved) or _chat_mismatch(tokenizer, saved)
    except InputError as error:
        return error.cause.replace(str(folder), "the export").rstrip(".")


def _token_mismatch(tokenizer: PreTrainedTokenizerBase, saved: SavedTokenizer) -> str | None:
    texts = [*_TEXTS, " a ".join(tokenizer.all_special_tokens)]
    for batch in (texts, list(zip(texts, reversed(texts), strict=True))):
        expected = tokenizer(batch, return_token_type_ids=True, verbose=False)
        rows = zip(expected["input_ids"], expected["token_type_ids"], strict=True)
        for item, row, actual in zip(batch, rows, saved.encode(batch), strict=True):
            if row != (actual.ids, actual.type_ids):
                return f"tokenizer.json alone gives other tokens for {item!r:.60}"
    return None


def _chat_mismatch(tokenizer: PreTrainedTokenizerBase, saved: SavedTokenizer) -> str | None:
    for roles in (["user"], ["system", "user"]) if saved.chat_template else ():
        chat = [{"role": role, "content": f" {_TEXTS[3]} <{role}>"} for role in roles]
        try:
            expected = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError):
            continue  # this template takes no such conversation
        if saved.render(chat, add_generation_prompt=True) != expected:
            return "its chat template gives another text outside transformers"
    return None
