"""genai_config.json, with which onnxruntime-genai runs a decoder-only export."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from export_model.graph.decoder import updates_in_place
from export_model.providers.provider import Provider
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import PAST, PRESENT

FILE = "genai_config.json"
_USUAL_LENGTH = 4096
"""genai allocates the cache for `max_length` tokens at once. A caller may ask for more."""
_PHI3_SWITCH = 4096
"""The one length at which genai recomputes the cache, as longrope needs, for the type "phi3"."""
_SEARCH = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
"""With transformers' defaults, which are not all genai's."""


@dataclass
class GenaiConfig:
    model: dict[str, Any]
    search: dict[str, Any]
    notes: list[str]

    def text(self, final: ir.Model, provider: Provider) -> str:
        """The file for the finished graph, which was built to run on `provider`."""
        options = [] if provider.is_host else [{provider.name: provider.settings(final)}]
        decoder = self.model["decoder"] | {"session_options": {"provider_options": options}}
        shares = updates_in_place(final) and self.search["num_beams"] == 1
        search = self.search | {"past_present_share_buffer": shares}
        whole = {"model": self.model | {"decoder": decoder}, "search": search}
        return json.dumps(whole, indent=2) + "\n"


def describe(model: Any, tokenizer: Any, example: Arrays, most_tokens: int | None) -> GenaiConfig:
    """Where layers' caches differ, genai reads each one's shape from the graph."""
    shapes = [(x.shape[1], x.shape[3]) for name, x in example.items() if name.startswith(PAST)]
    config, settings = model.config.get_text_config(decoder=True), model.generation_config
    ends = _end_tokens(settings, tokenizer) or [config.vocab_size - 1]
    length, kind, notes = most_tokens or _USUAL_LENGTH, "decoder", []
    if (switch := _longrope_switch(config)) == _PHI3_SWITCH:
        kind = "phi3"
    elif switch is not None and switch < length:
        length = switch
        notes.append(
            f"{FILE} allows {switch:,} tokens. The model's rotary angles change there, and "
            "onnxruntime-genai would not recompute its cache."
        )

    def cache_names(word: str, prefix: str) -> Mapping[str, str]:
        return {f"{word}_{part}_names": f"{prefix}.%d.{part}" for part in ("key", "value")}

    decoder = {
        "filename": "model.onnx",
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_hidden_layers": len(shapes) // 2,
        "num_key_value_heads": shapes[0][0],
        "head_size": shapes[0][1],
        "inputs": {
            **{name: name for name in example if not name.startswith(PAST)},
            **cache_names("past", PAST),
        },
        "outputs": {"logits": "logits", **cache_names("present", PRESENT)},
    }
    described = {
        "type": kind,
        "vocab_size": config.vocab_size,
        "context_length": length,
        "bos_token_id": ends[0] if settings.bos_token_id is None else settings.bos_token_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends,
        "pad_token_id": ends[0] if settings.pad_token_id is None else settings.pad_token_id,
        "decoder": decoder,
    }
    search = {
        k: usual if (x := getattr(settings, k)) is None else x for k, usual in _SEARCH.items()
    }
    return GenaiConfig(described, search | {"max_length": min(length, _USUAL_LENGTH)}, notes)


def _end_tokens(settings: Any, tokenizer: Any) -> list[int]:
    """A chat model's config may lack its end of turn, which is its tokenizer's end token."""
    stated = settings.eos_token_id
    ends = list(stated) if isinstance(stated, list) else [stated]
    if tokenizer is not None and (tokenizer.chat_template or stated is None):
        ends.append(tokenizer.eos_token_id)
    return [each for each in dict.fromkeys(ends) if each is not None]


def _longrope_switch(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return (
        rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "longrope"
        else None
    )
