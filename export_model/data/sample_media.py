"""The images and speech in samples: the user's own, or variations of the package's recordings.

A model's rounding errors depend on what it recognizes, so only real ones predict its accuracy.
"""

from __future__ import annotations

import itertools

import numpy as np

from export_model.data import recordings
from export_model.data.corpus import read_pixels, read_waveform
from export_model.data.synthetic import SampleContext

_SMALLEST_SIDE = 16
_LARGEST_ASPECT_RATIO = 16
_LARGEST_ZOOM = 2
_LOW_CONTRAST = 0.3
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)[:, None, None]
_PAUSE_SECONDS = 0.2


def images(context: SampleContext, *dims: int | str) -> np.ndarray:
    """Return NCHW images in [-1, 1]: the corpus's, or else the package's photographs.

    A quarter of the photographs are in gray, and a third have low contrast. One synthetic image
    takes its turn among them, since models also get drawings and renders. A shape that no
    photograph has, such as that of latents, gets only synthetic ones.
    """
    shape = batch, channels, height, width = context.shape(*dims)
    if 0 in shape:
        return np.zeros(shape, np.float32)
    if context.corpus.images and channels in (1, 3):
        order = np.resize(context.rng.permutation(len(context.corpus.images)), batch)
        paths = [context.corpus.images[index] for index in order.tolist()]
        return np.stack([read_pixels(path, channels, height, width) for path in paths])
    smallest = max(_SMALLEST_SIDE, max(height, width) / _LARGEST_ASPECT_RATIO)
    if channels not in (1, 3) or min(height, width) < smallest:
        return _synthetic_images(context.rng, *shape)
    paths = recordings.paths("images", context.split)
    result = np.empty(shape, np.float32)
    for row, turn in enumerate(_turns(context, batch)):
        choice = turn % (len(paths) + 1)
        if choice == len(paths):
            result[row] = _synthetic_images(context.rng, 1, channels, height, width)[0]
        else:
            pixels = _random_crop(context.rng, recordings.read_image(paths[choice]), height, width)
            if channels == 1 or turn % 4 == 0:
                pixels = (_LUMA * pixels).sum(0, keepdims=True)
            if turn % 3 == 0:  # haze or dim light, which costs a quantized ResNet about 4 dB
                level = context.rng.uniform(0, 1) * pixels.mean()
                pixels = level + _LOW_CONTRAST * (pixels - level)
            result[row] = pixels.round() / 127.5 - 1
    return result


def _turns(context: SampleContext, batch: int) -> range:
    """Number a sample's items, so that consecutive samples go through the recordings in turn.

    They are not drawn at random, because the worst decides, and chance would leave a third out.
    """
    return range(context.index * batch, (context.index + 1) * batch)


def _random_crop(
    rng: np.random.Generator, image: np.ndarray, height: int, width: int
) -> np.ndarray:
    """Return a part of an image, scaled to that size and flipped at random.

    A large size is filled with mirror images, because enlarging further would leave no fine detail.
    """
    whole = min(image.shape[1] / height, image.shape[2] / width)
    step = max(whole * rng.uniform(0.5, 1), 1 / _LARGEST_ZOOM)
    rows = _resampling_matrix(rng, image.shape[1], height, step)
    columns = _resampling_matrix(rng, image.shape[2], width, step)[:: rng.choice([1, -1])]
    return np.asarray(rows @ image.astype(np.float32) @ columns.T)


def _resampling_matrix(rng: np.random.Generator, old: int, new: int, step: float) -> np.ndarray:
    """Return antialiased bilinear weights of [new, old], for points that are `step` apart."""
    points = rng.uniform(0, abs(old - new * step)) + (np.arange(new) + 0.5) * step
    mirrored = old - np.abs(points % (2 * old) - old)
    weights = (1 - np.abs(mirrored[:, None] - np.arange(old) - 0.5) / max(step, 1)).clip(0)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _synthetic_images(
    rng: np.random.Generator, batch: int, channels: int, height: int, width: int
) -> np.ndarray:
    """Return soft shading with hard edges and clipping."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))

    def field(depth: int, slope: float) -> np.ndarray:
        spectrum = np.fft.rfft2(rng.standard_normal((batch, depth, height, width)))
        falloff = (frequency + 1 / max(height, width)) ** slope
        plane = np.fft.irfft2(spectrum / falloff, (height, width))
        return plane / np.sqrt(np.mean(plane**2, axis=(1, 2, 3), keepdims=True))

    image = 0.35 * field(1, 1.3) + 0.25 * field(channels, 2) + 0.3 * np.sign(field(1, 2.5))
    return image.clip(-1, 1).astype(np.float32)


def speech(context: SampleContext, *dims: int | str, rate: int) -> np.ndarray:
    """Return waveforms of [batch, length] in [-1, 1], from the corpus's clips or the package's.

    Each is a part of one clip, or that clip followed by others. The package's clips get varied
    gains and faint noise.
    """
    shape = batch, length = context.shape(*dims)
    own, rng = list(context.corpus.sounds), context.rng
    paths = own or recordings.paths("speech", context.split)
    read = read_waveform if own else recordings.read_speech
    result = np.zeros(shape, np.float32) if own else 1e-4 * context.normal(*shape)
    for row, turn in enumerate(_turns(context, batch)):
        first = turn % len(paths)
        start, position = int(rng.integers(max(len(read(paths[first], rate)) - length, 0) + 1)), 0
        for path in itertools.cycle(paths[first:] + paths[:first]):
            part = read(path, rate)[start : start + length - position]
            gain = 1 if own else 10 ** rng.uniform(-1.2, 0)
            result[row, position : position + len(part)] += gain * part
            start, position = 0, position + len(part) + round(_PAUSE_SECONDS * rate)
            if position >= length:
                break
    return result.clip(-1, 1)
