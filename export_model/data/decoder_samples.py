"""The texts on which a decoder is calibrated, tuned and judged.

A decoder's error differs from one language to the next, and a mean over prose hides a wrong reply.
So each subset of the built-in texts gets a sample of its own, which must meet the limits alone.
"""

from __future__ import annotations

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from export_model.data import builtin_texts
from export_model.data.builtin_texts import CHAT, CODE, ENGLISH, JUDGED, OTHER
from export_model.data.corpus import Split
from export_model.data.generator import SampleGenerator, Tokenizer
from export_model.graph import query as q
from export_model.report.schema import FULL_TEXT
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.decoder import LOGITS, REPLY_TOKENS
from export_model.shapes.input_checks import AxisRules

logger = logging.getLogger(__name__)

CHAT_LABEL = "chat replies"
IMAGES, IMAGES_LABEL = "images", "replies about images"
_MOST_TOKENS = 1024
_MOST_LOGITS = 1 << 26
_CALIBRATION_LENGTH = 128
_PIECE_TOKENS = 64
"""A row is made of pieces of about this length, each from another passage."""
_CHATS_JUDGED = 12
_ROWS_PER_CHAT_ROW = 5
_IMAGES_JUDGED, _IMAGES_CALIBRATED = 3, 5
"""Each is a run of the vision tower."""
_CALIBRATION_ORDER = (
    *(ENGLISH, "French", "Chinese", CODE, ENGLISH, "German", "Russian", OTHER),
    *(ENGLISH, "Spanish", "Japanese"),
)
_SENSITIVITY_ORDER = (ENGLISH, CHAT, "French", "Chinese")
_SEEDS = {Split.CALIBRATION: 1 << 21, Split.TUNING: 1 << 22, Split.TEST: 1 << 23}
_REST_OF_WORD = re.compile(r"\S{0,12}(?=\s|$)|")


