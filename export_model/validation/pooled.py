"""The thresholds of a quantized sentence model, whose users read its pooled embedding.

Pooling averages a part of the tokens' errors away, so the same threshold on the tokens would keep
layers in fp32 for no gain. The token embeddings stay in the graph, since sentence-transformers and
transformers.js pool them themselves, and they get lower thresholds, which the verdict states.
"""

from __future__ import annotations

from collections.abc import Collection

from export_model.report.notes import add_note
from export_model.tasks import SENTENCE_EMBEDDING

_UNPOOLED = ("last_hidden_state", "token_embeddings", "pooler_output")
"""As transformers and optimum name them. A sentence model never trains or reads its pooler."""
_ALLOWANCE_DB = 6.0
"""About twice what pooling was seen to gain. 24 dB is still a cosine of 0.998."""


def unpooled_outputs(outputs: Collection[str]) -> list[str]:
    """Name a sentence model's outputs that come before its pooling. Other models have none."""
    return [name for name in outputs if name in _UNPOOLED and SENTENCE_EMBEDDING in outputs]


def allowances(outputs: Collection[str], has_default_thresholds: bool) -> dict[str, float]:
    """Return how many dB lower some outputs' thresholds are. The user's own hold for all."""
    unpooled = unpooled_outputs(outputs)
    if not unpooled:
        return {}
    if not has_default_thresholds:
        note_users_threshold(unpooled)
        return {}
    add_note(
        f"The thresholds for {_quoted(unpooled)} are {_ALLOWANCE_DB:g} dB lower than for "
        f"'{SENTENCE_EMBEDDING}'. If you read single tokens, or pool them in another way than "
        "this model does, give --min-snr 30, which holds for every output."
    )
    return dict.fromkeys(unpooled, _ALLOWANCE_DB)


def note_users_threshold(unpooled: Collection[str]) -> None:
    """Say that --min-snr or --min-psnr has replaced these outputs' lower thresholds."""
    add_note(
        f"Your threshold holds for {_quoted(unpooled)} too, in place of the default ones that are "
        f"{_ALLOWANCE_DB:g} dB lower. If you read only the pooled result, export with "
        f"--outputs {SENTENCE_EMBEDDING}."
    )


def _quoted(names: Collection[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)
