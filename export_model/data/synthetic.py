"""Samples that resemble real use. Uniform noise would miss the ranges that fp16 must hold."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import TypeVar

import numpy as np

from export_model.data.corpus import NO_CORPUS, Corpus, Split, read_pixels
from export_model.shapes.limits import check_values

_T = TypeVar("_T")
_CALIBRATION = (
    "The committee will publish its findings on Tuesday, after three months of hearings.",
    "translate English to German: The house is wonderful, but the garden needs work.",
    "a photograph of an astronaut riding a horse, highly detailed, 8k",
    "Why?",
    "summarize: Researchers found that 42% of the 1,318 samples contained traces of lead, "
    "far more than in 2019, and called for new limits on old water pipes.",
    "I can't believe how bad this film was!!! Two hours of my life, gone.",
    "def mean(values): return sum(values) / len(values)",
    "Bonjour, où se trouve la gare la plus proche ?",
)
_HELD_OUT = (
    "She opened the window, and the smell of rain came in from the fields.",
    "Answer the following question: what is the boiling point of water at sea level?",
    "an oil painting of a lighthouse in a storm, dramatic light",
    "Thanks a lot.",
    "Shares fell 3.5% on Friday, after the company cut its forecast for the second time this "
    "year and said that its chief executive would step down in March.",
    "This is by far the best little restaurant in town.",
    "The plot is thin, and the acting is worse.",
    "Who wrote the first computer program?",
    "Trains to Leeds will not run on Sunday, while the bridge is repaired.",
    "I expected little, and came away delighted.",
    "Mix the flour with 250 g of cold butter, then rest the dough for an hour.",
    "No.",
    "a watercolor sketch of two cats asleep on a windowsill",
    "The patient reported mild headaches, but no fever or nausea.",
    "Das Wetter ist heute leider viel zu kalt für einen Spaziergang.",
    "It is neither as clever nor as funny as it thinks it is.",
    "Error 404: the page that you asked for has moved.",
    "In 1969, two astronauts spent less than a day on the Moon.",
)


@dataclass
class SampleContext:
    """The circumstances of one sample."""

    sizes: Mapping[str, int]
    rng: np.random.Generator
    noise_level: float
    """How much of a diffusion sample is noise: 1 at the first step, 0 at the last."""
    held_out: bool
    """Whether the sample is for validation, and so must differ from those for calibration."""
    corpus: Corpus = NO_CORPUS
    """What to draw from, in place of the few sentences here and of made-up images."""
    may_generate: bool = False
    """Whether a language model may write the text itself, where the material is too short."""

    def shape(self, *dims: int | str) -> tuple[int, ...]:
        shape = tuple(self.sizes[dim] if isinstance(dim, str) else dim for dim in dims)
        check_values([shape], "An input of this size")
        return shape

    def normal(self, *dims: int | str) -> np.ndarray:
        return self.rng.standard_normal(self.shape(*dims), dtype=np.float32)


def corpus_for(split: Split, own: Corpus, seed: int) -> Corpus:
    """The user's share for calibrating or steering. Without sentences, passages of any length."""
    own = own.share(split)
    if own.texts:
        return own
    lines = resources.files(__package__).joinpath("passages.txt").read_text("utf-8").splitlines()
    pool, rng = lines[split::2], np.random.default_rng(seed)
    counts = (1, 1, 2, 3, 6, len(pool), len(pool), len(pool))
    return replace(own, texts=[" ".join(rng.permutation(pool)[:count]) for count in counts])


def paragraphs_for(split: Split, own: Corpus, seed: int = 0) -> Corpus:
    """Like `corpus_for`, for a decoder: it predicts a repeated sentence far too easily."""
    own = own.share(split)
    lines = resources.files(__package__).joinpath("paragraphs.txt").read_text("utf-8").splitlines()
    return replace(own, texts=own.texts or lines[split :: len(Split)])


