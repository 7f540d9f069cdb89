"""How many tokens `generate` may write, on either of its runtimes."""

from __future__ import annotations

import warnings

from export_model.errors import InputError
from export_model.logs import ExportWarning
from export_model.options import DEFAULT_MAX_TOKENS


def max_new_tokens(asked: int | None, prompt_length: int, context_length: int | None) -> int:
    """Return as many of the tokens that were asked for as fit after the prompt."""
    wanted = asked or DEFAULT_MAX_TOKENS
    if not prompt_length:
        raise InputError("The prompt has 0 tokens.", "Give a longer one.")
    if context_length is None:
        return wanted
    if prompt_length >= context_length:
        raise InputError(
            f"The prompt has {prompt_length:,} tokens, and this model takes "
            f"{context_length:,} in all.",
            "Shorten it.",
        )
    return min(wanted, context_length - prompt_length)


def warn_cut_off(tokens: int) -> None:
    text = f"The text was cut off after {tokens:,} tokens. See --max-tokens."
    warnings.warn(text, ExportWarning, stacklevel=1)
