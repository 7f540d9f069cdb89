"""The kinds of model that the command knows, and what the user says about one."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from export_model.errors import InputError, unknown
from export_model.tasks import task_named

DEFAULT_MODEL = "google/ddpm-cifar10-32"
PIPELINE = "diffusers-pipeline"
TRANSFORMERS = "transformers"
FACTORY = "FILE.py:FACTORY"
PROGRAM = "FILE.pt2"

FAMILIES = {
    "diffusers-unet": "diffusers.unet:specify",
    "diffusers-vae-decoder": "diffusers.vae:specify_decoder",
    "diffusers-vae-encoder": "diffusers.vae:specify_encoder",
    "diffusers-text-encoder": "diffusers.text_encoder:specify",
    "diffusers-transformer": "diffusers.transformer:specify",
    "diffusers-controlnet": "diffusers.controlnet:specify",
    TRANSFORMERS: "transformers.bundle:specify",
    FACTORY: "custom.user_code:specify_factory",
    PROGRAM: "custom.user_code:specify_program",
}
"""Each kind's function in `export_model.models`, named as text so that --help needs no torch."""
KINDS = (PIPELINE, *FAMILIES)
_CHECKPOINT_KINDS = set(KINDS) - {FACTORY, PROGRAM}
_KINDS_BY_OPTION = {
    **dict.fromkeys(
        ("model", "subfolder", "revision", "variant", "config", "loras"), _CHECKPOINT_KINDS
    ),
    "vae": {PIPELINE, "diffusers-vae-decoder", "diffusers-vae-encoder"},
    "controlnet": {PIPELINE},
    "residuals": {"diffusers-unet"},
    "no_safety_checker": {PIPELINE},
    "task": {TRANSFORMERS},
    "trust_remote_code": {TRANSFORMERS},
}


@dataclass
class Request:
    """Which model to load, and at which shapes."""

    kind: str
    model: str = DEFAULT_MODEL
    subfolder: str | None = None
    revision: str | None = None
    base_revision: str | None = None
    """If `model` is an adapter, the commit of its base model."""
    hub_only: bool = False
    """`model` is a hub id, even if a file or folder has that name."""
    variant: str | None = None
    config: str | None = None
    vae: str | None = None
    controlnet: str | None = None
    loras: Sequence[tuple[Path, float]] = ()
    residuals: bool = False
    """Give a UNet the inputs for a ControlNet's residuals."""
    no_safety_checker: bool = False
    """Leave out a pipeline's safety checker and watermarker."""
    cache: bool = True
    shape: Mapping[str, int] = field(default_factory=dict)
    frozen: Collection[str] = ()
    """Axes to fix at their typical sizes."""
    static: bool = False
    """Fix every axis that `shape` leaves open at its typical size."""
    samples: Sequence[Any] = ()
    calibration: Sequence[Any] = ()
    """Samples for calibration. Without any, some of `samples` are used."""
    in_pipeline: bool = False
    """It is a pipeline's component, whose samples come from a real run and give typical sizes."""
    task: str | None = None
    """Selects a transformers model's head. By default, it is the one that the config names."""
    trust_remote_code: bool = False

    def sample_names(self) -> set[str]:
        """Return the input names of the first sample that has names."""
        for sample in self.samples:
            if isinstance(sample, Mapping):
                return set(sample)
            if isinstance(sample, str | os.PathLike) and zipfile.is_zipfile(sample):
                with zipfile.ZipFile(sample) as archive:
                    return {name.removesuffix(".npy") for name in archive.namelist()}
        return set()


def parse_request(word: str, others: Collection[str], model: str | None, **options: Any) -> Request:
    """Build a request from KIND and the options. `others` may be suggested for a typo."""
    kind = _parse_kind(word, others)
    for name, kinds in _KINDS_BY_OPTION.items():
        if (options | {"model": model}).get(name) and kind not in kinds:
            flag = "lora" if name == "loras" else name.replace("_", "-")
            raise InputError(f"--{flag} does not apply to {kind}.", "Drop it.")
    if kind not in _CHECKPOINT_KINDS:
        model = word
    elif model is None and kind not in (PIPELINE, "diffusers-unet"):
        raise InputError(f"{kind} has no default model.", "Give --model a hub id or a folder.")
    if options.get("task") is not None:
        options["task"] = task_named(options["task"])
    return Request(kind, DEFAULT_MODEL if model is None else model, **options)


def _parse_kind(word: str, others: Collection[str]) -> str:
    lowered = word.lower()
    file, _, factory = lowered.rpartition(":")
    if lowered.endswith(".pt2"):
        return PROGRAM
    if file.endswith(".py") and factory:
        return FACTORY
    if lowered.endswith((".py", ".py:")):
        raise InputError(
            f"{word} names no function.",
            f"Write {word.rstrip(':')}:FACTORY, where FACTORY() returns (module, args).",
        )
    if lowered.endswith(".onnx"):
        raise InputError(f"{word} is already an ONNX file.", "Use 'export-model optimize' on it.")
    if lowered.endswith((".pt", ".pth", ".ckpt", ".bin", ".pkl")):
        raise InputError(
            f"{word} is a pickle or a TorchScript file. Opening one can run code, so it is never "
            "loaded.",
            "If you trust it, load it in a function that returns (module, args), and give "
            "FILE.py:FUNCTION.",
        )
    if lowered not in KINDS:
        raise unknown("kind", word, [*KINDS, *others])
    return lowered
