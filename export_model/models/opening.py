"""Finding the files that a request names: the model, its adapters, and its quantization."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from export_model import remote_code
from export_model.errors import InputError, needing_all_packages
from export_model.kinds import TRANSFORMERS, Request
from export_model.models.checkpoint import Checkpoint
from export_model.models.checkpoints import adapter, unused_weights
from export_model.models.checkpoints.adapter import PeftAdapter
from export_model.models.checkpoints.hub import (
    CUSTOM_GENERATE,
    Repository,
    open_hub_model,
    open_repository,
    read_json,
)
from export_model.models.checkpoints.own_code import refuse_remote_code, remote_code_in
from export_model.models.checkpoints.quantized import reading
from export_model.report.notes import add_note

if TYPE_CHECKING:
    from export_model.models.checkpoints.lora import Lora


def open_requested(request: Request) -> Repository:
    """Open the folder, hub model or single file that --model names."""
    path = Path(request.model).expanduser()
    if not request.hub_only and (path.is_file() or path.suffix.lower() == ".safetensors"):
        with needing_all_packages():  # it imports diffusers, which a transformers model can skip
            from export_model.models.checkpoints import single_file

        return single_file.open_single_file(path, request.config)
    if request.config is not None:
        raise InputError("--config applies to a single .safetensors file.", "Drop it.")
    if request.hub_only:
        return open_hub_model(request.model, request.revision)
    return open_repository(request.model, request.revision)


def open_checkpoint(request: Request, component: str = "") -> Checkpoint:
    """Open the requested model. In a pipeline's folder, that is the subfolder `component`."""
    swapped = {"vae": request.vae, "controlnet": request.controlnet}.get(component)
    if swapped is not None:
        # A standalone VAE file has the architecture of the one that it replaces.
        is_file = component == "vae" and Path(swapped).expanduser().is_file()
        request = Request(
            request.kind, swapped, config=str(open_requested(request).root) if is_file else None
        )
    repository = open_requested(request)
    choices = [request.subfolder.strip("/")] if request.subfolder else [component, ""]
    configs = ["config.json", adapter.CONFIG] if request.kind == TRANSFORMERS else ["config.json"]
    found = (x for x in choices for name in configs if (repository.root / x / name).is_file())
    subfolder = next(found, None)
    if subfolder is None:
        models = sorted(path.parent.name for path in repository.root.glob("*/config.json"))
        raise InputError(
            f"{request.model} has no {Path(choices[0], 'config.json')}.",
            f"Choose one of its models with --subfolder: {', '.join(models)}."
            if models
            else "Give --model a hub id, or a folder written by save_pretrained().",
        )
    checkpoint = Checkpoint(repository, subfolder, request.variant, component)
    has_adapter = (checkpoint.folder / adapter.CONFIG).is_file()
    has_config = (checkpoint.folder / "config.json").is_file()
    is_diffusers = has_config and "_class_name" in checkpoint.config
    if has_adapter and not is_diffusers:
        checkpoint.own_adapter = PeftAdapter(repository, subfolder)
    if request.kind == TRANSFORMERS and not component and not is_diffusers:
        _prepare_transformers(checkpoint, request)
    else:
        _prepare_component(checkpoint, request)
    if checkpoint.adapters or checkpoint.quantization:
        checkpoint.make_overlay()
    return checkpoint


def _prepare_transformers(checkpoint: Checkpoint, request: Request) -> None:
    """Find the base model, the adapters, the quantization and the code of a transformers model."""
    # Weights beside an adapter may have it merged already, so only its config can name its base.
    if (own := checkpoint.own_adapter) is not None and not own.is_beside_its_base:
        base = checkpoint.repository = own.open_base(request.hub_only, request.base_revision)
        checkpoint.subfolder = ""
        if (base.root / adapter.CONFIG).is_file() or not (base.root / "config.json").is_file():
            raise InputError(
                f"{own.title} names {base.name} as its base model, which has no config.json or "
                "has an adapter itself.",
                "Give the base model as --model, and each adapter as --lora.",
            )
    checkpoint.added_adapters = [adapter.open_adapter(*lora) for lora in request.loras]
    for each in checkpoint.adapters[1:]:
        each.require_independent("after another adapter")
    for part in checkpoint.parts:
        if not remote_code.is_trusted():
            refuse_remote_code(part.repository.name, part.folder, can_be_trusted=True)
        elif remote_code_in(part.folder) not in (None, CUSTOM_GENERATE):
            checkpoint.has_remote_code = True
            part.repository.fetch(["*.py"])
        if (part.folder / CUSTOM_GENERATE).is_file():
            add_note(f"{CUSTOM_GENERATE} is not exported. Text comes from transformers' generate.")
    checkpoint.quantization = reading.open_format(checkpoint.repository.name, checkpoint.folder)


def _prepare_component(checkpoint: Checkpoint, request: Request) -> None:
    """Refuse what only a transformers model may have, and find the LoRAs of a diffusers one."""
    repository, component = checkpoint.repository, checkpoint.component
    refuse_remote_code(repository.name, checkpoint.folder)
    unused_weights.refuse_quantization_config(repository.name, checkpoint.config, checkpoint.folder)
    named = Path(checkpoint.subfolder).name or repository.name
    if component and re.fullmatch(rf"{component}_\d+", named):
        checkpoint.component = named  # such as text_encoder_2, which has its own part of a LoRA
    checkpoint.loras = loras_of(request, repository)
    if not request.in_pipeline:
        for lora in checkpoint.loras:
            lora.require_match([checkpoint.component or "model"], is_pipeline=False)


def loras_of(request: Request, repository: Repository) -> list[Lora]:
    if not request.loras:
        return []
    from export_model.models.checkpoints.lora import Lora  # peft takes seconds to import

    paths = (repository.root / name / "config.json" for name in ("unet", "transformer", ""))
    denoiser = next((read_json(path) for path in paths if path.is_file()), {})
    return [Lora(path, scale, denoiser) for path, scale in request.loras]
