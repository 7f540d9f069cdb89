"""`generate`: images and videos from an exported pipeline."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from export_model.cli.output_file import replacing
from export_model.data.media import read_image
from export_model.errors import ExportError, InputError
from export_model.folder.reports import read_report
from export_model.inference.diffusers import call_arguments, generation, loading
from export_model.inference.diffusers.signatures import Recording
from export_model.shapes.limits import check_axis_sizes

_FRAMES_PER_SECOND = 16


def generate_images(
    folder: Path,
    output: Path,
    provider: str | None,
    seeds: range,
    grid: bool,
    options: Mapping[str, Any],
    progress_file: IO[str],
) -> list[Path]:
    """Write an image for each seed, or one grid of them all, and return the files.

    `options` holds those that the user set, most of them under the pipeline's own names.
    """
    shape = read_report(folder).natural_shapes.get("images", [])
    if shape and (len(shape) < 4 or shape[-1] > 4):
        raise InputError(f"{folder} makes no images.", "Use export_model.load_pipeline().")
    suffixes = (".png", ".gif", ".webp") if len(shape) == 5 else (".png",)
    if output.suffix.lower() not in suffixes or output.is_dir():
        formats = " or ".join(suffix[1:].upper() for suffix in suffixes)
        raise InputError(f"The output {output} is not a {formats} file.", "End -o with .png.")
    check_axis_sizes({name: options[name] for name in ("height", "width") if options.get(name)})
    loaded = {name: read_image(path) for name, path in options.items() if isinstance(path, Path)}
    pipeline, arguments = call_arguments.prepare_call(
        loading.load_pipeline(folder, provider), {**options, **loaded}, _default_size(folder, shape)
    )
    files = [output]
    if len(seeds) > 1 and not grid:
        files = [output.with_stem(f"{output.stem}-{index + 1}") for index in range(len(seeds))]
    interval = 0.1 if progress_file.isatty() else 10
    bar_options = {"file": progress_file, "leave": False, "mininterval": interval}
    images: list[np.ndarray] = []
    for start in range(0, len(seeds), shape[0]):
        label = f"Image {start + 1} of {len(seeds)}"
        pipeline.set_progress_bar_config(desc=label, **bar_options)
        batch_seeds = range(seeds[start], seeds[start] + shape[0])
        batch = generation.run_pipeline(pipeline, batch_seeds, arguments)[generation.IMAGES]
        if not np.isfinite(batch).all():
            remedy = "Run 'export-model validate' on this provider."
            raise ExportError("The image has NaN, and would be black.", remedy)
        images += list(batch[: len(seeds) - start])
        if not grid:
            for file, image in zip(files[start:], images[start:], strict=False):
                _save(image, file)
    if grid:
        _save(_grid(images), output)
    return files


def _default_size(folder: Path, validated_shape: list[int]) -> dict[str, int]:
    """Return the validated size, unless that was reduced, as it is for a recorded denoiser."""
    recording = Recording.read(folder)
    if recording.configs.keys() & generation.DENOISERS:
        return recording.size
    return {"height": validated_shape[-3], "width": validated_shape[-2]}


def _grid(images: list[np.ndarray]) -> np.ndarray:
    columns = math.ceil(math.sqrt(len(images)))
    cells = images + [np.ones_like(images[0])] * (-len(images) % columns)
    rows = [np.concatenate(cells[i : i + columns], -2) for i in range(0, len(cells), columns)]
    return np.concatenate(rows, -3)


def _save(image: np.ndarray, path: Path) -> None:
    first, *rest = map(generation.to_image, image if image.ndim == 4 else [image])
    animation = {"append_images": rest, "duration": 1000 // _FRAMES_PER_SECOND, "loop": 0}
    with replacing(path) as partial:
        first.save(partial, path.suffix[1:], **animation if rest else {})
