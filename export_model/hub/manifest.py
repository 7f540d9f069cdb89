"""The record of a package, which tells its files from those that its owner added or edited."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from export_model.errors import InputError
from export_model.folder.checksums import checksum
from export_model.folder.layout import PACKAGE_MANIFEST, list_files
from export_model.folder.staging import FILE_MANAGER_FILES
from export_model.report import Source


@dataclass
class PackagedExport:
    """One precision in a package."""

    precision: str
    dtype: str
    """The name that transformers.js has for the precision."""
    optimize_for: str
    files: list[str]
    size: int
    """Of the graphs and their weights, in bytes."""
    verdict: str
    """That of the export's own validation."""
    packaged_verdict: str
    """That of the packaged files, on the export's saved samples."""


@dataclass
class Package:
    """The result of `package`. All but `folder` is saved as export_model.json."""

    source: Source
    task: str
    exports: list[PackagedExport]
    """The first has the highest precision, and is the default."""
    clients: dict[str, str | None]
    """For each library that applies, None if it can run the model, and otherwise the reason."""
    notes: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None

    def to_dict(self) -> dict[str, object]:
        return {key: x for key, x in dataclasses.asdict(self).items() if key != "folder"}


def write_manifest(folder: Path, package: Package) -> None:
    """Call it last, once every other file is in `folder`."""
    package.checksums = {name: checksum(folder / name) for name in sorted(list_files(folder))}
    (folder / PACKAGE_MANIFEST).write_text(json.dumps(package.to_dict(), indent=1) + "\n", "utf-8")


def holds_package(path: Path) -> bool:
    """Tell a package from an absent or empty folder. Raise if replacing it would lose anything."""
    if not path.exists():
        return False
    if not path.is_dir():
        raise InputError(
            f"The output {path} is a file, and a package is a folder.", "Choose another with -o."
        )
    files = {name for name in list_files(path) if Path(name).name not in FILE_MANAGER_FILES}
    ours = _saved_checksums(path / PACKAGE_MANIFEST)
    others = [
        name
        for name in sorted(files - {PACKAGE_MANIFEST} if ours else files)
        if name not in ours or (path / name).is_symlink() or checksum(path / name) != ours[name]
    ]
    if others:
        shown = list(dict.fromkeys(".git" if x.startswith(".git/") else x for x in others))
        raise InputError(
            f"The output folder {path} holds files that 'package' did not write, or that were "
            f"edited since: {', '.join(shown[:3])}{', ...' * (len(shown) > 3)}.",
            "Nothing was changed. Move them, or choose another folder with -o.",
        )
    return bool(files)


def _saved_checksums(manifest: Path) -> dict[str, str]:
    try:
        return msgspec.convert(json.loads(manifest.read_bytes())["checksums"], dict[str, str])
    except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError):
        return {}  # then every file there is someone else's
