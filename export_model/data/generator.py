"""Generating samples for a model whose inputs are understood."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from export_model.data import synthetic
from export_model.data.corpus import NO_CORPUS, Corpus, Split
from export_model.data.items import Modality
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.expressions import Sizes

_MOST_CORPUS_SAMPLES = 8
"""How many samples each split gets from the user's corpus, besides the usual ones."""
_NOT_TAKEN = {
    Modality.TEXT: "no text, or has no tokenizer",
    Modality.IMAGE: "no gray or RGB images",
    Modality.SOUND: "no sound",
}

ImageChatSource = Callable[[Split, Corpus], Iterator[tuple[list[int], list[int]]]]
"""Yields, without end, the tokens of a prompt with an image and those of the model's reply."""


class Tokenizer(Protocol):
    """What is needed of a decoder's tokenizer, to make samples from the built-in texts."""

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text, with any that the model expects at its start."""

    def encode_chat(self, turns: Sequence[str], leave_open: bool = False) -> list[int]:
        """Return the tokens of a user's and an assistant's turns, which alternate.

        After a user's last turn comes the prompt for a reply. With `leave_open`, the assistant's
        last turn follows that prompt as it would while being generated.
        """

    def can_represent(self, text: str) -> bool:
        """Tell whether most of the text is left after encoding and decoding it."""


@dataclass(frozen=True)
class SampleGenerator:
    """Makes seeded samples at any sizes, from the user's corpus or from synthetic data."""

    draw: Callable[[SampleContext], Arrays]
    """Makes the inputs of one sample."""
    describe: Callable[[Sizes, Arrays], str]
    """Gives a sample's label, from its sizes and inputs."""
    typical_sizes: Sizes
    """The size of each axis that a caller leaves out."""
    corpus: Corpus = NO_CORPUS
    corpus_for: Callable[[Split, Corpus, int], Corpus] = synthetic.corpus_for
    """Chooses the texts and images of a calibration or tuning sample, given a seed."""
    tokenizer: Tokenizer | None = None
    """A decoder-only model's. With it, `draw` takes the context's `token_rows`."""
    image_chats: ImageChatSource | None = None
    """A vision-language model's. Its tokens can be among the `token_rows`."""

    def sample(
        self,
        sizes: Sizes,
        noise_level: float,
        seed: int,
        held_out: bool = True,
        corpus: Corpus = NO_CORPUS,
    ) -> Sample:
        """Make one sample, from synthetic data unless a `corpus` is given."""
        sizes = {**self.typical_sizes, **sizes}
        rng, split = np.random.default_rng(seed), Split.TEST if held_out else Split.CALIBRATION
        inputs = self.draw(SampleContext(sizes, rng, noise_level, split, corpus, index=seed))
        return Sample(self.describe(sizes, inputs), inputs, held_out)

    def test_sample(self, sizes: Sizes, seed: int) -> Sample:
        """Make a further sample of the test split, at a random noise level."""
        noise_level = float(np.random.default_rng(seed).uniform())
        return self.sample(sizes, noise_level, seed, corpus=self.corpus.for_split(Split.TEST))

    def search_inputs(self, split: Split, sizes: Sizes, seed: int, noise_level: float) -> Arrays:
        """Make the inputs of a further calibration or tuning sample."""
        sizes, rng = {**self.typical_sizes, **sizes}, np.random.default_rng(seed)
        corpus = self.corpus_for(split, self.corpus, seed)
        return self.draw(SampleContext(sizes, rng, noise_level, split, corpus, index=seed))

    def inputs_of(self, token_rows: Sequence[Sequence[int]]) -> Arrays:
        """Make a decoder's inputs for these tokens, with no past."""
        sizes = {"batch": len(token_rows), "sequence": max(map(len, token_rows)), "past": 0}
        rng = np.random.default_rng(0)
        return self.draw(SampleContext(sizes, rng, 0, Split.CALIBRATION, token_rows=token_rows))

    def corpus_samples(self, split: Split) -> list[Sample]:
        """Make samples at the typical size from one split of the user's corpus."""
        parts, samples = self.corpus.for_split(split).partition(_MOST_CORPUS_SAMPLES), []
        for index, part in enumerate(parts):
            seed = 100 * (1 + split) + index
            sample = self.sample({}, index / len(parts), seed, split == Split.TEST, part)
            sample.label += f", from your inputs ({index + 1})"
            samples.append(sample)
        return samples

    def require_corpus_used(self, model: str) -> None:
        """Refuse a corpus whose texts, images or sounds have no effect on the inputs of `model`."""
        for word, part in self.corpus.by_modality().items():
            plain, used = self.sample({}, 0, 0).inputs, self.sample({}, 0, 0, corpus=part).inputs
            if all(np.array_equal(plain[name], used[name]) for name in plain):
                raise InputError(
                    f"--inputs has {word}, but {model} takes {_NOT_TAKEN[word]}.",
                    "Give its own tensors, as FILE.npz.",
                )
