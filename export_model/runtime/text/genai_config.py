"""Checking a genai_config.json before onnxruntime-genai acts on it.

That file can name native libraries to load, other graphs to run, and files to write.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from export_model.catalog import PROVIDERS
from export_model.errors import InputError
from export_model.folder.layout import MODEL
from export_model.providers.lookup import provider_named

_Keys = tuple[str, ...]
_MODEL_KEYS = ("vocab_size", "context_length", "bos_token_id", "eos_token_id", "pad_token_id")
_DECODER_KEYS = (
    *("hidden_size", "head_size", "layer_types"),
    *("num_attention_heads", "num_hidden_layers", "num_key_value_heads"),
)


def require_plain_config(path: Path, graph: ir.Model) -> None:
    """Refuse any setting but those of the search, and those that an export writes for `graph`."""
    # As pairs, since a dict would hide all but the last of a repeated key.
    for keys, value in _settings(json.loads(path.read_bytes(), object_pairs_hook=tuple)):
        if not _is_allowed(keys, value, graph):
            raise InputError(
                f"{path} sets {'.'.join(keys)} to {value!r:.80}, which no export does. Such a "
                "setting could run other code than the graph that was validated.",
                'Undo that edit, or export again. The settings under "search" are yours to change.',
            )


def _settings(value: object, keys: _Keys = ()) -> Iterator[tuple[_Keys, object]]:
    """Yield each number, string or other plain value, with the keys that lead to it."""
    if isinstance(value, tuple):
        for key, item in value:
            yield from _settings(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from _settings(item, keys)
    else:
        yield keys, value


def _is_allowed(keys: _Keys, value: object, graph: ir.Model) -> bool:
    match keys:
        case ("search", _) | ("model", "decoder", "inputs" | "outputs", _):
            return True
        case ("model", "type"):
            return value in ("decoder", "phi3")
        case ("model", name):
            return name in _MODEL_KEYS
        case ("model", "decoder", "filename"):
            return value == MODEL
        case ("model", "decoder", name):
            return name in _DECODER_KEYS
        case ("model", "decoder", "session_options", "provider_options", provider, name):
            return provider in PROVIDERS and name in provider_named(provider).settings(graph)
    return False
