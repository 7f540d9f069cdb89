"""Reading a LoRA's file, with each layer's own alpha / rank multiplied into its weights.

diffusers takes one scale for a whole file, or drops the alphas, depending on the file's names.
"""

from __future__ import annotations

import re
from pathlib import Path

import safetensors.torch
import torch

from export_model.errors import InputError

_PART = re.compile(
    r"(?P<layer>.+?)[._](?:(?:lora[._]|lora_linear_layer\.)(?P<side>down|up)|lora_(?P<letter>[AB]))"
    r"(?:\.[\w-]+)?\.(?P<tensor>weight|bias)"
)
_CONVERT = "Merge it into the checkpoint with the tool that trained it, and export the result."


def read_scaled(path: Path) -> tuple[dict[str, torch.Tensor] | None, int]:
    """The tensors, and the number of layers. None in their place if the file has no alphas."""
    tensors = safetensors.torch.load_file(path)
    if any("dora_scale" in key for key in tensors):
        raise InputError(
            f"The LoRA {path.name} is a DoRA in kohya's format, whose magnitudes cannot be merged.",
            _CONVERT,
        )
    downs: dict[str, str] = {}
    ups: dict[str, list[str]] = {}
    alphas = [key for key in tensors if key.endswith(".alpha")]
    for key in tensors.keys() - alphas:
        if part := _PART.fullmatch(key):
            if part["side"] == "up" or part["letter"] == "B":
                ups.setdefault(part["layer"], []).append(key)
            else:
                downs[part["layer"]] = key
        elif "lora_magnitude_vector" not in key:
            raise InputError(
                f"The LoRA {path.name} holds '{key}', which is no part of a LoRA layer and would "
                "be left out.",
                _CONVERT,
            )
    for layer in sorted(downs.keys() ^ ups.keys()):
        raise InputError(
            f"The LoRA {path.name} holds only one of the two matrices of '{layer}'.",
            "Download or save it again.",
        )
    for key in alphas:
        layer = re.sub(r"([._]lora)?\.alpha$", "", key)
        if layer not in downs or layer not in ups or tensors[key].numel() != 1:
            raise InputError(f"The LoRA {path.name} holds '{key}', which fits no layer.", _CONVERT)
        rank = len(tensors[downs[layer]])
        for up in ups[layer]:
            tensors[up] = tensors[up].float() * (tensors[key].item() / rank)
        if "lora_down" in downs[layer]:
            tensors[key] = torch.tensor(float(rank))  # kohya's converters require an alpha
        else:
            del tensors[key]
    return tensors if alphas else None, len(downs)
