"""sentence-transformers' module configs, in the format that versions 5 and 6 both read.

Its ONNX backend needs optimum-onnx, and so transformers 4, and so version 5, which cannot open
what version 6 saves.
"""

from __future__ import annotations

from typing import Any

from export_model.hub.exports import Export
from export_model.runtime.text import tokenizer
from export_model.runtime.text.sentence_config import MODULES, TRANSFORMER_SETTINGS, length_limit
from export_model.tasks import SENTENCE_EMBEDDING

_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Version 5 concatenates the results in this order."""
_FEATURE_KEYS = ("module_input_name", "module_output_name")


def why_unsupported(export: Export) -> str | None:
    """Return what sentence-transformers 5 would ignore or refuse in this model, or None."""
    if export.sentence_config.model_config.get("truncate_dim"):
        return "version 5 ignores truncate_dim"
    pads_left = export.read_json(tokenizer.CONFIG).get("padding_side") == "left"
    for module in export.read_json(MODULES)[1:]:
        config, kind = export.read_json(_config_file(module)), _kind(module)
        modes = _pooling_modes(config) if kind == "Pooling" else []
        if modes != [mode for mode in _POOLING_FLAGS if mode in modes]:
            return "version 5 concatenates several poolings in another order"
        if pads_left and ({"cls", "weightedmean"} & set(modes) or not _pools_prompt(config)):
            return "version 5 pools left padding as if it were text"
        if config.get("use_residual"):
            return "version 5 ignores use_residual"
        if any(config.get(key) not in (None, SENTENCE_EMBEDDING) for key in _FEATURE_KEYS):
            return f"version 5 applies a {kind} module only to the sentence embedding"
    return None


def pools_last_token(export: Export) -> bool:
    poolings = (x for x in export.read_json(MODULES) if _kind(x) == "Pooling")
    return any("lasttoken" in _pooling_modes(export.read_json(_config_file(x))) for x in poolings)


def version_5_configs(export: Export) -> dict[str, Any]:
    """Return the configs to replace, by file name. There are none if that would lose a setting."""
    if not export.is_sentence_model or why_unsupported(export) is not None:
        return {}
    modules = export.read_json(MODULES)
    # The export's tokenizer has the length limit and the lower-casing built in.
    limit = length_limit(None, export.read_json(tokenizer.CONFIG).get("model_max_length"), None)
    configs: dict[str, Any] = {
        MODULES: [x | {"type": f"sentence_transformers.models.{_kind(x)}"} for x in modules],
        _transformer_file(export): {"max_seq_length": limit, "do_lower_case": False},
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
    saved = (name for name in TRANSFORMER_SETTINGS if name in export.report.files)
    return next(saved, TRANSFORMER_SETTINGS[0])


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