def running_texts(draw: SampleContext, words: int) -> list[str]:
    """One for each item of the batch. They share no passage for as long as the material lasts."""
    split = Split.TEST if draw.held_out else Split.CALIBRATION
    pool = draw.corpus.texts or paragraphs_for(split, NO_CORPUS).texts
    order, batch = draw.rng.permutation(len(pool)), draw.sizes["batch"]
    texts = []
    for row in range(batch):
        found: list[str] = []
        for index in itertools.cycle(np.roll(order, -(row * len(pool) // batch))):
            found += pool[index].split()
            if len(found) >= words:
                break
        texts.append(" ".join(found))
    return texts


def _picked(draw: SampleContext, pool: Sequence[_T], count: int) -> list[_T]:
    return [pool[index] for index in np.resize(draw.rng.permutation(len(pool)), count).tolist()]


def sentences(draw: SampleContext) -> list[str]:
    """One text for each item of the batch. Where there are several, their lengths differ."""
    if draw.corpus.texts:
        return _picked(draw, draw.corpus.texts, draw.sizes["batch"])
    pool = _HELD_OUT if draw.held_out else _CALIBRATION
    texts = [pool[index] for index in draw.rng.permutation(len(pool))]
    return [
        texts[row % len(pool)] if row else " ".join(texts[:3]) for row in range(draw.sizes["batch"])
    ]


def prose(draw: SampleContext, words: int) -> str:
    """Running text of at least that many words."""
    pool = draw.corpus.texts or (_HELD_OUT if draw.held_out else _CALIBRATION)
    found: list[str] = []
    while len(found) < words:
        for index in draw.rng.permutation(len(pool))[:words]:
            found += pool[index].split() if len(found) < words else []
    return " ".join(found)


def images(draw: SampleContext, *dims: int | str) -> np.ndarray:
    """[batch, channels, height, width] in [-1, 1]: soft shading, hard edges and saturated parts."""
    batch, channels, height, width = draw.shape(*dims)
    if not batch * channels * height * width:
        return np.zeros((batch, channels, height, width), np.float32)
    if draw.corpus.images and channels in (1, 3):
        paths = _picked(draw, draw.corpus.images, batch)
        return np.stack([read_pixels(path, channels, height, width) for path in paths])
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))

    def field(depth: int, slope: float) -> np.ndarray:
        spectrum = np.fft.rfft2(draw.rng.standard_normal((batch, depth, height, width)))
        plane = np.fft.irfft2(
            spectrum / (frequency + 1 / max(height, width)) ** slope, (height, width)
        )
        return plane / np.sqrt(np.mean(plane**2, axis=(1, 2, 3), keepdims=True))

    picture = 0.35 * field(1, 1.3) + 0.25 * field(channels, 2) + 0.3 * np.sign(field(1, 2.5))
    return picture.clip(-1, 1).astype(np.float32)


def noised(draw: SampleContext, clean: np.ndarray) -> np.ndarray:
    """`clean` with the noise that DDPM's linear schedule has added by this step."""
    signal = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[round(999 * draw.noise_level)]
    return (signal**0.5 * clean + (1 - signal) ** 0.5 * draw.normal(*clean.shape)).astype(
        np.float32
    )


def timestep(draw: SampleContext) -> np.ndarray:
    return np.array([999 * draw.noise_level], np.float32)


def text_states(draw: SampleContext, width: int) -> np.ndarray:
    """Like a text encoder's output: near unit size, but large in some first-token channels."""
    states = draw.normal("batch", "sequence", width)
    states[:, 0, :: max(width // 2, 1)] = 30
    return states


def speech(draw: SampleContext, length: int, rate: int) -> np.ndarray:
    """[batch, length]: voiced syllables with pauses, over faint noise."""
    time = np.arange(length) / rate
    pitch = draw.rng.uniform(90, 240, (draw.sizes["batch"], 1)) * (1 + 0.1 * np.sin(5 * time))
    phase = 2 * np.pi * np.cumsum(pitch, axis=1) / rate
    voice = sum(draw.rng.uniform(0.2, 1) * np.sin(k * phase) / k for k in range(1, 24))
    syllables = np.sin(2 * np.pi * 3 * time).clip(0)
    return (0.2 * voice * syllables + 0.003 * draw.normal("batch", length)).astype(np.float32)
