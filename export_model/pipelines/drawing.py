"""One call to any diffusers pipeline, from what its signature asks for."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from export_model.errors import ExportError, InputError, first_line

DENOISERS = ("unet", "transformer")
SIZE_KEYWORDS = {"height": "height", "width": "width", "frames": "num_frames"}
"""For each name that --shape takes, the pipeline's own."""
_COUNTS = (
    "num_images_per_prompt",
    "num_videos_per_prompt",
    "num_waveforms_per_prompt",
    "batch_size",
)


def accepted(pipeline: Any) -> set[str]:
    return set(inspect.signature(pipeline.__call__).parameters)


def draw(pipeline: Any, seeds: Sequence[int], arguments: Mapping[str, Any]) -> np.ndarray:
    """One for each seed: [count, height, width, channels] in [0, 1]. A video has frames too."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    count = {name: len(seeds) for name in _COUNTS if name in accepted(pipeline)}
    if any(isinstance(arguments.get(name), list) for name in ("prompt", "image")):
        count = {}
    elif not count and "class_labels" in arguments:
        arguments = {**arguments, "class_labels": list(arguments["class_labels"]) * len(seeds)}
    # PixArt would change the size to the nearest that it was trained at, and needs more packages to
    # clean text.
    plain = dict.fromkeys({"use_resolution_binning", "clean_caption"} & accepted(pipeline), False)
    try:
        result = pipeline(**{**count, **plain, **arguments}, generator=generators, output_type="np")
    except ExportError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{type(pipeline).__name__} refuses that: {first_line(error)}",
            "Change the size or options.",
        ) from error
    return np.asarray(result[0], np.float32)


def to_image(picture: np.ndarray) -> Any:
    pixels = (np.nan_to_num(picture).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