class DecoderSamples:
    """Makes a decoder's long samples, none of which has a past.

    The user's corpus replaces the subsets. An encoder-decoder model, or one with no tokenizer,
    gets a single mixed sample in their place.
    """

    def __init__(self, generator: SampleGenerator, decoder: ir.Model, rules: AxisRules) -> None:
        self._generator = generator
        logits = next(value for value in decoder.graph.outputs if value.name == LOGITS)
        vocabulary = q.last_dim(logits)
        fitting = _MOST_LOGITS // vocabulary if isinstance(vocabulary, int) else _MOST_TOKENS
        self._most_tokens = max(2 * FULL_TEXT, min(_MOST_TOKENS, fitting))
        """In one sample. A large vocabulary gets fewer, but enough for the limits to apply."""
        self._length = min(FULL_TEXT, rules.get("sequence", {}).get("limit", 2 * FULL_TEXT) // 2)
        self._known = _known_subsets(generator.tokenizer)
        self.subsets = [] if generator.corpus.texts else [x for x in self._known if x != OTHER]
        """Those that are judged one by one."""

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._generator.tokenizer is not None
        return self._generator.tokenizer

    def judged(self, split: Split) -> list[Sample]:
        """Return the samples of the tuning or the test split."""
        images = [self._subset_sample(IMAGES, split)] if self._generator.image_chats else []
        if self.subsets:
            return [self._subset_sample(subset, split) for subset in self.subsets] + images
        return [self._mixed(split, self._most_tokens // self._length, self._length), *images]

    def second_test_sample(self, subset: str) -> Sample:
        """Return a test sample that takes the subset's texts from the other end."""
        return self._subset_sample(subset, Split.TEST, step=-1)

    def for_sensitivity(self) -> Arrays:
        """Return one small tuning sample that mixes the subsets, to measure each layer's error."""
        subsets = [subset for subset in _SENSITIVITY_ORDER if subset in self.subsets]
        if not subsets:
            return self._mixed(Split.TUNING, 1, self._length).inputs
        length = min(self._length, _PIECE_TOKENS)
        chats = itertools.cycle(builtin_texts.chats(Split.TUNING)[::-1])
        rows = [
            self._chat_row(chats, length)
            if subset == CHAT
            else self._row(self._pieces(builtin_texts.passages(subset, Split.TUNING)), length)
            for subset in subsets
        ]
        return self._generator.inputs_of(rows)

    def calibration(self, tokens: int) -> list[Arrays]:
        """Return batches with that many tokens in all. Built-in texts fill up a short corpus."""
        length = min(self._length, _CALIBRATION_LENGTH)
        count = own = max(1, tokens // length)
        if self._known:
            texts = self._generator.corpus.for_split(Split.CALIBRATION).texts
            own = min(count, math.ceil(self._count_tokens(texts, tokens) / length))
        per_batch, batches = _MOST_TOKENS // length, []
        if own:
            inputs = self._mixed(Split.CALIBRATION, own, length).inputs
            for start in range(0, own, per_batch):
                batches.append(_rows_of(inputs, slice(start, start + per_batch)))
        rows = list(itertools.islice(self._calibration_rows(length), count - own))
        for start in range(0, len(rows), per_batch):
            batches.append(self._generator.inputs_of(rows[start : start + per_batch]))
        for prompt, reply in self._image_chats(Split.CALIBRATION, 0, _IMAGES_CALIBRATED):
            batches.append(self._generator.inputs_of([prompt + reply]))
        return batches

    def _image_chats(
        self, split: Split, skip: int, count: int
    ) -> list[tuple[list[int], list[int]]]:
        chats, corpus = self._generator.image_chats, self._generator.corpus.for_split(split)
        return list(itertools.islice(chats(split, corpus), skip, skip + count)) if chats else []

    def _image_reply_rows(self, split: Split, skip: int) -> list[list[int]]:
        """Return rows that end with the start of each reply, and then with later parts of it."""
        chats = self._image_chats(split, skip, _IMAGES_JUDGED)
        ends = range(REPLY_TOKENS, len(chats[0][1]) + 1, REPLY_TOKENS)
        rows = [prompt + reply[:end] for end in ends for prompt, reply in chats]
        return rows[: max(2, self._most_tokens // max(map(len, rows)))]

    def _mixed(self, split: Split, batch: int, length: int) -> Sample:
        """Draw a sample from the user's corpus, or else from all the built-in passages."""
        sizes = {"batch": batch, "sequence": length, "past": 0}
        corpus = self._generator.corpus_for(split, self._generator.corpus, _SEEDS[split])
        sample = self._generator.sample(sizes, 0, _SEEDS[split], split == Split.TEST, corpus)
        sample.always_saved = False
        return sample

    def _subset_sample(self, subset: str, split: Split, step: int = 1) -> Sample:
        if subset == CHAT:
            label, rows = CHAT_LABEL, self._reply_rows(builtin_texts.chats(split)[::step])
        elif subset == IMAGES:
            label, rows = IMAGES_LABEL, self._image_reply_rows(split, _IMAGES_JUDGED * (step < 0))
        else:
            label = CODE if subset == CODE else f"{subset} text"
            pieces = self._pieces(builtin_texts.passages(subset, split)[::step])
            count = math.ceil(FULL_TEXT / self._length)
            rows = [self._row(pieces, self._length) for _ in range(count)]
        inputs, held_out = self._generator.inputs_of(rows), split == Split.TEST
        return Sample(
            label,
            inputs,
            held_out,
            always_saved=False,
            subset=subset,
            ends_in_replies=subset in (CHAT, IMAGES),
        )

    def _calibration_rows(self, length: int) -> Iterator[list[int]]:
        """Yield rows without end, so that any eight consecutive ones have some of every subset."""
        order = [subset for subset in _CALIBRATION_ORDER if subset in self._known]
        pieces = {x: self._pieces(builtin_texts.passages(x, Split.CALIBRATION)) for x in order}
        mixed = (next(pieces[subset]) for subset in itertools.cycle(order))
        chats = itertools.cycle(builtin_texts.chats(Split.CALIBRATION))
        for index in itertools.count():
            is_chat = CHAT in self._known and index % _ROWS_PER_CHAT_ROW == 1
            yield self._chat_row(chats, length) if is_chat else self._row(mixed, length)

    def _pieces(self, passages: Sequence[str]) -> Iterator[str]:
        """Yield the start of each passage, then its next piece, and so on, over and over."""
        by_position = itertools.zip_longest(*map(self._split, passages))
        return itertools.cycle(piece for pieces in by_position for piece in pieces if piece)

    def _split(self, passage: str) -> Iterator[str]:
        """Cut a passage between words. Cutting its tokens could split a character's bytes."""
        size = math.ceil(len(passage) * _PIECE_TOKENS / self._count_tokens([passage]))
        while len(passage) > 1.25 * size:
            word = _REST_OF_WORD.match(passage, size)
            assert word is not None
            yield passage[: word.end()]
            passage = passage[word.end() :].lstrip()
        yield passage

    def _count_tokens(self, texts: Iterable[str], enough: float = math.inf) -> int:
        count = 0
        for text in texts:
            count += max(1, len(self._tokenizer.encode(text)))
            if count >= enough:
                break
        return count

    def _row(self, pieces: Iterator[str], length: int) -> list[int]:
        text = next(pieces)
        while len(ids := self._tokenizer.encode(text)) < length:
            text += f"\n\n{next(pieces)}"
        return ids[:length]

    def _chat_row(self, chats: Iterator[tuple[str, str]], length: int) -> list[int]:
        """Return the start of a conversation, with as many turns as fit."""
        turns = [*next(chats)]
        while len(ids := self._tokenizer.encode_chat(turns)) < length:
            turns += next(chats)
        return ids[:length]

    def _reply_rows(self, chats: Iterable[tuple[str, str]]) -> list[list[int]]:
        """Return a row for each question, which ends with the first tokens of its reply."""
        rows: list[list[int]] = []
        for question, reply in chats:
            prompt = self._tokenizer.encode_chat([question])
            whole = self._tokenizer.encode_chat([question, reply], leave_open=True)
            if len(whole) < len(prompt) + REPLY_TOKENS:
                continue
            row = whole[: len(prompt) + REPLY_TOKENS][-self._length :]
            padded_tokens = (len(rows) + 1) * max(map(len, [row, *rows]))
            if len(rows) == _CHATS_JUDGED or padded_tokens > self._most_tokens:
                break
            rows.append(row)
        return rows


def _rows_of(inputs: Arrays, rows: slice) -> Arrays:
    """Take part of a batch. Multimodal RoPE's positions are [3, batch, sequence]."""
    return {
        name: x[..., rows, :] if name == "position_ids" else x[rows] for name, x in inputs.items()
    }


def _known_subsets(tokenizer: Tokenizer | None) -> list[str]:
    """Return the subsets that the tokenizer can represent. A row of "<unk>" would show nothing."""
    if tokenizer is None:
        return []
    known = [
        subset
        for subset in (*JUDGED, OTHER)
        if tokenizer.can_represent(builtin_texts.passages(subset, Split.CALIBRATION)[0])
    ]
    logger.debug("The tokenizer can represent these built-in texts: %s", known)
    return [*known, CHAT] if ENGLISH in known else known
