"""Finding a model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import errno
import functools
import json
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from export_model.errors import InputError, first_line, refuse_lfs_pointer

logger = logging.getLogger(__name__)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
CUSTOM_GENERATE = "custom_generate/generate.py"
"""A model's own decoding loop. It is fetched only to tell that there is one."""
_MODEL_CARD = "README.md"
_LICENSE_KEYS = ("license", "license_name", "license_link")
_LICENSE_FILES = [name + end for name in ("LICENSE", "NOTICE") for end in ("", ".md", ".txt")]
SMALL_FILES = [
    *("*.json", "*.jinja", CUSTOM_GENERATE, _MODEL_CARD, *_LICENSE_FILES),
    *("*.txt", "*.model", "*.spm", "*.codes", "*.tokenizer", "*.tiktoken"),  # vocabularies
]
_REFUSALS = (401, 403, 404)
_NETWORK_ERRORS = (httpx.HTTPError, OSError, RuntimeError)
"""A file that arrives short is an OSError, and a dropped Xet transfer a RuntimeError."""


@dataclass
class Repository:
    """A folder of model files. Those of a hub model are downloaded as they are needed."""

    name: str
    """The hub id, or the folder's own name."""
    root: Path
    hub_id: str | None = None
    weights: Path | None = None
    """A single file that holds the weights, where the folder gives only the configs."""

    def fetch(self, patterns: Sequence[str]) -> None:
        if self.hub_id is not None and patterns:
            _download(self.hub_id, self.root.name, patterns)  # the commit that gave the configs

    def license(self) -> dict[str, str | list[str]]:
        """Return what the model card's metadata says of the licence."""
        if self.weights is not None:  # the card is that of the base model, which gave the configs
            return {}
        try:
            text = (self.root / _MODEL_CARD).read_text("utf-8-sig", errors="replace")
            metadata = huggingface_hub.RepoCard(text).data.to_dict()
        except Exception as error:  # PyYAML's errors have no narrower class in common with others
            logger.debug("%s has no readable model card: %s", self.name, error)
            return {}
        stated = {key: metadata[key] for key in _LICENSE_KEYS if metadata.get(key)}
        return {
            key: list(map(str, value)) if isinstance(value, list) else str(value)
            for key, value in stated.items()
        }

    def license_files(self) -> dict[str, bytes]:
        """Return the licence's text and notices, which most licences want beside any copy."""
        paths = filter(Path.is_file, map(self.root.joinpath, _LICENSE_FILES))
        return {path.name: path.read_bytes() for path in paths}


def open_repository(model: str, revision: str | None = None) -> Repository:
    """Open a folder, or download the configs and vocabularies of a hub model."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if revision is not None:
            raise InputError(
                f"--revision applies to hub models, and {path} is a folder.", "Drop it."
            )
        return Repository(path.resolve().name, path)
    if path.is_file():
        raise InputError(
            f"{path} is a file, not a model's folder.", "Give the folder that holds it."
        )
    return open_hub_model(model, revision)


def open_hub_model(model: str, revision: str | None) -> Repository:
    hub_id = model.rstrip("/")
    if not _HUB_ID.fullmatch(hub_id):
        raise InputError(f"There is no folder '{model}'.", "Check the path, or give a hub id.")
    return Repository(hub_id, _download(hub_id, revision, SMALL_FILES), hub_id)


def _snapshot(hub_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Download with three tries, since one failed request would otherwise end an export."""
    fetch = functools.partial(
        huggingface_hub.snapshot_download, hub_id, revision=revision, allow_patterns=list(patterns)
    )
    for pause in () if huggingface_hub.is_offline_mode() else (1, 2):
        try:
            return Path(fetch())
        except _NETWORK_ERRORS as error:
            if _status(error) in _REFUSALS:
                raise
            logger.debug("Downloading %s failed, and is tried again: %s", hub_id, error)
        time.sleep(pause)
    return Path(fetch())


def _status(error: BaseException) -> int | None:
    if type(error) is hub_errors.LocalEntryNotFoundError and error.__cause__ is not None:
        error = error.__cause__  # a 403 that is not about gating comes wrapped in this
    default = 404 if isinstance(error, hub_errors.HfHubHTTPError) else None
    return getattr(getattr(error, "response", None), "status_code", default)


def _download(hub_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        return _snapshot(hub_id, revision, patterns)
    except hub_errors.GatedRepoError as error:
        raise InputError(
            f"'{hub_id}' is gated.",
            f"Accept its terms at https://huggingface.co/{hub_id}, then run 'hf auth login'.",
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(
            f"'{hub_id}' has no revision '{revision}'.", "Give a branch, tag or commit."
        ) from error
    except hub_errors.HFValidationError as error:
        raise _not_served(hub_id, error) from error
    except _NETWORK_ERRORS as error:
        # Another library may have filled the cache with only the files that a model needs.
        if isinstance(error, hub_errors.IncompleteSnapshotError) and patterns is SMALL_FILES:
            logger.debug("Using the incomplete snapshot of %s in the cache", hub_id)
            return Path(error.snapshot_path)
        if _status(error) in _REFUSALS:
            raise _not_served(hub_id, error) from error
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise InputError(
                f"'{hub_id}' cannot be saved in the cache: {first_line(error)}",
                "Free some space, or set HF_HOME to another folder.",
            ) from error
        raise _unreachable(hub_id, error) from error


def _not_served(hub_id: str, error: Exception) -> InputError:
    denied = ": access was denied (403)" if _status(error) == 403 else ""
    return InputError(
        f"'{hub_id}' is neither a folder here nor a model that the Hugging Face Hub serves"
        f"{denied}.",
        "Check the spelling. For a private or gated model, run 'hf auth login' with a token that "
        "may read it.",
    )


def _unreachable(hub_id: str, error: Exception) -> InputError:
    why = (
        "HF_HUB_OFFLINE is set"
        if huggingface_hub.is_offline_mode()
        else first_line(error.__cause__ or error, 100)
    )
    return InputError(
        f"'{hub_id}' is not a folder here or in the cache, and the Hugging Face Hub cannot be "
        f"reached ({why}).",
        "Connect to the network, or give --model a folder.",
    )


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    remedy = "Fix it, or download it again."
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.", remedy) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.", remedy)
    return content
