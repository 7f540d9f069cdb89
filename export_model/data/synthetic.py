"""Synthetic data that resembles real inputs. White noise would miss their ranges."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import TypeVar

import numpy as np

from export_model.data import builtin_texts
from export_model.data.corpus import NO_CORPUS, Corpus, Split, TextOrPair
from export_model.shapes.limits import check_element_count

_T = TypeVar("_T")
_QUERY_WORDS, _QUERY_CHARACTERS = 6, 48
_CALIBRATION_SENTENCES = (
    "The committee will publish its findings on Tuesday, after three months of hearings.",
    "translate English to German: The house is wonderful, but the garden needs work.",
    "a photograph of an astronaut riding a horse, highly detailed, 8k",
    "Why?",
    "summarize: Researchers found that 42% of the 1,318 samples contained traces of lead, "
    "far more than in 2019, and called for new limits on old water pipes.",
    "I can't believe how bad this film was!!! Two hours of my life, gone.",
    "def mean(values): return sum(values) / len(values)",
    "Bonjour, où se trouve la gare la plus proche ?",
    "Завтра в городе ожидается сильный снег, и школы будут закрыты.",
    "这家餐厅的菜很好吃但是等位的时间太长了。",
    "El informe se publicará mañana, según fuentes del ministerio.",
)
_TEST_SENTENCES = (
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
    "Le colis est arrivé en retard, et la boîte était abîmée.",
    "Спасибо, всё работает, но инструкция написана непонятно.",
    "去火车站可以坐三路公交车。",
    "会議は来週の水曜日に延期になりました。",
    "const names = users.filter((user) => user.active).map((user) => user.name);",
)


@dataclass
class SampleContext:
    """What a function is given to make the inputs of one sample."""

    sizes: Mapping[str, int]
    """The size of each named axis, such as "batch"."""
    rng: np.random.Generator
    noise_level: float
    """How much of a diffusion sample is noise: 1 at the first step, 0 at the last."""
    split: Split
    """What the sample is for. No two splits share a built-in text, image or clip."""
    corpus: Corpus = NO_CORPUS
    """The texts, images and sounds to use, in place of the built-in ones."""
    token_rows: Sequence[Sequence[int]] = ()
    """For a decoder, the tokens to use in place of any text. Shorter rows are left-padded."""
    index: int = 0
    """Samples with consecutive indexes get different built-in images and clips."""

    @property
    def held_out(self) -> bool:
        return self.split == Split.TEST

    def shape(self, *dims: int | str) -> tuple[int, ...]:
        """Return a shape, in which each name is replaced with that axis's size."""
        shape = tuple(self.sizes[dim] if isinstance(dim, str) else dim for dim in dims)
        check_element_count([shape], "An input of this size")
        return shape

    def normal(self, *dims: int | str) -> np.ndarray:
        """Return standard normal float32 values of that shape."""
        return self.rng.standard_normal(self.shape(*dims), dtype=np.float32)


def corpus_for(split: Split, corpus: Corpus, seed: int) -> Corpus:
    """Return a split of the user's corpus. If it has no texts, add passages of several lengths."""
    corpus = corpus.for_split(split)
    if corpus.texts:
        return corpus
    lines = resources.files(__package__).joinpath("passages.txt").read_text("utf-8").splitlines()
    pool, rng = lines[split::2], np.random.default_rng(seed)
    counts = (1, 1, 2, 3, 6, len(pool), len(pool), len(pool))
    return replace(corpus, entries=[" ".join(rng.permutation(pool)[:count]) for count in counts])


def paragraphs_for(split: Split, corpus: Corpus, seed: int = 0) -> Corpus:
    """Like `corpus_for`, with paragraphs: a decoder predicts repeated sentences too easily."""
    corpus = corpus.for_split(split)
    return replace(corpus, entries=corpus.texts or builtin_texts.all_passages(split))


def long_texts(context: SampleContext, words: int) -> list[str]:
    """Return a long text for each item of the batch. They overlap only if the corpus is short."""
    pool = context.corpus.texts or builtin_texts.all_passages(context.split)
    order, batch = context.rng.permutation(len(pool)), context.sizes["batch"]
    texts = []
    for row in range(batch):
        text: list[str] = []
        count = 0
        for index in itertools.cycle(np.roll(order, -(row * len(pool) // batch))):
            text.append(pool[index])
            count += len(pool[index].split())
            if count >= words:
                break
        texts.append(" ".join(text))
    return texts


def _pick(context: SampleContext, pool: Sequence[_T], count: int) -> list[_T]:
    return [pool[index] for index in np.resize(context.rng.permutation(len(pool)), count).tolist()]


def sentences(context: SampleContext) -> list[str]:
    """Return a text for each item of the batch. Their lengths differ, so that some are padded."""
    if context.corpus.texts:
        return _pick(context, context.corpus.texts, context.sizes["batch"])
    pool = _TEST_SENTENCES if context.held_out else _CALIBRATION_SENTENCES
    texts = [pool[index] for index in context.rng.permutation(len(pool))]
    rows = range(context.sizes["batch"])
    return [texts[row % len(pool)] if row else " ".join(texts[:3]) for row in rows]


def sentence_pairs(context: SampleContext) -> list[TextOrPair]:
    """Return the user's entries if they have pairs, or else a short query and a text for each item.

    Every other query is the start of its own text, so a reranker gives both high and low scores.
    """
    if context.corpus.has_pairs:
        return _pick(context, context.corpus.entries, context.sizes["batch"])
    pairs: list[TextOrPair] = []
    texts = zip(sentences(context), sentences(context), strict=True)
    for row, (text, other) in enumerate(texts, context.index):
        query = other if row % 2 else text
        pairs.append((" ".join(query.split()[:_QUERY_WORDS])[:_QUERY_CHARACTERS], text))
    return pairs


def long_text(context: SampleContext, words: int) -> str:
    """Return a text of at least that many words."""
    pool = context.corpus.texts or (_TEST_SENTENCES if context.held_out else _CALIBRATION_SENTENCES)
    text: list[str] = []
    while len(text) < words:
        for index in context.rng.permutation(len(pool))[:words]:
            if len(text) < words:
                text += pool[index].split()
    return " ".join(text)


def add_diffusion_noise(context: SampleContext, clean: np.ndarray) -> np.ndarray:
    """Add the noise that DDPM's linear schedule has at the context's `noise_level`."""
    signal = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[round(999 * context.noise_level)]
    noise = context.normal(*clean.shape)
    return (signal**0.5 * clean + (1 - signal) ** 0.5 * noise).astype(np.float32)


def timestep(context: SampleContext) -> np.ndarray:
    return np.array([999 * context.noise_level], np.float32)


def text_states(context: SampleContext, width: int) -> np.ndarray:
    """Imitate a text encoder's output: unit variance, with outliers in the first token."""
    states = context.normal("batch", "sequence", width)
    states[:, 0, :: max(width // 2, 1)] = 30
    return states
