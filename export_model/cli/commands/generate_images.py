"""`generate`: images and videos from an exported pipeline."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from export_model.cli.commands.run import replacing
from export_model.data.media import read_image
from export_model.errors import ExportError, InputError
from export_model.folder.reports import read_report
from export_model.inference.diffusers import call_arguments, generation, loading
from export_model.inference.diffusers.signatures import Recording
from export_model.shapes.limits import check_axes

_FRAMES_A_SECOND = 16


def generate(
    folder: Path,
    output: Path,
    provider: str | None,
    seeds: range,
    grid: bool,
    given: Mapping[str, Any],
    bar: IO[str],
) -> list[Path]:
    """`given` holds the options that the user set, most of them under the pipeline's own names."""
    report = read_report(folder)
    checked = report.natural_shapes.get("images", [])
    if checked and (len(checked) < 4 or checked[-1] > 4):
        raise InputError(f"{folder} makes no images.", "Use export_model.load_pipeline().")
    endings = (".png", ".gif", ".webp") if len(checked) == 5 else (".png",)
    if output.suffix.lower() not in endings or output.is_dir():
        kinds = " or ".join(ending[1:].upper() for ending in endings)
        raise InputError(f"The output {output} is not a {kinds} file.", "End -o with .png.")
    check_axes({name: given[name] for name in ("height", "width") if given.get(name)})
    options = {name: read_image(x) if isinstance(x, Path) else x for name, x in given.items()}
    pipeline = loading.load_pipeline(folder, provider)
    pipeline, arguments = call_arguments.call_for(pipeline, options, _usual_size(folder, checked))
    batch = checked[0]
    single = len(seeds) == 1 or grid
    files = (
        [output]
        if single
        else [output.with_stem(f"{output.stem}-{n + 1}") for n in range(len(seeds))]
    )
    pictures: list[np.ndarray] = []
    for start in range(0, len(seeds), batch):
        label = f"Image {start + 1} of {len(seeds)}"
        pipeline.set_progress_bar_config(
            file=bar, desc=label, leave=False, mininterval=0.1 if bar.isatty() else 10
        )
        drawn = generation.draw(
            pipeline, [seeds[start] + offset for offset in range(batch)], arguments
        )
        if not np.isfinite(drawn).all():
            raise ExportError(
                "The image has NaN, and would be black.",
                "Run 'export-model validate' on this provider.",
            )
        pictures += list(drawn[: len(seeds) - start])
        if not grid:
            for file, picture in zip(files[start:], pictures[start:], strict=False):
                _save(picture, file)
    if grid:
        _save(_grid(pictures), output)
    return files


def _usual_size(folder: Path, checked: list[int]) -> dict[str, int]:
    """A recorded denoiser is checked at a modest size, which is no default."""
    recording = Recording.read(folder)
    if recording is not None and recording.configs.keys() & generation.DENOISERS:
        return recording.size
    return {"height": checked[-3], "width": checked[-2]}


def _grid(pictures: list[np.ndarray]) -> np.ndarray:
    across = math.ceil(math.sqrt(len(pictures)))
    cells = pictures + [np.ones_like(pictures[0])] * (-len(pictures) % across)
    rows = [np.concatenate(cells[i : i + across], -2) for i in range(0, len(cells), across)]
    return np.concatenate(rows, -3)


def _save(picture: np.ndarray, path: Path) -> None:
    first, *rest = map(generation.to_image, picture if picture.ndim == 4 else [picture])
    motion = {"append_images": rest, "duration": 1000 // _FRAMES_A_SECOND, "loop": 0}
    with replacing(path) as partial:
        first.save(partial, path.suffix[1:], **motion if rest else {})
