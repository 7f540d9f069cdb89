"""Merging LoRAs into a model's weights. diffusers reads the many formats, and peft merges."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers.loaders
from diffusers.configuration_utils import FrozenDict
from diffusers.utils import recurse_remove_peft_layers
from peft.tuners.tuners_utils import BaseTunerLayer

from export_model.errors import InputError, first_line
from export_model.logs import library_warnings
from export_model.models.checkpoints.hub import check_safetensors
from export_model.models.checkpoints.lora_file import read_scaled
from export_model.models.checkpoints.unused_weights import refuse_quantized_tensors

COMPONENTS = ("unet", "transformer", "text_encoder", "text_encoder_2")
_DOWN = ("lora_A.weight", "down.weight")
_REMEDY = "Use a LoRA that was trained for this model."
_FAULTS = (ValueError, RuntimeError, KeyError, IndexError, AttributeError, NotImplementedError)


@dataclass
class Lora:
    path: Path
    scale: float
    denoiser: dict[str, Any]
    """The config of the UNet or transformer, which decides how the file's names are read."""

    def _read(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """diffusers' loader, the tensors (each name starts with a component's), and settings."""
        refuse_quantized_tensors(f"The LoRA {self.path.name}", check_safetensors(self.path))
        name = self.denoiser.get("_class_name", "UNet")
        where = {
            "weight_name": self.path.name,
            "use_safetensors": True,
            "return_lora_metadata": True,
        }
        scaled, count = read_scaled(self.path)
        source = str(self.path.parent) if scaled is None else scaled
        try:
            if name.startswith("UNet"):
                loader = diffusers.loaders.StableDiffusionXLLoraLoaderMixin
                state, _, metadata = loader.lora_state_dict(
                    source, unet_config=FrozenDict(self.denoiser) or None, **where
                )
            elif name.startswith("Flux"):
                loader = diffusers.loaders.FluxLoraLoaderMixin
                state, _, metadata = loader.lora_state_dict(source, return_alphas=True, **where)
            else:
                loader = diffusers.loaders.SD3LoraLoaderMixin
                state, metadata = loader.lora_state_dict(source, **where)
        except _FAULTS as error:
            raise InputError(
                f"The LoRA {self.path.name} cannot be read: {first_line(error, 200)}", _REMEDY
            ) from error
        if (kept := sum(key.endswith(_DOWN) for key in state)) < count:
            raise InputError(
                f"Of the {count} layers of the LoRA {self.path.name}, {count - kept} have names "
                "that match no layer.",
                _REMEDY,
            )
        if not any(key.partition(".")[0] in COMPONENTS for key in state):
            # It was saved from the denoiser alone.
            prefix = "unet." if name.startswith("UNet") else "transformer."
            state, metadata = (
                {prefix + key: value for key, value in (each or {}).items()}
                for each in (state, metadata)
            )
        return loader, state, {"network_alphas": None, "metadata": metadata or None}

    def require_match(self, components: Collection[str], is_whole: bool) -> None:
        """`is_whole` if these are all of a pipeline's components, so that no layer may be left."""
        state = self._read()[1]
        if not any(_layers(state, component) for component in components):
            raise InputError(
                f"The LoRA {self.path.name} matches no layer of {' or '.join(components)}.", _REMEDY
            )
        if is_whole and (others := {key.partition(".")[0] for key in state} - set(components)):
            raise InputError(
                f"The LoRA {self.path.name} has layers for a {min(others)}, which this pipeline "
                "does not have.",
                _REMEDY,
            )

    def merge_into(self, model: Any, component: str) -> list[str]:
        """Returns the libraries' warnings, as notes."""
        with library_warnings() as said:
            self._merge_into(model, component)
        return [f"On the LoRA {self.path.name}, diffusers warns: {text[:300]}" for text in said]

    def _merge_into(self, model: Any, component: str) -> None:
        loader, state, settings = self._read()
        wanted = _layers(state, component)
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
        except _FAULTS as error:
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


def _layers(state: dict[str, Any], component: str) -> int:
    """Each adapted layer has one down projection."""
    return sum(
        key.startswith(f"{component}.") and "lora" in key and key.endswith(_DOWN) for key in state
    )
