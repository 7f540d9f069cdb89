"""Image generation with any diffusers pipeline, by the parameters that its `__call__` has."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from export_model import progress
from export_model.errors import (
    ExportError,
    InputError,
    first_line,
    is_internal_error,
    missing_package,
)
from export_model.shapes.arrays import Arrays

IMAGES = "picture"
"""The name of a pipeline's first output. Saved reports hold it, so it cannot change."""
DENOISERS = ("unet", "transformer")
SIZE_KEYWORDS = {"height": "height", "width": "width", "frames": "num_frames"}
"""The pipeline's keyword for each axis of --shape."""
_SYNONYMS = {"frames": "num_frames", "video_length": "num_frames"}
_DISABLED_OPTIONS = ("use_resolution_binning", "clean_caption", "enable_prompt_rewrite")
"""In order, they would change the size, need more packages, and run a language model."""
_BATCH_KEYWORDS = (
    *(f"num_{kind}_per_prompt" for kind in ("images", "videos", "waveforms")),
    "batch_size",
)


class RefusedError(InputError):
    """The pipeline's own code does not take these arguments."""


def parameters_of(pipeline: DiffusionPipeline) -> dict[str, inspect.Parameter]:
    """Return the parameters of its call. `_SYNONYMS` are also listed by their usual name."""
    parameters = dict(inspect.signature(pipeline.__call__).parameters)
    synonyms = {usual: parameters[name] for name, usual in _SYNONYMS.items() if name in parameters}
    return synonyms | parameters


def run_pipeline(
    pipeline: DiffusionPipeline, seeds: Sequence[int], arguments: Mapping[str, Any]
) -> Arrays:
    """Return an image for each seed, and any other tensor in the result, such as a video's audio.

    `IMAGES` is [count, height, width, channels] in [0, 1]. A video has its frames after `count`.
    """
    keywords = _keywords(parameters_of(pipeline), seeds, dict(arguments))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seeds[0])  # some sample part of their noise without the generator
            result = pipeline(**keywords, output_type="np")
    except ExportError:
        raise
    except NameError as error:  # diffusers imports without a package, such as ftfy, and uses it
        raise missing_package(type(pipeline).__name__, error) from error
    except (TypeError, ValueError) as error:
        if is_internal_error(error):
            raise
        cause = f"{type(pipeline).__name__} refuses that: {first_line(error)}"
        raise RefusedError(cause, "Change the size or options.") from error
    others = list(result.items())[1:] if isinstance(result, Mapping) else []
    tensors = {name: value.float().numpy() for name, value in others if torch.is_tensor(value)}
    return {IMAGES: np.asarray(result[0], np.float32), **tensors}


def _keywords(
    parameters: Mapping[str, inspect.Parameter], seeds: Sequence[int], arguments: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments under the pipeline's own names, with those that follow from them."""
    is_batch = any(isinstance(arguments.get(name), list) for name in ("prompt", "image"))
    implied: dict[str, object] = dict.fromkeys(_DISABLED_OPTIONS, False)
    if not is_batch:
        implied |= dict.fromkeys(_BATCH_KEYWORDS, len(seeds))
        if "class_labels" in arguments and parameters.keys().isdisjoint(_BATCH_KEYWORDS):
            arguments["class_labels"] = list(arguments["class_labels"]) * len(seeds)
    if {"height", "width"} <= arguments.keys():  # or Flux Kontext would change the size
        implied["max_area"] = arguments["height"] * arguments["width"]
    if steps := arguments.get("num_inference_steps"):
        implied |= _resampled_schedules(parameters, steps)
    if "guidance_scale" in arguments:
        implied["guidance_schedule"] = None
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    # Some refuse a list, and others then encode a batch's images one at a time.
    arguments["generator"] = generators[0] if is_batch or len(seeds) == 1 else generators
    merged = {name: value for name, value in implied.items() if name in parameters} | arguments
    return {parameters[key].name if key in parameters else key: merged[key] for key in merged}


def _resampled_schedules(
    parameters: Mapping[str, inspect.Parameter], steps: int
) -> dict[str, list[float]]:
    """Return the defaults that have one value for each step, resampled to this many steps."""
    default_steps = parameters["num_inference_steps"].default
    return {
        name: [parameter.default[step * default_steps // steps] for step in range(steps)]
        for name, parameter in parameters.items()
        if name.endswith("schedule")
        and isinstance(parameter.default, tuple)
        and len(parameter.default) == default_steps
    }


@contextlib.contextmanager
def reporting_steps(pipeline: DiffusionPipeline, stage: str) -> Iterator[None]:
    """Report the denoising steps to `progress`, in place of the pipeline's own tqdm bar."""

    def counted(steps: Iterable[object]) -> Iterator[object]:
        for step in steps:
            yield step
            progress.advance()

    def progress_bar(iterable: Iterable[object] | None = None, total: int | None = None) -> object:
        bar = type(pipeline).progress_bar(pipeline, iterable, total)
        progress.stage(stage, bar.total)
        bar.update = lambda *_: progress.advance()
        if iterable is not None:
            bar.iterable = counted(iterable)
        return bar

    pipeline.set_progress_bar_config(disable=True)
    vars(pipeline)["progress_bar"] = progress_bar
    try:
        yield
    finally:
        del vars(pipeline)["progress_bar"]


def to_image(array: np.ndarray) -> Image.Image:
    pixels = (np.nan_to_num(array).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
