"""Sentences and pictures that samples are drawn from: the user's own, or else ours."""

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
from export_model.samples.conforming import as_list

MOST_SAMPLES = 8
"""That validation draws from the material, besides its usual ones."""
_LARGEST_TEXT_BYTES = 1 << 26
_PICTURE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".psd", ".qoi", ".tga", ".tif", ".tiff", ".webp"),
)
_UNREADABLE_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".hdr", ".heic", ".heif", ".jxl", ".nef"),
    *(".orf", ".raf", ".raw", ".rw2", ".svg"),
)
"""Pictures that Pillow does not read."""


class Purpose(enum.IntEnum):
    CALIBRATING = 0
    STEERING = 1
    JUDGING = 2


@dataclass(frozen=True)
class Material:
    texts: Sequence[str] = ()
    pictures: Sequence[Path] = ()

    def __bool__(self) -> bool:
        return bool(self.texts or self.pictures)

    def share(self, index: int, parts: int = len(Purpose)) -> Material:
        """One of that many parts, which have nothing in common."""
        return Material(self.texts[index::parts], self.pictures[index::parts])

    def split(self, most: int) -> list[Material]:
        """Into parts that each have some of every kind that the whole has."""
        parts = min(most, *(len(each) for each in (self.texts, self.pictures) if each))
        return [self.share(index, parts) for index in range(parts)]

    def kinds(self) -> dict[str, Material]:
        """Its sentences alone and its pictures alone, by that word."""
        found = {"sentences": Material(self.texts), "pictures": Material(pictures=self.pictures)}
        return {word: each for word, each in found.items() if each}

    @property
    def note(self) -> str:
        counts = (f"{len(x.texts) + len(x.pictures):,} {word}" for word, x in self.kinds().items())
        return f"Samples were drawn from your {' and '.join(counts)}, a third of them held out."


NONE = Material()


def separate(given: Any) -> tuple[list[Any], Material]:
    """Of the user's inputs, those that are whole samples, and the sentences and pictures."""
    samples: list[Any] = []
    texts: list[str] = []
    pictures: list[Path] = []
    for item in as_list(given):
        path = Path(item).expanduser() if isinstance(item, str | os.PathLike) else None
        if isinstance(item, Material):
            texts += item.texts
            pictures += item.pictures
        elif path is not None and path.is_dir():
            pictures += _pictures_in(path)
        elif path is not None and _is_picture(path):
            pictures.append(path)
        elif path is not None and path.suffix.lower() == ".txt":
            texts += _sentences_in(path)
        else:
            samples.append(item)
    material = Material(list(dict.fromkeys(texts)), list(dict.fromkeys(pictures)))
    for word, each in material.kinds().items():
        if (count := len(each.texts) + len(each.pictures)) < len(Purpose):
            raise InputError(
                f"--inputs has too few different {word}: {count}.",
                "Give at least 3, so that some can be held out. A few dozen are better.",
            )
    return samples, material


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
            f"The folder {folder} holds no pictures.",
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


def read_picture(path: Path, channels: int, height: int, width: int) -> np.ndarray:
    """[channels, height, width] in [-1, 1]: the middle of the picture, upright, in gray or RGB."""
    with needing_all_packages():
        from PIL import ImageOps

        from export_model.samples.media import read_image

    picture = ImageOps.fit(read_image(path, "RGB" if channels == 3 else "L"), (width, height))
    return np.atleast_3d(np.asarray(picture, np.float32)).transpose(2, 0, 1) / 127.5 - 1
