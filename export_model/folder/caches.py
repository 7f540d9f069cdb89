"""The location of our caches."""

from __future__ import annotations

from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    return platformdirs.user_cache_path("export-model", appauthor=False) / name
