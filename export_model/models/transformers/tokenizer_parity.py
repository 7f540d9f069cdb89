"""Checking that the `tokenizers` package alone gives the tokens that transformers gives.

transformers may build a tokenizer anew from its config, and ignore parts of the checkpoint's
tokenizer.json. The file in an export is the tokenizer as it was built, so only Python code around
it can make a difference. We look for such code, and then compare the two on some texts.
"""

from __future__ import annotations

import json
import logging
from pathlib import Path

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from export_model.errors import InputError
from export_model.folder.layout import read_config
from export_model.report.notes import add_note
from export_model.runtime.text.tokenizer import CONFIG, MISMATCH_KEY, SavedTokenizer, Text

logger = logging.getLogger(__name__)
_ENCODING_METHODS = ("__call__", "_encode_plus", "apply_chat_template")
_TEXTS = (
    "",
    "Hello, World! It's 3.14 o'clock.",
    "  two  spaces\tand a tab\r\n\n",
    "Ça coûte 5 €, Straße, cafe\u0301, \ufb01n \uff21\u00a0\u200b",
    "Привет, мир. 你好世界。こんにちは 안녕 مرحبا 🙂",
)


def record(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Add to the config in `folder` the result of the check, and what the class alone would say."""
    config = read_config(folder / CONFIG) | {MISMATCH_KEY: False}
    sides = ("padding_side", "truncation_side")
    config |= {name: "left" for name in sides if getattr(tokenizer, name) == "left"}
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
    items: list[Text] = [*texts, *zip(texts, reversed(texts), strict=True)]
    for item in items:
        try:
            expected = tokenizer([item], return_token_type_ids=True, verbose=False)
        except Exception as error:  # a vocabulary may lack an unknown token
            logger.debug("The tokenizer takes no %r: %s", item, error)
            continue
        if saved.encode([item]) != [(expected["input_ids"][0], expected["token_type_ids"][0])]:
            return f"tokenizer.json alone gives other tokens for {item!r:.60}"
    return None


def _chat_mismatch(tokenizer: PreTrainedTokenizerBase, saved: SavedTokenizer) -> str | None:
    for roles in (["user"], ["system", "user"]) if saved.chat_template else ():
        chat = [{"role": role, "content": f" {_TEXTS[3]} <{role}>"} for role in roles]
        try:
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            logger.debug("The chat template takes no conversation of %s: %s", roles, error)
            continue
        if saved.render(chat, add_generation_prompt=True) != text:
            return "its chat template gives another text outside transformers"
    return None
