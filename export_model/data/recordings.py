"""The photographs and speech that come with the package. `recorded/CREDITS.md` lists them.

numpy alone decodes them, so `optimize` draws the same samples with or without Pillow and soundfile.
An image is stored as JPEG does it, in quantized 8x8 DCT blocks of YCbCr, and a clip in 8-bit
mu-law. `tools/recordings.py` writes and shows the files.
"""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from export_model.data.corpus import Split

FOLDER = Path(__file__).with_name("recorded")
SAMPLING_RATE = 16000

_FREQUENCY = np.arange(8)[:, None]
_DCT = np.cos((np.arange(8) + 0.5) * _FREQUENCY * np.pi / 8) / np.where(_FREQUENCY, 2, 8**0.5)
_DCT_STEPS = np.multiply.outer([1, 1.5, 1.5], 9 + 1.5 * (_FREQUENCY + _FREQUENCY.T))
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
_MU = 255


def paths(kind: str, split: Split) -> list[Path]:
    """List the "images" or the "speech" of one split."""
    return sorted((FOLDER / kind / split.name.lower()).glob("*.npz"), key=lambda path: path.name)


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Store RGB bytes of [3, height, width]. Both sides must be multiples of 8."""
    blocks = (pixels - 128.0).reshape(3, -1, 8, pixels.shape[2] // 8, 8)
    dct = np.einsum("kc,uy,vx,ciyjx->kuvij", _TO_YCBCR, _DCT, _DCT, blocks, optimize=True)
    np.savez_compressed(path, dct=(dct / _DCT_STEPS[..., None, None]).round().astype(np.int8))


@functools.cache
def read_image(path: Path) -> np.ndarray:
    """Return RGB bytes of [3, height, width]."""
    with np.load(path) as file:
        dct = file["dct"] * _DCT_STEPS[..., None, None]
    to_rgb = np.linalg.inv(_TO_YCBCR)
    blocks = np.einsum("ck,uy,vx,kuvij->ciyjx", to_rgb, _DCT, _DCT, dct, optimize=True)
    return (blocks + 128).round().clip(0, 255).astype(np.uint8).reshape(3, 8 * dct.shape[3], -1)


def write_speech(path: Path, waveform: np.ndarray) -> None:
    """Store a mono waveform at `SAMPLING_RATE`, with its peak scaled to 1."""
    magnitude = np.log1p(_MU * np.abs(waveform) / np.abs(waveform).max()) / np.log1p(_MU)
    np.savez_compressed(path, mu_law=(127 * np.sign(waveform) * magnitude).round().astype(np.int8))


@functools.cache
def read_speech(path: Path, rate: int) -> np.ndarray:
    """Return a waveform with a peak of about 1, resampled to `rate`."""
    with np.load(path) as file:
        values = file["mu_law"] / 127
    waveform = np.sign(values) * np.expm1(np.abs(values) * np.log1p(_MU)) / _MU
    length = max(1, round(len(waveform) * rate / SAMPLING_RATE))
    return np.fft.irfft(np.fft.rfft(waveform, norm="forward"), length, norm="forward")
