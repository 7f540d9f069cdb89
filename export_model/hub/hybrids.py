"""What transformers.js expects of a decoder that has convolution or recurrent states.

It makes the first cache only for the input names that it derives from the model's type.
"""

from __future__ import annotations

from typing import Any

from export_model.hub.exports import QWEN_TYPES, Export
from export_model.shapes.decoder import CONV, PRESENT, RECURRENT, by_layer, is_fixed_state

_MAMBA_TYPES = ("falcon_h1", "granitemoehybrid", "nemotron_h")
_DELTA_RULE_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_next")
_STATE_NAMES = {
    **{name: {CONV: "conv"} for name in ("lfm2", "lfm2_moe", "lfm3")},
    **{name: {CONV: "conv", RECURRENT: "ssm"} for name in _MAMBA_TYPES},
    **{name: {CONV: "conv", RECURRENT: "recurrent"} for name in _DELTA_RULE_TYPES},
}
"""For each type of model, the word in the name of each state, as in `past_conv.0`."""
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_ROTARY_IN_THREE_AXES = ("qwen3_5_text", *QWEN_TYPES)


def has_fixed_state(export: Export) -> bool:
    return any(is_fixed_state(port.name) for port in export.report.inputs)


def why_unsupported(export: Export) -> str | None:
    layers = by_layer(port.name for port in export.report.inputs)
    parts = {part for layer in layers for part in layer}
    if not parts <= {"key", "value", *_STATE_NAMES.get(export.model_type, {})}:
        return "it does not keep this model's state as transformers does"
    if has_fixed_state(export) and "key" not in parts:
        return "it needs a layer with keys and values"
    return None


def client_names(export: Export) -> dict[str, str]:
    """Map each input and output that is such a state to the name that it has once packaged."""
    words, names = _STATE_NAMES.get(export.model_type, {}), {}
    for port in (*export.report.inputs, *export.report.outputs):
        if is_fixed_state(port.name):
            prefix, layer, part = port.name.split(".")
            names[port.name] = f"{PRESENT if prefix == PRESENT else 'past'}_{words[part]}.{layer}"
    return names


def derives_position_ids(export: Export) -> bool:
    """Tell whether the graph must compute them, since transformers.js would give three axes."""
    return export.model_type in _ROTARY_IN_THREE_AXES and not export.has_vision


def with_older_layer_types(config: dict[str, Any]) -> dict[str, Any]:
    """Name the layers of a Mamba hybrid as transformers 4 did. transformers 5 reads those too."""
    if config.get("model_type") not in _MAMBA_TYPES:
        return config
    keys = [key for key in ("layer_types", "layers_block_type") if config.get(key)]
    return config | {key: [_OLDER_LAYER_TYPES.get(x, x) for x in config[key]] for key in keys}
