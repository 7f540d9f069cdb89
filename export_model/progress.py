"""How a long job tells its caller what it is doing."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[str], None]
"""Told the name of each stage as it begins."""


def silent(stage: str) -> None:
    """A `Progress` that shows nothing."""


def about(component: str, progress: Progress) -> Progress:
    return lambda stage: progress(f"{component}: {stage}")
