"""A checkpoint in one .safetensors file. It holds only weights, so its configs are elsewhere."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import diffusers
import safetensors.torch
import torch
from diffusers.loaders.single_file import load_single_file_sub_model
from diffusers.loaders.single_file_utils import (
    SD_2_TEXT_ENCODER_KEYS_TO_IGNORE,
    SingleFileComponentError,
    fetch_diffusers_config,
)

from export_model.errors import InputError, first_line
from export_model.inference.pytree import leaves
from export_model.logs import library_warnings
from export_model.models.checkpoints import unused_weights
from export_model.models.checkpoints.hub import Repository, open_repository, read_json
from export_model.models.checkpoints.weight_files import check_safetensors

logger = logging.getLogger(__name__)
_REMEDY = "Give --config the folder or hub id of a pipeline with the same architecture."
_WITHDRAWN = "stabilityai/stable-diffusion-2"
_OTHER_PARTS = re.compile(
    r"(loss|vae|first_stage_model|cond_stage_model|conditioner|text_encoders)\."
    r"|(.*\.)?(logit_scale|text_projection(\.weight)?)$"
)
"""What may share a component's prefix: a VAE's training loss, other components, CLIP's head."""
_NOT_USED = re.compile(r"were not used when initializing \w+:\s*\['(.*)'\]", re.DOTALL)


def open_single_file(path: Path, config: str | None) -> Repository:
    """Open a file with the configs in `config`, beside the file, or of its detected base model."""
    if path.suffix.lower() != ".safetensors":
        raise InputError(
            f"{path} is neither a folder nor a .safetensors file.",
            "A single file cannot be a pickle (.ckpt, .bin, .pt). Convert it to safetensors.",
        )
    check_safetensors(path)
    if config is None and any(
        (path.parent / name).is_file() for name in ("model_index.json", "config.json")
    ):
        config = str(path.parent)
    base = config
    if not base:
        detected = fetch_diffusers_config(safetensors.torch.load_file(path))
        base = detected["pretrained_model_name_or_path"]
    logger.debug("The configs for %s come from %s", path.name, base)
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
            f"{path.name} holds no configs, and those of its base model cannot be fetched. "
            f"{error.cause}",
            _REMEDY,
        ) from error
    repository.name, repository.weights = path.stem, path
    return repository


def check_v_prediction(path: Path, scheduler: Path) -> None:
    """Refuse a v-prediction file under another scheduler. diffusers ignores its `v_pred` mark."""
    is_marked = "v_pred" in check_safetensors(path) and scheduler.is_file()
    if is_marked and read_json(scheduler).get("prediction_type") != "v_prediction":
        raise InputError(
            f"{path.name} predicts v (it holds 'v_pred'), and its config's scheduler does not.",
            'Give --config a pipeline whose scheduler has "prediction_type": "v_prediction".',
        )


class _ReadTracker(torch.overrides.TorchFunctionMode):
    """Records which tensors are read. diffusers' converters drop the others silently."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._tensors = dict(tensors)  # keeps them alive, so that no id is used twice
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self.read: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if getattr(func, "__name__", "") != "__get__":  # such as a shape
            self.read |= self.names_in((args, kwargs))
        return func(*args, **kwargs or {})

    def names_in(self, values: object) -> set[str]:
        return {self._names[id(x)] for _, x in leaves(values) if id(x) in self._names}


def load_component(path: Path, cls: Any, configs: Path, subfolder: str) -> Any | None:
    """Load one component, or return None if the file does not hold it."""
    library = cls.__module__.partition(".")[0]
    mismatch = f"The {subfolder or 'model'} in {path.name} does not match its config"
    saved, weights = check_safetensors(path), safetensors.torch.load_file(path)
    if library == "transformers" and not any("text" in key or "cond" in key for key in weights):
        return None  # diffusers would quietly load it from beside the configs
    tracker = _ReadTracker(weights)
    try:
        with library_warnings() as warnings, tracker:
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
    except SingleFileComponentError as error:
        logger.debug("%s has no %s: %s", path.name, subfolder, error)
        return None
    except (ValueError, RuntimeError, KeyError) as error:
        unused_weights.refuse_quantized_tensors(path.name, saved)
        raise InputError(f"{mismatch}: {first_line(error)}", _REMEDY) from error
    if not tracker.read:
        return None  # it came from beside the configs
    levels = zip(*(name.split(".")[:-1] for name in tracker.read), strict=False)
    prefix = "".join(f"{x[0]}." for x in itertools.takewhile(lambda x: len(set(x)) == 1, levels))
    component = {
        name: dtype
        for name, dtype in saved.items()
        if name.startswith(prefix) and not _OTHER_PARTS.match(name.removeprefix(prefix))
    }
    unused_weights.refuse_quantized_tensors(path.name, component)
    unused_weights.refuse_integer_parameters(path.name, component, model)
    # What a converter takes out of `weights`, it either drops on purpose or passes to the model.
    unused = tracker.names_in(weights) & component.keys()
    unused -= {*tracker.read, *SD_2_TEXT_ENCODER_KEYS_TO_IGNORE}
    for text in warnings:
        for listed in _NOT_USED.findall(text):
            unused |= {name for name in listed.split(", ") if not _OTHER_PARTS.match(name)}
    faults = {
        "is missing": [name for name, tensor in model.state_dict().items() if tensor.is_meta],
        "is not in the model": [name for name in unused if not unused_weights.is_harmless(name)],
    }
    for fault, names in faults.items():
        if names:
            raise InputError(f"{mismatch}: '{min(names)}' {fault}.", _REMEDY)
    return model.float().eval()
