"""`Classifier`: the scores of a classifier or a reranker, without PyTorch or transformers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from export_model.errors import InputError
from export_model.folder.layout import read_config
from export_model.options import choice
from export_model.runtime.text.encoder import TextEncoder, as_items
from export_model.runtime.text.export import TextExport
from export_model.runtime.text.sentence_config import SentenceConfig
from export_model.runtime.text.tokenizer import Text

_OUTPUT = "logits"
_USE_LOAD = "Tokenize the texts yourself, and use export_model.load()."
_Activation = Callable[[np.ndarray], np.ndarray]


def _softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


_ACTIVATIONS: dict[str, _Activation] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": _softmax,
    "softplus": lambda x: np.logaddexp(0, x),
    "tanh": np.tanh,
}
"""By the names of their classes in torch.nn, in lower case."""


class Classifier:
    """An exported text classifier or cross-encoder. `labels` names the columns of its scores.

    `provider` and `threads` are those of `load`. Texts and pairs are truncated to `max_length`
    tokens, which defaults to the checkpoint's limit. `activation` replaces the checkpoint's: with
    "identity", the scores are the logits, as a regression model needs.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        provider: str | None = None,
        *,
        threads: int | None = None,
        max_length: int | None = None,
        activation: str | None = None,
    ) -> None:
        export = TextExport.at(folder)
        shape = next((x.shape for x in export.report.outputs if x.name == _OUTPUT), None) or []
        if len(shape) != 2 or not isinstance(shape[1], int):
            raise InputError(
                f"{folder} is not a text classifier: it gives no row of '{_OUTPUT}' per text.",
                "Export one with --task text-classification.",
            )
        config = read_config(export.folder / "config.json")
        names = config.get("id2label") or {}  # transformers does not save the default names
        self.labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(shape[1])]
        if activation is None:
            activation = _saved_activation(SentenceConfig(export.folder), config, len(self.labels))
        self._activation = _ACTIVATIONS[choice("activation", activation, _ACTIVATIONS)]
        self._encoder = TextEncoder(export, _OUTPUT, provider, threads, max_length)
        if self._encoder.config.uses_chat_template:
            raise InputError(f"{folder} puts its texts in a chat template.", _USE_LOAD)
        self.provider, self.max_length = self._encoder.model.provider, self._encoder.max_length

    def predict(
        self,
        texts: Text | Iterable[str | Sequence[str]],
        prompt_name: str | None = None,
        *,
        prompt: str | None = None,
        batch_size: int = 32,
        apply_softmax: bool = False,
    ) -> np.ndarray:
        """Score each text or pair of texts, as `CrossEncoder.predict` does.

        The result has a column for each label, or is flat if there is only one. The activation
        is applied. By default that is a sigmoid for one label, and none for several.
        One `str`, or a tuple of two, is a single item, and the result then has no first axis.
        """
        encoder = self._encoder
        is_single = isinstance(texts, str) or (isinstance(texts, tuple) and _is_pair(texts))
        items = [_item(x, i) for i, x in enumerate([texts] if is_single else as_items(texts))]
        has_pairs = not all(isinstance(item, str) for item in items)
        if has_pairs and encoder.tokenizer.chat_template and not encoder.config.modules:
            cause = "CrossEncoder would put this model's pairs in its tokenizer's chat template."
            raise InputError(cause, _USE_LOAD)
        prompt = encoder.config.prompt(prompt_name) if prompt is None else prompt
        scores = self._activation(encoder(items, prompt, batch_size))
        if len(self.labels) == 1:
            scores = scores[:, 0]
        elif apply_softmax:
            scores = _softmax(scores)
        return scores[0] if is_single else scores


def _saved_activation(settings: SentenceConfig, config: dict[str, Any], labels: int) -> str:
    """Return the activation that the checkpoint names, in any place where it has been saved."""
    path = (
        (settings.model_config.get("activation_fn") if settings.modules else None)
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if path is None:
        return "sigmoid" if labels == 1 else "identity"
    name = path.rpartition(".")[2].lower()
    if not path.startswith("torch.nn.") or name not in _ACTIVATIONS:
        cause = f"The activation of {settings.folder}, {path}, is not one of: "
        remedy = 'Pass activation="identity", and apply it to the scores yourself.'
        raise InputError(f"{cause}{', '.join(_ACTIVATIONS)}.", remedy)
    return name


def _is_pair(item: object) -> bool:
    is_listed = isinstance(item, tuple | list) or (isinstance(item, np.ndarray) and item.ndim == 1)
    parts = as_items(item) if is_listed else []
    return len(parts) == 2 and all(isinstance(part, str) for part in parts)


def _item(item: Any, index: int) -> Text:
    if isinstance(item, str):
        return str(item)
    if not _is_pair(item):
        raise InputError(
            f"Item {index} is neither a text nor a pair of texts.",
            'Pass a list such as ["text", ...] or [("query", "passage"), ...].',
        )
    return str(item[0]), str(item[1])
