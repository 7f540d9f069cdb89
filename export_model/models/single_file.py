"""A checkpoint in one .safetensors file. It holds only weights, so its configs are elsewhere."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers
import safetensors.torch
import torch
from diffusers.loaders.single_file import load_single_file_sub_model
from diffusers.loaders.single_file_utils import SingleFileComponentError, fetch_diffusers_config

from export_model.errors import InputError, first_line
from export_model.models.hub import Repository, check_safetensors, open_repository

_REMEDY = "Give --config the folder or hub id of a pipeline with the same architecture."
_WITHDRAWN = "stabilityai/stable-diffusion-2"


def open_single_file(path: Path, config: str | None) -> Repository:
    """Configs come from `config`, from beside the file, or from the base model that it matches."""
    if path.suffix.lower() != ".safetensors":
        raise InputError(
            f"{path} is neither a folder nor a .safetensors file.",
            "Pickled checkpoints (.ckpt, .bin, .pt) are never loaded. Convert it to safetensors.",
        )
    check_safetensors(path)
    if config is None and any(
        (path.parent / name).is_file() for name in ("model_index.json", "config.json")
    ):
        config = str(path.parent)
    base = (
        config
        or fetch_diffusers_config(safetensors.torch.load_file(path))[
            "pretrained_model_name_or_path"
        ]
    )
    if config is None and base.startswith(_WITHDRAWN):
        raise InputError(
            f"{path.name} is Stable Diffusion 2, whose configs are no longer published.",
            f"{_REMEDY} Its scheduler must predict what the file does: noise, or v.",
        )
    try:
        repository = open_repository(base)
    except InputError as error:
        if config is not None:
            raise
        raise InputError(
            f"{path.name} holds no configs, and those of its base model are out of reach. "
            f"{error.cause}",
            _REMEDY,
        ) from error
    repository.name, repository.weights = path.stem, path
    return repository


def load_part(path: Path, cls: Any, configs: Path, subfolder: str) -> Any | None:
    """One component, or None if the file does not hold it."""
    library = cls.__module__.partition(".")[0]
    mismatch = f"The {subfolder or 'model'} in {path.name} does not match its config"
    weights = safetensors.torch.load_file(path)
    if library == "transformers" and not any("text" in key or "cond" in key for key in weights):
        return None  # diffusers would quietly load it from beside the configs
    try:
        model = load_single_file_sub_model(
            library,
            cls.__name__,
            subfolder,
            weights,
            diffusers.pipelines,
            False,
            str(configs),
            torch_dtype=torch.float32,
        )
    except SingleFileComponentError:
        return None
    except (ValueError, RuntimeError, KeyError, NotImplementedError) as error:
        raise InputError(f"{mismatch}: {first_line(error)}", _REMEDY) from error
    missing = [name for name, tensor in model.state_dict().items() if tensor.is_meta]
    if missing:
        raise InputError(f"{mismatch}: '{missing[0]}' is missing.", _REMEDY)
    return model.float().eval()
