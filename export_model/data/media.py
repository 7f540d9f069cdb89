"""Reading an image or a sound file that the user gives."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from export_model.errors import InputError, first_line

_LONGEST_SOUND_HOURS = 3
_UNKNOWN_LENGTH = 2**63 - 1
_LARGEST_TRAILER = 2048
"""The bytes that tags may take after a sound."""
_NEARLY_WHITE = 224


def read_image(path: Path, mode: str = "RGB") -> Image.Image:
    """Read an image in 8 bits, turned upright, with a background behind any transparency."""
    try:
        with Image.open(path) as file:
            image = _in_8_bits(ImageOps.exif_transpose(file))
        return _on_a_background(image).convert(mode)
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise InputError(
            f"{path} cannot be read as an image: {first_line(error)}", "Give a PNG or JPEG file."
        ) from error


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale deeper values to 8 bits, where Pillow's `convert` would clip them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values are not between 0 and {white}.")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _on_a_background(image: Image.Image) -> Image.Image:
    """Put white behind any transparency, or black if the image is nearly white itself."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    gray, alpha = np.moveaxis(np.asarray(image.convert("LA"), np.float64), -1, 0)
    is_light = (gray * alpha).sum() > _NEARLY_WHITE * alpha.sum()
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(background, image)


def read_sound(path: Path) -> tuple[np.ndarray, int]:
    """Return a sound's waveform, mixed down to mono, and its sampling rate."""
    import soundfile

    remedy = "Give a WAV, FLAC, MP3 or Ogg file."
    if not path.is_file():
        raise InputError(f"There is no file {path}.", remedy)
    if path.suffix.lower() == ".raw":
        raise InputError(f"{path} has no header, so its rate and encoding are not known.", remedy)
    try:
        with path.open("rb") as data, soundfile.SoundFile(data) as file:
            if file.frames == _UNKNOWN_LENGTH:
                raise _wrong_header(path)
            if file.frames > 3600 * _LONGEST_SOUND_HOURS * file.samplerate:
                raise InputError(f"{path} is over {_LONGEST_SOUND_HOURS} hours long.", "Split it.")
            # Some encodings, such as GSM, cannot seek, and must be told how much to read.
            channels = file.read(file.frames, dtype="float32", always_2d=True)
            sound, rate = channels.mean(1), file.samplerate
            # libsndfile stops where the header says. For these formats, that can be an estimate.
            may_be_short = file.format in ("MP3", "OGG") or not file.frames
            if may_be_short and path.stat().st_size - data.tell() > _LARGEST_TRAILER:
                raise _wrong_header(path)
    except (soundfile.SoundFileError, OSError) as error:
        raise InputError(f"{path} cannot be read as a sound.", remedy) from error
    if len(sound) < rate / 20:
        raise InputError(
            f"{path} holds next to no sound.", "Give at least a twentieth of a second."
        )
    return sound, rate


def _wrong_header(path: Path) -> InputError:
    return InputError(
        f"The header of {path} does not give its whole length, as when a file was streamed or "
        "several were joined. Part of the sound would be lost.",
        "Convert it first, as with: ffmpeg -i FILE sound.wav",
    )


def read_resampled(path: Path, rate: int) -> np.ndarray:
    """Return a sound's waveform, in mono and at this sampling rate."""
    import soxr

    return soxr.resample(*read_sound(path), rate)
