"""The kinds of model that the command knows, and what the user says about one."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from export_model.errors import InputError, unknown
from export_model.options import choice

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

TASK_NAMES = (
    "audio-classification",
    "automatic-speech-recognition",
    "depth-estimation",
    "feature-extraction",
    "fill-mask",
    "image-classification",
    "image-feature-extraction",
    "image-segmentation",
    "image-to-text",
    "object-detection",
    "question-answering",
    "text-classification",
    "text-generation",
    "token-classification",
    "zero-shot-classification",
    "zero-shot-image-classification",
)
"""Those of `pipelines/tasks.py`."""
_OTHER_TASK_NAMES = {
    "image-text-to-text": "image-to-text",
    "ner": "token-classification",
    "sentence-similarity": "feature-extraction",
    "sentiment-analysis": "text-classification",
    "summarization": "text-generation",
    "text-ranking": "text-classification",
    "text2text-generation": "text-generation",
    "translation": "text-generation",
}


def task_named(given: str) -> str:
    """optimum's names end in -with-past, for the cache that every decoder here has."""
    name = given.strip().lower().removesuffix("-with-past")
    return choice("task", _OTHER_TASK_NAMES.get(name, name), TASK_NAMES)


@dataclass
class Request:
    """Which model to load, and at which shapes."""

    kind: str
    model: str = DEFAULT_MODEL
    subfolder: str | None = None
    revision: str | None = None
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
    """Axes to fix at their natural sizes."""
    static: bool = False
    """Fix every axis that `shape` leaves open at its natural size."""
    samples: Sequence[Any] = ()
    calibration: Sequence[Any] = ()
    """Samples for calibration, where they are not `samples`."""
    in_pipeline: bool = False
    """The samples come from a real run, and so give the natural sizes."""
    task: str | None = None
    """Which head of a transformers model. Without one, the head that its config names."""

    def sample_names(self) -> set[str]:
        """The inputs that the first sample with names gives."""
        for sample in self.samples:
            if isinstance(sample, Mapping):
                return set(sample)
            if isinstance(sample, str | os.PathLike) and zipfile.is_zipfile(sample):
                with zipfile.ZipFile(sample) as archive:
                    return {name.removesuffix(".npy") for name in archive.namelist()}
        return set()


def parse_request(word: str, others: Collection[str], model: str | None, **given: Any) -> Request:
    """A request from KIND and the options. `others` are further words to suggest."""
    file, _, factory = word.rpartition(":")
    if (file.lower().endswith(".py") and factory) or word.lower().endswith(".pt2"):
        kind = PROGRAM if word.lower().endswith(".pt2") else FACTORY
    elif word.lower().endswith((".py", ".py:")):
        raise InputError(
            f"{word} names no function.",
            f"Write {word.rstrip(':')}:FACTORY, where FACTORY() returns (module, args).",
        )
    elif word.lower().endswith(".onnx"):
        raise InputError(f"{word} is already an ONNX file.", "Use 'export-model optimize' on it.")
    elif word.lower().endswith((".pt", ".pth", ".ckpt", ".bin", ".pkl")):
        raise InputError(
            f"{word} is a pickle or a TorchScript file. Opening one can run code, so it is never "
            "loaded.",
            "If you trust it, load it in a function that returns (module, args), and give "
            "FILE.py:FUNCTION.",
        )
    elif (kind := word.lower()) not in KINDS:
        raise unknown("kind", word, [*KINDS, *others])
    loaded = set(KINDS) - {FACTORY, PROGRAM}
    applies = dict.fromkeys(
        ("model", "subfolder", "revision", "variant", "config", "loras"), loaded
    ) | {
        "vae": {PIPELINE, "diffusers-vae-decoder", "diffusers-vae-encoder"},
        "controlnet": {PIPELINE},
        "residuals": {"diffusers-unet"},
        "no_safety_checker": {PIPELINE},
        "task": {TRANSFORMERS},
    }
    for name, kinds in applies.items():
        if (given | {"model": model}).get(name) and kind not in kinds:
            flag = "lora" if name == "loras" else name.replace("_", "-")
            raise InputError(f"--{flag} does not apply to {kind}.", "Drop it.")
    if model is None and kind in loaded - {PIPELINE, "diffusers-unet"}:
        raise InputError(f"{kind} has no default model.", "Give --model a hub id or a folder.")
    if given.get("task") is not None:
        given["task"] = task_named(given["task"])
    return Request(
        kind, word if kind not in loaded else DEFAULT_MODEL if model is None else model, **given
    )
