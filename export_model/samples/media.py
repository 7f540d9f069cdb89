"""Reading a picture or a sound file that the user gives."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from export_model.errors import InputError, first_line

_LONGEST_SOUND_HOURS = 3


def read_image(path: Path, mode: str = "RGB") -> Image.Image:
    """Turned upright."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to 8
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert(mode)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as a picture: {first_line(error)}", "Give a PNG or JPEG file."
        ) from error


def read_sound(path: Path) -> tuple[np.ndarray, int]:
    """Its samples, with the channels mixed into one, and their rate."""
    import soundfile

    remedy = "Give a WAV, FLAC, MP3 or Ogg file."
    if not path.is_file():
        raise InputError(f"There is no file {path}.", remedy)
    try:
        with soundfile.SoundFile(path) as file:
            if file.frames > 3600 * _LONGEST_SOUND_HOURS * file.samplerate:
                raise InputError(f"{path} is over {_LONGEST_SOUND_HOURS} hours long.", "Split it.")
            sound, rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    except soundfile.SoundFileError as error:
        raise InputError(f"{path} cannot be read as a sound.", remedy) from error
    if len(sound) < rate / 20:
        raise InputError(
            f"{path} holds next to no sound.", "Give at least a twentieth of a second."
        )
    return sound, rate
