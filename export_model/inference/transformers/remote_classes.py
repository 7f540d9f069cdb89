"""The model classes in a checkpoint's own code, which its config lists in `auto_map`.

transformers' auto classes would register them for the whole process, and so for later jobs too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from export_model import remote_code

_IMPLEMENTATIONS = {
    "_attn_implementation": ("eager", "sdpa"),
    "_experts_implementation": ("eager", "batched_mm", "grouped_mm"),
}


def load_config(folder: Path) -> PreTrainedConfig:
    """Load a folder's config, with its own class if that code may run."""
    return transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=remote_code.is_trusted()
    )


def _references(config: PreTrainedConfig) -> dict[str, str]:
    """Return each model's `module.Class` by its auto class, if that code may run."""
    listed = getattr(config, "auto_map", None) if remote_code.is_trusted() else None
    return {auto: x for auto, x in (listed or {}).items() if auto.startswith("AutoModel")}


def are_used(config: PreTrainedConfig) -> bool:
    """Tell whether the checkpoint's own classes are used. None of transformers' is then."""
    return bool(_references(config))


def named(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """Import the class that the config's `architectures` names, or else its base model."""
    references = _references(config)
    if not references:
        return None
    names = config.architectures or ()
    matching = (x for x in references.values() if x.rpartition(".")[2] in names)
    fallback = references.get("AutoModel") or next(iter(references.values()))
    return _imported(next(matching, fallback), config)


def for_heads(heads: Sequence[str], config: PreTrainedConfig) -> list[type[PreTrainedModel]]:
    """Import the classes with one of these heads, as `Task.heads` names them."""
    names = [f"MODEL_FOR_{head}_MAPPING" for head in heads] or ["MODEL_MAPPING"]
    return [
        _imported(reference, config)
        for name in names
        for auto, reference in _references(config).items()
        if getattr(getattr(transformers, auto, None), "_model_mapping", None)
        is getattr(transformers, name)
    ]


def processor(settings: Mapping[str, Any], folder: Path) -> Any:
    """Import the processor's class that these saved settings name, or return None."""
    reference = (settings.get("auto_map") or {}).get("AutoProcessor")
    is_used = reference and remote_code.is_trusted()
    return get_class_from_dynamic_module(reference, folder) if is_used else None


def without_hub_kernels(config: PreTrainedConfig) -> PreTrainedConfig:
    """Undo a config's choice of GPU kernels, for which transformers would fetch code."""
    for name, in_pytorch in _IMPLEMENTATIONS.items():
        if getattr(config, name) not in (None, *in_pytorch):
            setattr(config, name, None)
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if isinstance(part, PreTrainedConfig):
            without_hub_kernels(part)
    return config


def _imported(reference: str, config: PreTrainedConfig) -> type[PreTrainedModel]:
    return get_class_from_dynamic_module(reference, config.name_or_path)
