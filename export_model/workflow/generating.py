"""`generate`: PNG files from an exported pipeline."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from export_model.errors import ExportError, InputError
from export_model.folder.reports import read_report
from export_model.options import flag_of
from export_model.pipelines import drawing, onnx_backend
from export_model.samples.limits import check_axes
from export_model.samples.media import read_image
from export_model.workflow.running import replacing


def generate(
    folder: Path,
    output: Path,
    provider: str | None,
    seeds: range,
    grid: bool,
    given: Mapping[str, Any],
    bar: IO[str],
) -> list[Path]:
    """`given` holds the pipeline's own keyword arguments, with None for those left to it."""
    if output.suffix.lower() != ".png" or output.is_dir():
        raise InputError(f"The output {output} is not a PNG file.", "End -o with .png.")
    check_axes({name: given[name] for name in ("height", "width") if given.get(name)})
    arguments = {
        name: read_image(x) if isinstance(x, Path) else x
        for name, x in given.items()
        if x is not None
    }
    pipeline = _pipeline_for(onnx_backend.load_pipeline(folder, provider), arguments)
    batch, height, width, _ = read_report(folder).natural_shapes["images"]
    _complete(pipeline, arguments, {"height": height, "width": width})
    single = len(seeds) == 1 or grid
    files = (
        [output]
        if single
        else [output.with_stem(f"{output.stem}-{n + 1}") for n in range(len(seeds))]
    )
    pictures: list[np.ndarray] = []
    for start in range(0, len(seeds), batch):
        label = f"Picture {start + 1} of {len(seeds)}"
        pipeline.set_progress_bar_config(
            file=bar, desc=label, leave=False, mininterval=0.1 if bar.isatty() else 10
        )
        drawn = drawing.draw(
            pipeline, [seeds[start] + offset for offset in range(batch)], arguments
        )
        if not np.isfinite(drawn).all():
            raise ExportError(
                "The picture has NaN, and would be black.",
                "Run 'export-model validate' on this provider.",
            )
        pictures += list(drawn[: len(seeds) - start])
        if not grid:
            for file, picture in zip(files[start:], pictures[start:], strict=False):
                _save(picture, file)
    if grid:
        _save(_grid(pictures), output)
    return files


def _grid(pictures: list[np.ndarray]) -> np.ndarray:
    across = math.ceil(math.sqrt(len(pictures)))
    cells = pictures + [np.ones_like(pictures[0])] * (-len(pictures) % across)
    return np.vstack([np.hstack(cells[i : i + across]) for i in range(0, len(cells), across)])


def _pipeline_for(pipeline: Any, arguments: dict[str, Any]) -> Any:
    """The sibling for the task that the given images imply."""
    controlled = "control_image" in arguments
    if controlled and "controlnet" not in pipeline.components:
        raise InputError(
            "This pipeline has no ControlNet for --control-image.",
            "Export it again with --controlnet.",
        )
    if "mask_image" in arguments and "image" not in arguments:
        raise InputError("--mask needs a picture to paint in.", "Add --image.")
    task = "text-to-image"
    if "image" in arguments:
        task = "inpainting" if "mask_image" in arguments else "image-to-image"
    if "controlnet" in pipeline.components:
        pipeline = onnx_backend.for_task(
            pipeline, task, controlnet=pipeline.controlnet if controlled else None
        )
    elif task != "text-to-image" or "image" in drawing.accepted(pipeline):
        pipeline = onnx_backend.for_task(pipeline, task)
    if controlled and "control_image" not in drawing.accepted(pipeline):
        arguments["image"] = arguments.pop("control_image")
    return pipeline


def _complete(pipeline: Any, arguments: dict[str, Any], natural: dict[str, int]) -> None:
    takes = drawing.accepted(pipeline)
    if "height" in arguments and "height" not in takes and "image" in arguments:
        arguments["image"] = arguments["image"].resize(
            (arguments.pop("width"), arguments.pop("height"))
        )
    elif "height" not in takes and all(
        arguments.get(name) == size for name, size in natural.items()
    ):
        del arguments["height"], arguments["width"]
    for name in arguments.keys() - takes:
        flag = flag_of(name)
        raise InputError(
            f"{type(pipeline).__name__} does not take {flag} here.", f"Leave {flag} out."
        )
    if "prompt" in takes and "prompt" not in arguments:
        raise InputError(f"{type(pipeline).__name__} needs a prompt.", "Add --prompt TEXT.")
    if "height" in takes and "height" not in arguments:
        image = arguments.get("image")
        arguments |= (
            natural
            if image is None
            else {"height": image.height // 16 * 16, "width": image.width // 16 * 16}
        )
    if "negative_prompt" in arguments and "true_cfg_scale" in takes:
        raise InputError(
            f"{type(pipeline).__name__} would ignore --negative-prompt.", "Leave it out."
        )
    if "prompt" not in takes:
        arguments.setdefault("num_inference_steps", 100)  # DDPM's own default is 1,000


def _save(picture: np.ndarray, path: Path) -> None:
    with replacing(path) as partial:
        drawing.to_image(picture).save(partial, "PNG")
