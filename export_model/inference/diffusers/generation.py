"""One call to any diffusers pipeline, from what its signature asks for."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from export_model.errors import ExportError, InputError, first_line, missing_package
from export_model.inference.exceptions import is_ours
from export_model.shapes.arrays import Arrays

PICTURE = "picture"
DENOISERS = ("unet", "transformer")
SIZE_KEYWORDS = {"height": "height", "width": "width", "frames": "num_frames"}
"""For each name that --shape takes, the pipeline's own."""
_USUAL_NAMES = {"frames": "num_frames", "video_length": "num_frames"}
_SWITCHED_OFF = ("use_resolution_binning", "clean_caption", "enable_prompt_rewrite")
"""They would change the size to one that was trained at, need more packages, and write text."""
_COUNTS = (
    "num_images_per_prompt",
    "num_videos_per_prompt",
    "num_waveforms_per_prompt",
    "batch_size",
)


class RefusedError(InputError):
    """The pipeline's own code does not take these arguments."""


def accepted(pipeline: Any) -> dict[str, inspect.Parameter]:
    """Its parameters. One with an unusual name stands under the usual one too."""
    own = inspect.signature(pipeline.__call__).parameters
    return {usual: own[name] for name, usual in _USUAL_NAMES.items() if name in own} | dict(own)


def draw(pipeline: Any, seeds: Sequence[int], arguments: Mapping[str, Any]) -> np.ndarray:
    """One for each seed: [count, height, width, channels] in [0, 1]. A video has frames too."""
    return results_of(pipeline, seeds, arguments)[PICTURE]


def results_of(pipeline: Any, seeds: Sequence[int], arguments: Mapping[str, Any]) -> Arrays:
    """The images, and any tensor that comes with them, such as a video's sound."""
    given = _call_for(accepted(pipeline), seeds, dict(arguments))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seeds[0])  # some draw part of their noise without the generator
            result = pipeline(**given, output_type="np")
    except ExportError:
        raise
    except NameError as error:  # diffusers imports without a package, such as ftfy, and uses it
        raise missing_package(type(pipeline).__name__, error) from error
    except (TypeError, ValueError) as error:
        if is_ours(error):
            raise
        raise RefusedError(
            f"{type(pipeline).__name__} refuses that: {first_line(error)}",
            "Change the size or options.",
        ) from error
    others = list(result.items())[1:] if isinstance(result, Mapping) else []
    tensors = {name: x.float().numpy() for name, x in others if isinstance(x, torch.Tensor)}
    return {PICTURE: np.asarray(result[0], np.float32), **tensors}


def _call_for(
    takes: Mapping[str, inspect.Parameter], seeds: Sequence[int], arguments: dict[str, Any]
) -> dict[str, Any]:
    """The arguments under the pipeline's own names, with those that follow from them."""
    is_batch = any(isinstance(arguments.get(name), list) for name in ("prompt", "image"))
    implied: dict[str, Any] = dict.fromkeys(_SWITCHED_OFF, False)
    implied |= {} if is_batch else dict.fromkeys(_COUNTS, len(seeds))
    if "class_labels" in arguments and not (is_batch or takes.keys() & _COUNTS):
        arguments["class_labels"] = list(arguments["class_labels"]) * len(seeds)
    if {"height", "width"} <= arguments.keys():  # or Flux Kontext would change the size
        implied["max_area"] = arguments["height"] * arguments["width"]
    if steps := arguments.get("num_inference_steps"):
        implied |= _schedules(takes, steps)
    if "guidance_scale" in arguments:
        implied["guidance_schedule"] = None
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    # Some refuse a list, and others then encode a batch's images one at a time.
    arguments["generator"] = generators[0] if is_batch or len(seeds) == 1 else generators
    given = {name: value for name, value in implied.items() if name in takes} | arguments
    return {takes[name].name if name in takes else name: value for name, value in given.items()}


def _schedules(takes: Mapping[str, inspect.Parameter], steps: int) -> dict[str, list[Any]]:
    """The defaults that have one value for each step, stretched to this many steps."""
    usual = takes["num_inference_steps"].default
    return {
        name: [each.default[step * usual // steps] for step in range(steps)]
        for name, each in takes.items()
        if name.endswith("schedule")
        and isinstance(each.default, tuple)
        and len(each.default) == usual
    }


def to_image(picture: np.ndarray) -> Any:
    pixels = (np.nan_to_num(picture).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
