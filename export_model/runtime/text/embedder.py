"""`Embedder`: sentence embeddings from an export, without PyTorch or transformers."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np

from export_model.errors import InputError
from export_model.runtime.text.encoder import TextEncoder, as_items
from export_model.runtime.text.export import TextExport
from export_model.tasks import SENTENCE_EMBEDDING


class Embedder:
    """An exported sentence-transformers model.

    `provider` and `threads` are those of `load`. Texts are truncated to `max_length` tokens, which
    defaults to the checkpoint's limit.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        provider: str | None = None,
        *,
        threads: int | None = None,
        max_length: int | None = None,
    ) -> None:
        export = TextExport.at(folder)
        if not any(port.name == SENTENCE_EMBEDDING for port in export.report.outputs):
            raise InputError(
                f"{folder} has no '{SENTENCE_EMBEDDING}' output, so its pooling is not known.",
                "Export a checkpoint that sentence-transformers saved, and keep that output.",
            )
        self._encoder = TextEncoder(export, SENTENCE_EMBEDDING, provider, threads, max_length)
        self._encoder.config.require_exported_prompt(export.report)
        self.provider, self.max_length = self._encoder.model.provider, self._encoder.max_length

    def encode(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        *,
        prompt: str | None = None,
        batch_size: int = 32,
    ) -> np.ndarray:
        """Return one embedding for each text, as `SentenceTransformer.encode` does.

        Each text follows `prompt`, or else the checkpoint's prompt of that name, or else its
        default one. One `str` gives one vector.
        """
        encoder, config = self._encoder, self._encoder.config
        prompt = config.prompt(prompt_name) if prompt is None else prompt
        config.require_pooled_like_default(prompt, encoder.prompt_length)
        items = [texts] if isinstance(texts, str) else as_items(texts)
        embeddings = encoder([_text(x, i) for i, x in enumerate(items)], prompt, batch_size)
        embeddings = embeddings[:, : config.model_config.get("truncate_dim")]
        return embeddings[0] if isinstance(texts, str) else embeddings


def _text(item: object, index: int) -> str:
    if not isinstance(item, str):
        raise InputError(f"Item {index} is a {type(item).__name__}.", "Pass only texts, as str.")
    return str(item)
