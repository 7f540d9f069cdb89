"""A corpus: the sentences and images that samples are made from."""

from __future__ import annotations

import enum
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export_model.errors import InputError, needing_all_packages
from export_model.shapes.input_checks import as_list

_LARGEST_TEXT_BYTES = 1 << 26
_IMAGE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".psd", ".qoi", ".tga", ".tif", ".tiff", ".webp"),
)
_UNREADABLE_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".hdr", ".heic", ".heif", ".jxl", ".nef"),
    *(".orf", ".raf", ".raw", ".rw2", ".svg"),
)
"""Images that Pillow does not read."""


class Split(enum.IntEnum):
    CALIBRATION = 0
    TUNING = 1
    TEST = 2


@dataclass(frozen=True)
class Corpus:
    texts: Sequence[str] = ()
    images: Sequence[Path] = ()

    def __len__(self) -> int:
        return len(self.texts) + len(self.images)

    def for_split(self, split: Split) -> Corpus:
        """Return the third that belongs to one split. No two splits have anything in common."""
        return Corpus(self.texts[split :: len(Split)], self.images[split :: len(Split)])

    def partition(self, most: int) -> list[Corpus]:
        """Divide it into at most that many parts, which each have texts and images if it does."""
        count = min(most, *(len(items) for items in (self.texts, self.images) if items))
        return [Corpus(self.texts[i::count], self.images[i::count]) for i in range(count)]

    def by_modality(self) -> dict[str, Corpus]:
        """Return its "sentences" alone and its "images" alone, if it has any."""
        parts = {"sentences": Corpus(self.texts), "images": Corpus(images=self.images)}
        return {word: part for word, part in parts.items() if part}

    @property
    def note(self) -> str:
        counts = (f"{len(part):,} {word}" for word, part in self.by_modality().items())
        return f"Samples were drawn from your {' and '.join(counts)}, a third of them held out."


NO_CORPUS = Corpus()


def extract_corpus(inputs: object) -> tuple[list[object], Corpus]:
    """Divide the user's `--inputs` into whole samples, and a corpus of sentences and images."""
    samples: list[object] = []
    texts: list[str] = []
    images: list[Path] = []
    for item in as_list(inputs):
        path = Path(item).expanduser() if isinstance(item, str | os.PathLike) else None
        if isinstance(item, Corpus):
            texts += item.texts
            images += item.images
        elif path is not None and path.is_dir():
            images += _images_in(path)
        elif path is not None and _is_image(path):
            images.append(path)
        elif path is not None and path.suffix.lower() == ".txt":
            texts += _sentences_in(path)
        else:
            samples.append(item)
    corpus = Corpus(list(dict.fromkeys(texts)), list(dict.fromkeys(images)))
    for word, part in corpus.by_modality().items():
        if len(part) < len(Split):
            raise InputError(
                f"--inputs has too few different {word}: {len(part)}.",
                "Give at least 3, so that some can be held out. A few dozen are better.",
            )
    return samples, corpus


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in _UNREADABLE_SUFFIXES:
        raise InputError(
            f"{path} is in a format that cannot be read.", "Convert it to PNG or JPEG, or move it."
        )
    return path.suffix.lower() in _IMAGE_SUFFIXES


def _files_in(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden, at any depth. `visited` ends a cycle of links."""
    visited.add(folder.resolve())
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.", "Check its rights.") from error
    for path in entries:
        if not path.exists():
            raise InputError(f"{path} is a link that leads nowhere.", "Mend it, or remove it.")
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _files_in(path, visited)


def _images_in(folder: Path) -> list[Path]:
    paths = [path for path in _files_in(folder, set()) if _is_image(path)]
    if not paths:
        raise InputError(
            f"The folder {folder} holds no images.",
            f"Their names must end in one of: {', '.join(_IMAGE_SUFFIXES)}.",
        )
    return paths


def _sentences_in(path: Path) -> list[str]:
    remedy = "Give a UTF-8 text file, with one sentence or passage on each line."
    if not path.is_file():
        raise InputError(f"There is no file {path}.", remedy)
    if path.stat().st_size > _LARGEST_TEXT_BYTES:
        raise InputError(f"{path} is larger than 64 MB.", "A few hundred lines of it are enough.")
    data = path.read_bytes()
    try:
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text.", remedy) from error
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty.", remedy)
    return [line.strip() for line in lines if line.strip()]


def read_pixels(path: Path, channels: int, height: int, width: int) -> np.ndarray:
    """Read the center crop of an image in gray or RGB, as [channels, height, width] in [-1, 1]."""
    with needing_all_packages():
        from PIL import ImageOps

        from export_model.data.media import read_image

    image = ImageOps.fit(read_image(path, "RGB" if channels == 3 else "L"), (width, height))
    return np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / 127.5 - 1
