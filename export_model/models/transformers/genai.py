"""genai_config.json, with which onnxruntime-genai runs a decoder-only export."""

from __future__ import annotations

import json
from typing import Any

import onnx_ir as ir
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from export_model.folder.layout import GENAI_CONFIG
from export_model.graph.decoder import updates_in_place
from export_model.models.transformers.preprocessing import context_length
from export_model.providers.provider import ONNXRUNTIME, Provider
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import LOGITS, PAST, PRESENT, is_state

FILE = GENAI_CONFIG
_DEFAULT_LENGTH = 4096
"""genai allocates the cache for `max_length` tokens at once. A caller may ask for more."""
_PHI3_SWITCH = 4096
"""The one length at which genai recomputes the cache, as longrope needs, for the type "phi3"."""
_SEARCH_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
"""transformers' defaults, which are written out because some of genai's differ."""


def config_for(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, example: Arrays
) -> dict[str, Any]:
    """Describe a model. Where its layers' caches differ, genai reads each shape from the graph."""
    cache_shapes = [array.shape for name, array in example.items() if is_state(name)]
    config, generation = model.config.get_text_config(decoder=True), model.generation_config
    eos_ids = _eos_ids(generation, tokenizer) or [config.vocab_size - 1]
    length = context_length(model.config) or _DEFAULT_LENGTH
    rope, switch = getattr(config, "rope_parameters", None) or {}, None
    if rope.get("rope_type") == "longrope":
        switch = rope.get("original_max_position_embeddings")
    if switch is not None and switch != _PHI3_SWITCH and switch < length:
        length = switch
        add_note(
            f"{FILE} allows {switch:,} tokens. The model's rotary angles change there, and "
            "onnxruntime-genai would not recompute its cache."
        )

    def cache_names(word: str, prefix: str) -> dict[str, str]:
        return {f"{word}_{part}_names": f"{prefix}.%d.{part}" for part in ("key", "value")}

    decoder = {
        "filename": "model.onnx",
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_hidden_layers": len(cache_shapes) // 2,
        "num_key_value_heads": cache_shapes[0][1],
        "head_size": cache_shapes[0][3],
        "inputs": {name: name for name in example if not is_state(name)}
        | cache_names("past", PAST),
        "outputs": {"logits": LOGITS} | cache_names("present", PRESENT),
    }
    section = {
        "type": "phi3" if switch == _PHI3_SWITCH else "decoder",
        "vocab_size": config.vocab_size,
        "context_length": length,
        "bos_token_id": eos_ids[0] if generation.bos_token_id is None else generation.bos_token_id,
        "eos_token_id": eos_ids[0] if len(eos_ids) == 1 else eos_ids,
        "pad_token_id": eos_ids[0] if generation.pad_token_id is None else generation.pad_token_id,
        "decoder": decoder,
    }
    saved = {name: getattr(generation, name) for name in _SEARCH_DEFAULTS}
    search = _SEARCH_DEFAULTS | {name: value for name, value in saved.items() if value is not None}
    return {"model": section, "search": search | {"max_length": min(length, _DEFAULT_LENGTH)}}


def to_json(config: dict[str, Any], final: ir.Model, provider: Provider) -> str:
    """Complete a config for the finished graph, which was built to run on `provider`."""
    on_cpu = provider.is_host or provider.runtime != ONNXRUNTIME
    options = [] if on_cpu else [{provider.name: provider.settings(final)}]
    config["model"]["decoder"]["session_options"] = {"provider_options": options}
    search = config["search"]
    search["past_present_share_buffer"] = updates_in_place(final) and search["num_beams"] == 1
    return json.dumps(config, indent=2) + "\n"


def _eos_ids(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Return the end tokens. A chat model's end of turn may be known only to its tokenizer."""
    saved = generation.eos_token_id
    ids = list(saved) if isinstance(saved, list) else [saved]
    if tokenizer is not None and (tokenizer.chat_template or saved is None):
        ids.append(tokenizer.eos_token_id)
    return [token for token in dict.fromkeys(ids) if token is not None]
