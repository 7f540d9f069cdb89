"""The images and speech in samples."""

from __future__ import annotations

import numpy as np

from export_model.data.corpus import read_pixels
from export_model.data.synthetic import SampleContext


def images(context: SampleContext, *dims: int | str) -> np.ndarray:
    """Return NCHW images in [-1, 1]: the corpus's, or soft shading with hard edges and clipping."""
    batch, channels, height, width = context.shape(*dims)
    if not batch * channels * height * width:
        return np.zeros((batch, channels, height, width), np.float32)
    if context.corpus.images and channels in (1, 3):
        order = np.resize(context.rng.permutation(len(context.corpus.images)), batch)
        paths = [context.corpus.images[index] for index in order.tolist()]
        return np.stack([read_pixels(path, channels, height, width) for path in paths])
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))

    def field(depth: int, slope: float) -> np.ndarray:
        spectrum = np.fft.rfft2(context.rng.standard_normal((batch, depth, height, width)))
        falloff = (frequency + 1 / max(height, width)) ** slope
        plane = np.fft.irfft2(spectrum / falloff, (height, width))
        return plane / np.sqrt(np.mean(plane**2, axis=(1, 2, 3), keepdims=True))

    image = 0.35 * field(1, 1.3) + 0.25 * field(channels, 2) + 0.3 * np.sign(field(1, 2.5))
    return image.clip(-1, 1).astype(np.float32)


def speech(context: SampleContext, length: int, rate: int) -> np.ndarray:
    """Return waveforms of [batch, length]: voiced syllables with pauses, over faint noise."""
    time = np.arange(length) / rate
    pitch = context.rng.uniform(90, 240, (context.sizes["batch"], 1)) * (1 + 0.1 * np.sin(5 * time))
    phase = 2 * np.pi * np.cumsum(pitch, axis=1) / rate
    voice = sum(context.rng.uniform(0.2, 1) * np.sin(k * phase) / k for k in range(1, 24))
    syllables = np.sin(2 * np.pi * 3 * time).clip(0)
    return (0.2 * voice * syllables + 0.003 * context.normal("batch", length)).astype(np.float32)
