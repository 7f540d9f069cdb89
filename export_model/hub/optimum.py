"""What optimum-onnx 0.1 can run. Where it cannot, the model card leaves it out and says why."""

from __future__ import annotations

from export_model.hub.configs import CONFIG
from export_model.hub.exports import Export
from export_model.shapes.decoder import is_state

_READS_KEY_VALUE_HEADS = (
    *("arcee", "cohere", "deepseek_v3", "falcon", "gemma", "gemma3_text", "glm", "gpt_oss"),
    *("granite", "helium", "llama", "mistral", "nemotron", "qwen2", "qwen3", "qwen3_moe"),
    *("smollm3", "stablelm"),
)
_READS_HEAD_SIZE = ("gemma", "gemma3_text", "gpt_oss", "nemotron")
"""The model types for which it reads these from the config. For all others it derives them."""
_WIDTH_KEYS = ("hidden_size", "d_model", "n_embd", "n_embed")
_HEAD_KEYS = ("num_attention_heads", "decoder_attention_heads", "num_heads", "n_head", "n_heads")


def why_not_in_optimum(export: Export) -> str | None:
    """It makes a decoder's first, empty cache from the config, and not from the graph."""
    cache = next((port.shape for port in export.report.inputs if is_state(port.name)), None)
    if cache is None:
        return None
    config, (_, groups, _, size) = export.read_json(CONFIG), cache
    width, heads = (next(filter(None, map(config.get, x)), 0) for x in (_WIDTH_KEYS, _HEAD_KEYS))
    if groups != heads and config["model_type"] not in _READS_KEY_VALUE_HEADS:
        return "it does not read this model's number of key-value heads"
    if size != width // max(heads, 1) and config["model_type"] not in _READS_HEAD_SIZE:
        return "it takes a head's size to be the hidden size divided by the number of heads"
    return None
