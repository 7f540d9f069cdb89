"""Turning what a library raises or lists as it loads a checkpoint into an error with a remedy."""

from __future__ import annotations

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from export_model.errors import InputError, first_line, missing_package
from export_model.models.checkpoints import unused_weights


@contextlib.contextmanager
def explaining(who: str, folder: Path) -> Iterator[None]:
    """Turn what a library raises while it loads, which is of any class, into an InputError."""
    try:
        yield
    except ImportError as error:
        raise missing_package(who, error) from error
    except OSError as error:
        config = folder / "config.json"
        if config.is_file() and config.read_bytes().startswith(codecs.BOM_UTF8):
            raise InputError(
                f"{config} starts with a byte-order mark, which its library cannot read.",
                "Save it as UTF-8 without a byte-order mark.",
            ) from error
        cause = f"{who} cannot be read: {first_line(error)}"
        raise InputError(cause, "Check its files, or download it again.") from error
    except MemoryError:
        raise
    except Exception as error:
        raise mismatch(who, first_line(error)) from error


def check_loading_info(who: str, model: Any, info: dict[str, Any], allow_missing: bool) -> None:
    """Refuse weights that are mismatched, missing or unexpected, as the library lists them."""
    unused = info["unexpected_keys"]
    if hasattr(model, "config_class"):
        unused = unused_weights.significant_keys(model, unused)
    faults = {
        "has another shape": [key[0] for key in info["mismatched_keys"]],
        "is missing": [] if allow_missing else info["missing_keys"],
        "is not in the model": unused,
    }
    for fault, keys in faults.items():
        if keys:
            more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
            raise mismatch(who, f"'{min(keys)}' {fault}{more}.", has_extra=keys is unused)


def mismatch(who: str, how: str, has_extra: bool = False) -> InputError:
    remedy = "Use the config.json that was saved with these weights."
    if has_extra:
        remedy += " If they belong to a class of your own, load it in FILE.py:FACTORY."
    cause = f"The config.json of {who} does not match its weights: {how}"
    return InputError(cause, remedy)
