"""The user's `--inputs` as items: texts, images, sounds and whole samples, each with its origin."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from export_model.data import text_files
from export_model.errors import InputError
from export_model.report.notes import add_note
from export_model.report.validation import file_and_line
from export_model.shapes.input_checks import as_list


class Modality(enum.StrEnum):
    """What an item is. The values are the words for several of them."""

    TEXT = "sentences"
    IMAGE = "images"
    SOUND = "sounds"
    ARRAYS = "arrays"


_IMAGE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".psd", ".qoi", ".tga", ".tif", ".tiff", ".webp"),
)
_SOUND_SUFFIXES = (
    *(".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".sph"),
    *(".w64", ".wav", ".wave"),
)
_OTHER_IMAGE_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".hdr", ".heic", ".heif", ".jxl", ".nef"),
    *(".orf", ".raf", ".raw", ".rw2", ".svg"),
)
_UNREADABLE_MEDIA = {
    **dict.fromkeys(_OTHER_IMAGE_SUFFIXES, "PNG or JPEG"),
    **dict.fromkeys((".aac", ".amr", ".m4a", ".m4b", ".wma"), "WAV, FLAC, MP3 or Ogg"),
}
"""What Pillow and soundfile do not read, with the formats to convert it to."""
_UNREADABLE_TABLES = (".json", ".numbers", ".ods", ".parquet", ".xls", ".xlsx")


@dataclass(frozen=True, eq=False)
class Item:
    modality: Modality
    file: str
    """As the user named it. For arrays that were passed in Python, it is like "sample 2"."""
    line: int | None = None
    text: str = ""
    text_pair: str | None = None
    label: str | None = None
    given: object = None
    """For arrays, what the user passed: a path, a mapping or a tuple."""

    @property
    def location(self) -> str:
        return file_and_line(self.file, self.line)


def read_items(inputs: object) -> list[Item]:
    """List all the items, in order. Texts are read now, and the others when they are needed."""
    items: list[Item] = []
    for number, given in enumerate(as_list(inputs), 1):
        if not isinstance(given, str | os.PathLike):
            items.append(Item(Modality.ARRAYS, f"sample {number}", given=given))
            continue
        path = Path(given).expanduser()
        if path.is_dir():
            items += _media_in(path)
        elif path.suffix.lower() in text_files.READERS:
            items += (Item(Modality.TEXT, str(path), *row) for row in text_files.read_rows(path))
        elif path.suffix.lower() in _UNREADABLE_TABLES:
            raise InputError(
                f"{path} is in a format that cannot be read.",
                "Save it as .csv, or as .jsonl with one JSON object on each line.",
            )
        else:
            items.append(_media_item(path) or Item(Modality.ARRAYS, str(path), given=given))
    return items


def _media_item(path: Path) -> Item | None:
    suffix = path.suffix.lower()
    if suffix in _UNREADABLE_MEDIA:
        raise InputError(
            f"{path} is in a format that cannot be read.",
            f"Convert it to {_UNREADABLE_MEDIA[suffix]}, or move it.",
        )
    if suffix in _IMAGE_SUFFIXES:
        return Item(Modality.IMAGE, str(path))
    return Item(Modality.SOUND, str(path)) if suffix in _SOUND_SUFFIXES else None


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


def _media_in(folder: Path) -> list[Item]:
    found = {path: _media_item(path) for path in _files_in(folder, set())}
    items = [item for item in found.values() if item is not None]
    if not items:
        raise InputError(
            f"The folder {folder} holds no images or sounds.",
            f"Their names must end in one of: {', '.join(_IMAGE_SUFFIXES + _SOUND_SUFFIXES)}. "
            "Name any other file itself.",
        )
    if others := [path.name for path, item in found.items() if item is None]:
        add_note(
            f"Of the files in {folder.resolve().name}, those that are neither images nor sounds "
            f"were left out: {len(others):,}, such as {others[0]!r}."
        )
    return items
