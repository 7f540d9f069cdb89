"""A corpus: the texts, images and sounds that samples are made from."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export_model.data.items import Modality, read_items
from export_model.errors import InputError, needing_all_packages
from export_model.report.notes import add_note
from export_model.shapes.input_checks import as_list

TextOrPair = str | tuple[str, str]


class Split(enum.IntEnum):
    CALIBRATION = 0
    TUNING = 1
    TEST = 2


@dataclass(frozen=True)
class Corpus:
    entries: Sequence[TextOrPair] = ()
    images: Sequence[Path] = ()
    sounds: Sequence[Path] = ()

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @property
    def _parts(self) -> tuple[Sequence[object], ...]:
        return self.entries, self.images, self.sounds

    @functools.cached_property
    def texts(self) -> Sequence[str]:
        """Each text by itself, for a model that takes no pairs."""
        return [x for entry in self.entries for x in ([entry] if isinstance(entry, str) else entry)]

    @functools.cached_property
    def has_pairs(self) -> bool:
        return len(self.texts) > len(self.entries)

    def _every(self, start: int, step: int) -> Corpus:
        return Corpus(self.entries[start::step], self.images[start::step], self.sounds[start::step])

    def for_split(self, split: Split) -> Corpus:
        """Return the third that belongs to one split. No two splits have an entry in common."""
        return self._every(split, len(Split))

    def partition(self, most: int) -> list[Corpus]:
        """Divide it into at most that many parts, which each have every modality that it has."""
        count = min(most, *(len(items) for items in self._parts if items))
        return [self._every(start, count) for start in range(count)]

    def by_modality(self) -> dict[Modality, Corpus]:
        """Return each modality alone, if it has any of that."""
        parts = {
            Modality.TEXT: Corpus(self.entries),
            Modality.IMAGE: Corpus(images=self.images),
            Modality.SOUND: Corpus(sounds=self.sounds),
        }
        return {word: part for word, part in parts.items() if part}

    @property
    def note(self) -> str:
        counts = (
            f"{len(part):,} {'texts and pairs' if part.has_pairs else word}"
            for word, part in self.by_modality().items()
        )
        return f"Samples were drawn from your {' and '.join(counts)}, a third of them held out."


NO_CORPUS = Corpus()


def extract_corpus(inputs: object) -> tuple[list[object], Corpus]:
    """Divide the user's `--inputs` into whole samples and a corpus, which has no duplicates."""
    given = as_list(inputs)
    entries: list[TextOrPair] = []
    files: dict[Modality, list[Path]] = {Modality.IMAGE: [], Modality.SOUND: []}
    samples = []
    for part in given:
        if isinstance(part, Corpus):
            entries += part.entries
            files[Modality.IMAGE] += part.images
            files[Modality.SOUND] += part.sounds
    for item in read_items([part for part in given if not isinstance(part, Corpus)]):
        if item.modality == Modality.ARRAYS:
            samples.append(item.given)
        elif item.modality == Modality.TEXT:
            entries.append(item.text if item.text_pair is None else (item.text, item.text_pair))
        else:
            files[item.modality].append(Path(item.file))
        if item.label is not None:
            add_note("An export reads no labels. For accuracy, give them to validate --inputs.")
    images, sounds = (list(dict.fromkeys(paths)) for paths in files.values())
    corpus = Corpus(list(dict.fromkeys(entries)), images, sounds)
    for word, part in corpus.by_modality().items():
        if len(part) < len(Split):
            raise InputError(
                f"--inputs has too few different {word}: {len(part)}.",
                "Give at least 3, so that some can be held out. A few dozen are better.",
            )
    return samples, corpus


def read_pixels(path: Path, channels: int, height: int, width: int) -> np.ndarray:
    """Read the center crop of an image in gray or RGB, as [channels, height, width] in [-1, 1]."""
    with needing_all_packages():
        from PIL import ImageOps

        from export_model.data.media import read_image

    image = ImageOps.fit(read_image(path, "RGB" if channels == 3 else "L"), (width, height))
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / 127.5 - 1


@functools.lru_cache(maxsize=4)
def _waveform(path: Path, modified: int, rate: int) -> np.ndarray:
    with needing_all_packages():
        from export_model.data.media import read_resampled

        return read_resampled(path, rate)


def read_waveform(path: Path, rate: int) -> np.ndarray:
    """Read a sound in mono. The last few are kept, since many samples are cut from each."""
    return _waveform(path, path.stat().st_mtime_ns if path.is_file() else 0, rate)
