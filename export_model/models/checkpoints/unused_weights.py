"""Refusing a checkpoint whose tensors or quantization the loaded model would ignore.

The reference is loaded in the same way as the export, so validation could not see such a loss.
"""

from __future__ import annotations

import dis
import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from export_model.errors import InputError

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZATION_TENSOR = re.compile(
    r"(^|\.)((weight|input)_(scale|zero_point)\w*|scale_(weight|input)|scaled_fp8|comfy_quant"
    r"|qweight|qzeros|weight_packed|SCB|absmax|quant_map)$"
)
_HARMLESS = re.compile(
    r"(^|\.)(position_ids|token_type_ids|(original_)?inv_freq|(cos|sin)_cached|num_batches_tracked"
    r"|relative_position_index|relative_coords_table|attn_mask|causal_mask|masked_bias"
    r"|(attn|attention|crossattention)\.bias|_float_tensor|version|mask_token|masked_spec_embed)$"
    r"|(^|\.)(pooler|model_ema|ema|cls\.(seq_relationship|predictions)|mask_predictions)\."
)
"""Buffers that a model computes for itself, a pooler, EMA copies, and training-only weights, such
as BERT's pre-training heads."""


def is_harmless(name: str) -> bool:
    """Tell whether a model that does not load this tensor is known to compute the same."""
    return _HARMLESS.search(name) is not None


def quantized_error(who: str, evidence: str) -> InputError:
    return InputError(
        f"{who} is quantized in a way that cannot be read: {evidence}.",
        "Use the unquantized weights. --int8 and --int4 quantize the export.",
    )


def refuse_quantization_config(who: str, config: Mapping[str, Any], folder: Path) -> None:
    for key, settings in sections(config):
        if key in QUANTIZATION_KEYS and settings:
            method = settings.get("quant_method")
            raise quantized_error(who, f"its config has a {key}{f': {method}' if method else ''}")
    for name in QUANTIZATION_FILES:
        if (folder / name).is_file():
            raise quantized_error(who, f"it has a {name}")


def sections(config: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each object within a config, at any depth, with its key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield key, value
            yield from sections(value)


def refuse_quantized_tensors(who: str, saved: Mapping[str, str]) -> None:
    """Refuse scales and integer weights. `saved` has each tensor's type, as safetensors names it.

    FP8 weights without scales are plain numbers, which fp32 holds exactly.
    """
    for name, dtype in sorted(saved.items()):
        if _QUANTIZATION_TENSOR.search(name):
            raise quantized_error(who, f"it holds '{name}'")
        if _is_integer(dtype) and name.endswith("weight"):
            raise quantized_error(who, f"'{name}' has the type {dtype}")


def refuse_integer_parameters(who: str, saved: Mapping[str, str], model: torch.nn.Module) -> None:
    """Refuse integers that were loaded as floats. Keys may be renamed, so match their suffixes."""
    floats = {name.split(".")[-1] for name, x in model.named_parameters() if x.is_floating_point()}
    for name, dtype in sorted(saved.items()):
        if _is_integer(dtype) and name.split(".")[-1] in floats and not is_harmless(name):
            raise quantized_error(who, f"'{name}' has the type {dtype}")


def _is_integer(dtype: str) -> bool:
    return dtype.startswith(("I", "U", "BOOL"))


def significant_keys(model: Any, unexpected: Collection[str]) -> list[str]:
    """Return the tensors that a transformers model did not load, and that may affect results."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return [
        x for x in unexpected if not is_harmless(x) and not _belongs_to_sibling_class(modules, x)
    ]


def _belongs_to_sibling_class(modules: Mapping[str, Any], name: str) -> bool:
    """Tell whether the tensor is in a head, encoder or decoder that only a sibling class has."""
    model = modules[""]
    prefix = f"{model.base_model_prefix}."
    # A checkpoint of a model with a head has this prefix, and that of a base model has not.
    aliases = (name, name.removeprefix(prefix), prefix + name)
    path, rest = min((_split(modules, alias) for alias in aliases), key=lambda pair: len(pair[1]))
    heads = (getattr(model.config, "pretrained_cfg", None) or {}).get("classifier") or ()
    timm_heads = [heads] if isinstance(heads, str) else heads
    if any(name.removeprefix("timm_model.").startswith(f"{head}.") for head in timm_heads):
        return True
    owner = type(modules[path])
    if not _is_model_class(owner):
        return False
    classes = filter(_is_model_class, vars(sys.modules[owner.__module__]).values())
    # What the owner's own class may build, and has not, was switched off by a wrong config.
    return rest[0] in set().union(*map(_attributes, classes)) - _attributes(owner)


def _split(modules: Collection[str], name: str) -> tuple[str, list[str]]:
    """Return the innermost module that the tensor's name leads to, and the rest of the name."""
    parts = name.split(".")
    depth = max(n for n in range(len(parts)) if ".".join(parts[:n]) in modules)
    return ".".join(parts[:depth]), parts[depth:]


def _is_model_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "base_model_prefix")


def _attributes(cls: Any) -> set[str]:
    """Return the attributes that a constructor sets. Running it would need a suitable config."""
    code = dis.get_instructions(inspect.unwrap(cls.__init__))
    return {op.argval for op in code if op.opname == "STORE_ATTR"}
