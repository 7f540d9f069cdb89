"""Merging LoRAs into a model's weights. diffusers reads the many formats, and peft merges."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers.loaders
import safetensors.torch
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.utils import recurse_remove_peft_layers
from peft.tuners.tuners_utils import BaseTunerLayer

from export_model.errors import InputError, first_line
from export_model.logs import library_warnings
from export_model.models.checkpoints.unused_weights import refuse_quantized_tensors
from export_model.models.checkpoints.weight_files import check_safetensors
from export_model.report.notes import add_note

COMPONENTS = ("unet", "transformer", "text_encoder", "text_encoder_2")
_DOWN = ("lora_A.weight", "down.weight")
_PART = re.compile(
    r"(?P<layer>.+?)[._](?:(?:lora[._]|lora_linear_layer\.)(?P<side>down|up)|lora_(?P<letter>[AB]))"
    r"(?:\.[\w-]+)?\.(?P<tensor>weight|bias)"
)
_CONVERT = "Merge it into the checkpoint with the tool that trained it, and export the result."
_REMEDY = "Use a LoRA that was trained for this model."
_LOADER_ERRORS = (ValueError, RuntimeError, LookupError, AttributeError)


@dataclass
class Lora:
    """A LoRA file, and the scale at which the user wants it merged."""

    path: Path
    scale: float
    denoiser: dict[str, Any]
    """The config of the UNet or transformer, which decides how the file's names are read."""

    def _read(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """Return diffusers' loader, the tensors (prefixed by component), and its arguments."""
        refuse_quantized_tensors(f"The LoRA {self.path.name}", check_safetensors(self.path))
        name = self.denoiser.get("_class_name", "UNet")
        options = {
            "weight_name": self.path.name,
            "use_safetensors": True,
            "return_lora_metadata": True,
        }
        scaled, count = _read_scaled(self.path)
        source = str(self.path.parent) if scaled is None else scaled
        try:
            if name.startswith("UNet"):
                loader = diffusers.loaders.StableDiffusionXLLoraLoaderMixin
                state, _, metadata = loader.lora_state_dict(
                    source, unet_config=FrozenDict(self.denoiser) or None, **options
                )
            elif name.startswith("Flux"):
                loader = diffusers.loaders.FluxLoraLoaderMixin
                state, _, metadata = loader.lora_state_dict(source, return_alphas=True, **options)
            else:
                loader = diffusers.loaders.SD3LoraLoaderMixin
                state, metadata = loader.lora_state_dict(source, **options)
        except _LOADER_ERRORS as error:
            raise InputError(
                f"The LoRA {self.path.name} cannot be read: {first_line(error, 200)}", _REMEDY
            ) from error
        kept = sum(key.endswith(_DOWN) for key in state)
        if kept < count:
            raise InputError(
                f"Of the {count} layers of the LoRA {self.path.name}, {count - kept} have names "
                "that match no layer.",
                _REMEDY,
            )
        if not any(key.partition(".")[0] in COMPONENTS for key in state):
            # It was saved from the denoiser alone.
            prefix = "unet." if name.startswith("UNet") else "transformer."
            state = {prefix + key: tensor for key, tensor in state.items()}
            metadata = {prefix + key: value for key, value in (metadata or {}).items()}
        return loader, state, {"network_alphas": None, "metadata": metadata or None}

    def require_match(self, components: Collection[str], is_pipeline: bool) -> None:
        """Refuse a LoRA that adapts no component. In a pipeline, all its layers must be used."""
        state = self._read()[1]
        if not any(_count_layers(state, component) for component in components):
            raise InputError(
                f"The LoRA {self.path.name} matches no layer of {' or '.join(components)}.", _REMEDY
            )
        if is_pipeline and (others := {key.partition(".")[0] for key in state} - set(components)):
            raise InputError(
                f"The LoRA {self.path.name} has layers for a {min(others)}, which this pipeline "
                "does not have.",
                _REMEDY,
            )

    def merge_into(self, model: torch.nn.Module, component: str) -> None:
        """Merge this component's layers into its weights. The libraries' warnings become notes."""
        with library_warnings() as warnings:
            self._merge_into(model, component)
        for text in warnings:
            add_note(f"On the LoRA {self.path.name}, diffusers warns: {text[:300]}")

    def _merge_into(self, model: torch.nn.Module, component: str) -> None:
        loader, state, settings = self._read()
        wanted = _count_layers(state, component)
        if not wanted:
            return
        refusal = f"The LoRA {self.path.name} does not fit the {component}"
        if component == "transformer" and loader is diffusers.loaders.SD3LoraLoaderMixin:
            del settings["network_alphas"]
        try:
            if component.startswith("text_encoder"):
                loader.load_lora_into_text_encoder(
                    state, text_encoder=model, prefix=component, adapter_name="merged", **settings
                )
            else:
                getattr(loader, f"load_lora_into_{component}")(
                    state, **{component: model}, adapter_name="merged", **settings
                )
        except _LOADER_ERRORS as error:
            if resized := re.search(r"size mismatch for (\S+)\.lora_", str(error)):
                raise InputError(f"{refusal}: {resized[1]} has another shape.", _REMEDY) from error
            raise InputError(
                f"{refusal}, or matches no layer of it: {first_line(error, 200)}", _REMEDY
            ) from error
        layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
        if len(layers) < wanted:
            raise InputError(
                f"{refusal}: of its {wanted} layers there, {wanted - len(layers)} match no layer.",
                _REMEDY,
            )
        for layer in layers:
            if settings["metadata"] is None:  # peft's own files state their scales there
                layer.scaling["merged"] = 1.0
            layer.scale_layer(self.scale)
            layer.merge()
        recurse_remove_peft_layers(model)
        vars(model).pop("peft_config", None)
        model.float().eval()


def _count_layers(state: dict[str, Any], component: str) -> int:
    """Count a component's adapted layers, each of which has one down projection."""
    return sum(
        key.startswith(f"{component}.") and "lora" in key and key.endswith(_DOWN) for key in state
    )


def _read_scaled(path: Path) -> tuple[dict[str, torch.Tensor] | None, int]:
    """Return the scaled tensors, or None if the file has no alphas, and the number of layers.

    Each layer's alpha / rank is multiplied into its weights. diffusers would take one scale for the
    whole file, or drop the alphas, depending on the file's names.
    """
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
    if unpaired := downs.keys() ^ ups.keys():
        raise InputError(
            f"The LoRA {path.name} holds only one of the two matrices of '{min(unpaired)}'.",
            "Download or save it again.",
        )
    for key in alphas:
        layer = re.sub(r"([._]lora)?\.alpha$", "", key)
        if layer not in downs or tensors[key].numel() != 1:
            raise InputError(f"The LoRA {path.name} holds '{key}', which fits no layer.", _CONVERT)
        rank = len(tensors[downs[layer]])
        for up in ups[layer]:
            tensors[up] = tensors[up].float() * (tensors[key].item() / rank)
        if "lora_down" in downs[layer]:
            tensors[key] = torch.tensor(float(rank))  # kohya's converters require an alpha
        else:
            del tensors[key]
    return tensors if alphas else None, len(downs)
