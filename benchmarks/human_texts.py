"""Text that people wrote, in five languages. It is fetched from Debian with `apt-get download`.

The sources, whose authors and licences are in each package's /usr/share/doc/*/copyright:

- The Debian FAQ and its translations, by Software in the Public Interest and others
- The quotations of fortunes, fortunes-de, fortunes-ru and fortunes-zh
- The messages of GNU coreutils, by the Free Software Foundation and the Translation Project
"""

from __future__ import annotations

import gettext
import gzip
import random
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

_LOCALES = {"English": "en", "French": "fr", "German": "de", "Russian": "ru", "Chinese": "zh_CN"}
_FORTUNES = {"English": "wisdom", "German": "de/zitate", "Russian": "ru/life", "Chinese": "chinese"}
_PACKAGES = (
    *("debian-faq", "debian-faq-fr", "debian-faq-de", "debian-faq-ru", "debian-faq-zh-cn"),
    *("fortunes", "fortunes-de", "fortunes-ru", "fortunes-zh", "coreutils"),
)
_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_SPACE_IN_CHINESE = re.compile(r"(?<=[\u3000-\uffff]) (?=[\u3000-\uffff])")
_SCRIPTS = {"Russian": r"[\u0400-\u04ff]", "Chinese": r"[\u4e00-\u9fff]"}
_PASSAGES = 100


def texts(work: Path) -> dict[tuple[str, str], str]:
    """Return a text for each language and source, made of passages in a seeded order."""
    share, found = _unpacked(work / "human-texts") / "usr/share", {}
    for language, locale in _LOCALES.items():
        faq = share / f"doc/debian/FAQ/debian-faq.{locale.lower().replace('_', '-')}.txt.gz"
        sources = {"FAQ": gzip.decompress(faq.read_bytes()).decode().split("\n\n")}
        if language in _FORTUNES:
            file = share / "games/fortunes" / _FORTUNES[language]
            sources["quotations"] = _COLOR.sub("", file.read_text("utf-8")).split("\n%\n")
        sources["messages"] = _messages(share, locale)
        for source, passages in sources.items():
            found[language, source] = _joined(passages, language)
    return found


def _unpacked(folder: Path) -> Path:
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            subprocess.run(["apt-get", "download", "-qq", *_PACKAGES], cwd=scratch, check=True)
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg-deb", "-x", package, "files"], cwd=scratch, check=True)
            Path(scratch, "files").rename(folder)
    return folder


def _messages(share: Path, locale: str) -> list[str]:
    """Read a catalog's translations. The English messages are any catalog's keys."""
    path = share / "locale" / ("fr" if locale == "en" else locale) / "LC_MESSAGES/coreutils.mo"
    with path.open("rb") as file:
        catalog = vars(gettext.GNUTranslations(file))["_catalog"]  # nothing public lists them
    pairs = ((key, text) for key, text in catalog.items() if key and isinstance(key, str))
    return [key if locale == "en" else text for key, text in pairs]


def _joined(passages: Iterable[str], language: str) -> str:
    """Unwrap the passages, and keep those that are prose in that language's script."""
    kept = []
    for passage in passages:
        text = _SPACE_IN_CHINESE.sub("", " ".join(passage.split()))
        letters = len(re.findall(_SCRIPTS.get(language, r"[^\W\d]"), text))
        if 80 <= len(text.encode()) <= 500 and letters > 0.65 * len(text):
            kept.append(text)
    random.Random(0).shuffle(kept)
    return "\n\n".join(kept[:_PASSAGES])
