"""genai_config.json, with which onnxruntime-genai runs an export's decoder."""

from __future__ import annotations

import json
from typing import Any

import onnx_ir as ir
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from export_model.folder.layout import GENAI_CONFIG
from export_model.graph.analysis.state import can_overwrite_states
from export_model.graph.decoder import updates_in_place
from export_model.models.transformers.preprocessing import context_length
from export_model.providers.provider import ONNXRUNTIME, Provider
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import CONV, LOGITS, PAST, PRESENT, RECURRENT, by_layer, is_state

FILE = GENAI_CONFIG
UNKNOWN_TOKENIZERS = ("Qwen3_5Tokenizer",)
"""genai refuses these classes by name, and reads their tokenizer.json under the generic class."""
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
) -> dict[str, Any] | None:
    """Describe a model, or return None with a note if genai cannot hold its state."""
    layers = [{part: example[x].shape for part, x in names.items()} for names in by_layer(example)]
    if (obstacle := _state_obstacle(layers)) is not None:
        add_note(f"onnxruntime-genai cannot run this model, so there is no {FILE}: {obstacle}.")
        return None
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
    parts = list(dict.fromkeys(["key", "value", *(part for layer in layers for part in layer)]))
    keys = [layer["key"] for layer in layers if "key" in layer]

    def cache_names(word: str, prefix: str) -> dict[str, str]:
        return {f"{word}_{x.removesuffix('_state')}_names": f"{prefix}.%d.{x}" for x in parts}

    decoder = {
        "filename": "model.onnx",
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_hidden_layers": len(keys),
        "num_key_value_heads": keys[0][1],
        "head_size": keys[0][3],
        "inputs": {name: name for name in example if not is_state(name)}
        | cache_names("past", PAST),
        "outputs": {"logits": LOGITS} | cache_names("present", PRESENT),
    }
    if CONV in parts and RECURRENT not in parts:  # this selects another of genai's caches
        types = ["conv" if CONV in layer else "full_attention" for layer in layers]
        decoder |= {"layer_types": types, "num_hidden_layers": len(types)}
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
    search["top_k"] = search["top_k"] or config.vocab_size  # at 0, genai ignores top_p
    if RECURRENT in parts:
        search["num_beams"] = 1
    if CONV in parts:
        beams = " Use no beam search there: it does not reorder a recurrent state."
        add_note(
            "In onnxruntime-genai, give this model one prompt at a time. It pads a batch on the "
            f"right, which spoils a convolution's state.{beams if RECURRENT in parts else ''}"
        )
    return {"model": section, "search": search | {"max_length": min(length, _DEFAULT_LENGTH)}}


def _state_obstacle(layers: list[dict[str, tuple[int, ...]]]) -> str | None:
    """Return why none of genai's caches fits layers that keep tensors of these shapes."""
    keys = {(layer["key"], layer["value"]) for layer in layers if "key" in layer}
    fixed = [{x: layer[x] for x in layer if x not in ("key", "value")} for layer in layers]
    first, *others = list(filter(None, fixed)) or [{}]
    if not keys:
        return "it needs a layer with keys and values"
    if any(key != value for key, value in keys):
        return "it needs a layer's keys and values to have the same size"
    if not first:
        return None
    if any(other != first for other in others):
        return "it needs the same convolution and recurrent states in each layer that has any"
    if first.keys() == {CONV, RECURRENT} and len(first[RECURRENT]) <= 4:
        return None
    if first.keys() != {CONV}:
        return "it takes one convolution state in a layer, and at most one recurrent state"
    if len(keys) > 1 or any(len(layer) not in (1, 2) for layer in layers):
        return "each layer must have either a convolution state, or keys and values of one shape"
    return None


def to_json(config: dict[str, Any], final: ir.Model, provider: Provider) -> str:
    """Complete a config for the finished graph, which was built to run on `provider`."""
    on_cpu = provider.is_host or provider.runtime != ONNXRUNTIME
    options = [] if on_cpu else [{provider.name: provider.settings(final)}]
    config["model"]["decoder"]["session_options"] = {"provider_options": options}
    search = config["search"]
    # The cache that "layer_types" selects shares only the keys and values.
    is_safe = "layer_types" in config["model"]["decoder"] or can_overwrite_states(final)
    in_place = updates_in_place(final) and is_safe
    search["past_present_share_buffer"] = in_place and search["num_beams"] == 1
    return json.dumps(config, indent=2) + "\n"


def _eos_ids(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Return the end tokens. A chat model's end of turn may be known only to its tokenizer."""
    saved = generation.eos_token_id
    ids = list(saved) if isinstance(saved, list) else [saved]
    if tokenizer is not None and (tokenizer.chat_template or saved is None):
        ids.append(tokenizer.eos_token_id)
    return [token for token in dict.fromkeys(ids) if token is not None]
