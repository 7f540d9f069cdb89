"""sentence-transformers' module configs, in the format that releases 5 and 6 both read.

Its ONNX backend needs optimum-onnx, and so transformers 4, and so release 5. That one cannot open
what release 6 saves.
"""

from __future__ import annotations

from typing import Any

from export_model.hub.exports import Export

MODULES, MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"
EMBEDDING = "sentence_embedding"
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Release 5 concatenates the results in this order."""
_FEATURE_KEYS = ("module_input_name", "module_output_name")
_NO_LIMIT = 10**9


def is_sentence_model(export: Export) -> bool:
    return any(port.name == EMBEDDING for port in export.report.outputs)


def default_prompt(export: Export) -> str:
    settings = export.read_json(MODEL_SETTINGS)
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""


def transformer_config(export: Export) -> dict[str, Any]:
    return export.read_json(_transformer_file(export))


def why_not_in_release_5(export: Export) -> str | None:
    """Return the setting that sentence-transformers 5 would ignore or refuse, or None."""
    if export.read_json(MODEL_SETTINGS).get("truncate_dim"):
        return "it does not read the model's truncate_dim"
    pads_left = export.read_json("tokenizer_config.json").get("padding_side") == "left"
    for module in export.read_json(MODULES)[1:]:
        config, kind = export.read_json(_config_file(module)), _kind(module)
        modes = _pooling_modes(config) if kind == "Pooling" else []
        if modes != [mode for mode in _POOLING_FLAGS if mode in modes]:
            return "it joins the results of several poolings in another order"
        if pads_left and ({"cls", "weightedmean"} & set(modes) or not _pools_prompt(config)):
            return "its pooling counts padding on the left"
        if config.get("use_residual"):
            return "its Dense module has no residual connection"
        if any((config.get(key) or EMBEDDING) != EMBEDDING for key in _FEATURE_KEYS):
            return f"its {kind} module works only on the sentence embedding"
    return None


def in_older_format(export: Export) -> dict[str, Any]:
    """Return the configs to replace, by file name. There are none if that would lose a setting."""
    if not is_sentence_model(export) or why_not_in_release_5(export) is not None:
        return {}
    modules = export.read_json(MODULES)
    # The export's tokenizer has the length limit and the lower-casing built in.
    limit = export.read_json("tokenizer_config.json").get("model_max_length", _NO_LIMIT)
    configs: dict[str, Any] = {
        MODULES: [x | {"type": f"sentence_transformers.models.{_kind(x)}"} for x in modules],
        _transformer_file(export): {
            "max_seq_length": limit if limit < _NO_LIMIT else None,
            "do_lower_case": False,
        },
    }
    for module in modules[1:]:
        config = export.read_json(_config_file(module))
        if _kind(module) == "Pooling":
            modes = _pooling_modes(config)
            width = config.get("word_embedding_dimension") or config.get("embedding_dimension")
            config = {"word_embedding_dimension": width, "include_prompt": _pools_prompt(config)}
            config |= {flag: mode in modes for mode, flag in _POOLING_FLAGS.items()}
        if _config_file(module) in export.report.files:
            newer = (*_FEATURE_KEYS, "use_residual")
            configs[_config_file(module)] = {k: x for k, x in config.items() if k not in newer}
    return configs


def _transformer_file(export: Export) -> str:
    names = (name for name in export.report.files if name.startswith("sentence_"))
    return min(names, key=lambda name: "_bert_" not in name, default="sentence_bert_config.json")


def _kind(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2]


def _config_file(module: dict[str, str]) -> str:
    return f"{module['path']}/config.json"


def _pools_prompt(config: dict[str, Any]) -> bool:
    return config.get("include_prompt", True)


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
    saved = config.get("pooling_mode") or flagged or "mean"
    return [saved] if isinstance(saved, str) else list(saved)
