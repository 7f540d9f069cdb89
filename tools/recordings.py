"""Add to the package's photographs and speech, or convert them all to PNG and WAV.

python tools/recordings.py add {images,speech} {calibration,tuning,test} FILE...
python tools/recordings.py show FOLDER

Credit each new file in export_model/data/recorded/CREDITS.md.
"""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

from export_model.data import media, recordings
from export_model.data.corpus import Split

_SHORTER_SIDE, _LONGER_SIDE = 320, 448


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("kind", type=click.Choice(["images", "speech"]))
@click.argument("split", type=click.Choice([split.name.lower() for split in Split]))
@click.argument("files", nargs=-1, type=Path)
def add(kind: str, split: str, files: tuple[Path, ...]) -> None:
    for file in files:
        path = recordings.FOLDER / kind / split / f"{file.stem}.npz"
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "speech":
            sound, rate = media.read_sound(file)
            recordings.write_speech(path, soxr.resample(sound, rate, recordings.SAMPLING_RATE))
        else:
            image = media.read_image(file)
            scale = min(1, _SHORTER_SIDE / min(image.size))
            width, height = (min(round(scale * x), _LONGER_SIDE) // 8 * 8 for x in image.size)
            image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
            recordings.write_image(path, np.asarray(image).transpose(2, 0, 1))


@main.command()
@click.argument("folder", type=Path)
def show(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rate = recordings.SAMPLING_RATE
    for split in Split:
        for path in recordings.paths("images", split):
            pixels = recordings.read_image(path).transpose(1, 2, 0)
            Image.fromarray(pixels).save(folder / f"{path.stem}.png")
        for path in recordings.paths("speech", split):
            soundfile.write(folder / f"{path.stem}.wav", recordings.read_speech(path, rate), rate)


if __name__ == "__main__":
    main()
