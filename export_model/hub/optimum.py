"""What optimum-onnx 0.1 can run. Where it cannot, the model card says why and has no code."""

from __future__ import annotations

from pathlib import Path

from export_model.hub import hybrids
from export_model.hub.exports import Export
from export_model.shapes.decoder import is_state

MODEL_TYPES = Path(__file__).with_name("optimum_model_types.txt")
"""Those of transformers 4, which optimum-onnx needs. tools/optimum_model_types.py writes it."""
_READS_KEY_VALUE_HEADS = (
    *("arcee", "cohere", "deepseek_v3", "falcon", "gemma", "gemma3_text", "glm", "gpt_oss"),
    *("granite", "helium", "llama", "mistral", "nemotron", "qwen2", "qwen3", "qwen3_moe"),
    *("smollm3", "stablelm"),
)
_READS_HEAD_SIZE = ("deepseek_v3", "gemma", "gemma3_text", "gpt_oss", "nemotron")
"""The model types for which it reads these from the config. For all others it derives them."""
_WIDTH_KEYS = ("hidden_size", "d_model", "n_embd", "n_embed")
_HEAD_KEYS = ("num_attention_heads", "encoder_attention_heads", "num_heads", "n_head", "n_heads")
"""The names that configs have for `hidden_size` and `num_attention_heads`."""


def why_unsupported(export: Export) -> str | None:
    """Return why optimum cannot run an export, or None.

    optimum makes a decoder's first, empty cache from the config, and not from the graph.
    """
    if export.has_vision:
        return "it has no class for a vision-language model"
    config = export.config
    if (model_type := config.get("model_type")) not in MODEL_TYPES.read_text("utf-8").split():
        return f"it needs transformers 4, which has no model of the type '{model_type}'"
    if hybrids.has_fixed_state(export):
        return "it keeps only keys and values, and no convolution or recurrent state"
    cache = next((port.shape for port in export.report.inputs if is_state(port.name)), None)
    if cache is None:
        return None
    _, groups, _, size = cache
    width, heads = (next(filter(None, map(config.get, x)), 0) for x in (_WIDTH_KEYS, _HEAD_KEYS))
    if groups != heads and model_type not in _READS_KEY_VALUE_HEADS:
        return "it does not read this model's number of key-value heads"
    if size != width // max(heads, 1) and model_type not in _READS_HEAD_SIZE:
        return "it takes a head's size to be the hidden size divided by the number of heads"
    return None
