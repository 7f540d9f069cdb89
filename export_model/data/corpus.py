"""Sentences and images that samples are drawn from: the user's own, or else ours."""

from __future__ import annotations

import enum
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from export_model.errors import InputError, needing_all_packages
from export_model.shapes.input_checks import as_list

_LARGEST_TEXT_BYTES = 1 << 26
_PICTURE_SUFFIXES = (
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

    def __bool__(self) -> bool:
        return bool(self.texts or self.images)

    def share(self, index: int, parts: int = len(Split)) -> Corpus:
        """One of that many parts, which have nothing in common."""
        return Corpus(self.texts[index::parts], self.images[index::parts])

    def partition(self, most: int) -> list[Corpus]:
        """Into parts that each have some of every kind that the whole has."""
        parts = min(most, *(len(each) for each in (self.texts, self.images) if each))
        return [self.share(index, parts) for index in range(parts)]

    def kinds(self) -> dict[str, Corpus]:
        """Its sentences alone and its images alone, by that word."""
        found = {"sentences": Corpus(self.texts), "images": Corpus(images=self.images)}
        return {word: each for word, each in found.items() if each}

    @property
    def note(self) -> str:
        counts = (f"{len(x.texts) + len(x.images):,} {word}" for word, x in self.kinds().items())
        return f"Samples were drawn from your {' and '.join(counts)}, a third of them held out."


NO_CORPUS = Corpus()


def separate(given: Any) -> tuple[list[Any], Corpus]:
    """Of the user's inputs, those that are whole samples, and the sentences and images."""
    samples: list[Any] = []
    texts: list[str] = []
    images: list[Path] = []
    for item in as_list(given):
        path = Path(item).expanduser() if isinstance(item, str | os.PathLike) else None
        if isinstance(item, Corpus):
            texts += item.texts
            images += item.images
        elif path is not None and path.is_dir():
            images += _pictures_in(path)
        elif path is not None and _is_picture(path):
            images.append(path)
        elif path is not None and path.suffix.lower() == ".txt":
            texts += _sentences_in(path)
        else:
            samples.append(item)
    corpus = Corpus(list(dict.fromkeys(texts)), list(dict.fromkeys(images)))
    for word, each in corpus.kinds().items():
        if (count := len(each.texts) + len(each.images)) < len(Split):
            raise InputError(
                f"--inputs has too few different {word}: {count}.",
                "Give at least 3, so that some can be held out. A few dozen are better.",
            )
    return samples, corpus


def _is_picture(path: Path) -> bool:
    if path.suffix.lower() in _UNREADABLE_SUFFIXES:
        raise InputError(
            f"{path} is in a format that cannot be read.", "Convert it to PNG or JPEG, or move it."
        )
    return path.suffix.lower() in _PICTURE_SUFFIXES


def _files_in(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """At any depth and through links, without hidden files. `visited` ends a cycle of links."""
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


def _pictures_in(folder: Path) -> list[Path]:
    found = [path for path in _files_in(folder, set()) if _is_picture(path)]
    if not found:
        raise InputError(
            f"The folder {folder} holds no images.",
            f"Their names must end in one of: {', '.join(_PICTURE_SUFFIXES)}.",
        )
    return found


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
    if not (found := [line.strip() for line in lines if line.strip()]):
        raise InputError(f"{path} is empty.", remedy)
    return found


def read_pixels(path: Path, channels: int, height: int, width: int) -> np.ndarray:
    """[channels, height, width] in [-1, 1]: the middle of the image, upright, in gray or RGB."""
    with needing_all_packages():
        from PIL import ImageOps

        from export_model.data.media import read_image

    picture = ImageOps.fit(read_image(path, "RGB" if channels == 3 else "L"), (width, height))
    return np.atleast_3d(np.asarray(picture, np.float32)).transpose(2, 0, 1) / 127.5 - 1
