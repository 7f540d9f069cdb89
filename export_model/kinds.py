"""The kinds of model that the command knows, and what the user says about one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

DEFAULT_MODEL = "google/ddpm-cifar10-32"

FAMILIES = {
    "diffusers-unet": "unet:specify",
    "diffusers-vae-decoder": "vae:specify_decoder",
    "diffusers-vae-encoder": "vae:specify_encoder",
    "transformers": "encoder:specify",
}
"""Each kind's function in `export_model.models`, named as text so that --help needs no torch."""
KINDS = tuple(FAMILIES)


@dataclass
class Request:
    """Which model to load, and at which shapes."""

    kind: str
    model: str = DEFAULT_MODEL
    subfolder: str | None = None
    revision: str | None = None
    variant: str | None = None
    shape: Mapping[str, int] = field(default_factory=dict)
    static: bool = False
    """Fix the axes that `shape` leaves open at their natural sizes."""
    samples: Sequence[Any] = ()
