"""Failures that are not bugs. Each has a cause, a remedy and an exit status."""

from __future__ import annotations

import contextlib
import difflib
import importlib.util
import os
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from export_model.report import Report


_MAX_LISTED = 60
_FORWARDING_FUNCTIONS = ("__torch_function__", "invoke")
"""Functions of ours that only pass a pipeline's call on to its model."""
INSTALL_ALL = "Install export-model with all its dependencies: run 'pip install .' in its clone."
_PIP_NAMES = {"PIL": "pillow", "onnxruntime_genai": "onnxruntime-genai"} | {
    name: name
    for name in (
        "jinja2",
        "networkx",
        "onnxruntime",
        "onnxscript",
        "soundfile",
        "soxr",
        "tokenizers",
    )
}
"""The packages that are worth installing one by one, by their modules' names."""


class ExportError(Exception):
    """The export could not be completed."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without `__init__`, whose parameters differ between the subclasses."""
        return _unpickled, (type(self), self.args), vars(self)


def _unpickled(cls: type[ExportError], args: tuple[object, ...]) -> ExportError:
    return cls.__new__(cls, *args)


class ValidationError(ExportError):
    """The exported model does not match its reference. `report` has the metrics."""

    def __init__(self, cause: str, remedy: str, report: Report) -> None:
        super().__init__(cause, remedy)
        self.report = report


class InputError(ExportError, ValueError):
    """An argument or an input file is wrong."""

    exit_status = 2


class OriginalError(InputError):
    """The source model itself raises an error on some inputs."""


class PassFailedError(ExportError):
    """A pass raised an exception, which is a bug. `name` is the pass's."""

    def __init__(self, cause: str, remedy: str, name: str) -> None:
        super().__init__(cause, remedy)
        self.name = name


class KeywordError(InputError, TypeError):
    """A function was given a keyword that it does not take."""


class ProviderError(ExportError):
    """A provider that was asked for by name cannot run here, or is known to give wrong results."""

    exit_status = 3


def unknown(what: str, given: str, choices: Iterable[str]) -> InputError:
    """Make the error for a name that is not among `choices`, suggesting the closest one."""
    choices = list(choices)
    nearest = difflib.get_close_matches(given.lower(), choices, n=1)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    shown = choices if len(choices) <= _MAX_LISTED else [*choices[:_MAX_LISTED], ".."]
    listing = f"Choose from: {', '.join(shown)}." if choices else "There is none to choose."
    return InputError(f"Unknown {what} '{given}'.", hint + listing)


def require_utf8(path: Path) -> None:
    """Refuse a path that onnxruntime could not open."""
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError as error:
        shown = os.fsencode(path.absolute()).decode(errors="backslashreplace")
        raise InputError(
            f"The path {shown} is not valid UTF-8, which onnxruntime needs.",
            "Rename that file or folder, or choose another.",
        ) from error


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself.",
                "Run 'git lfs pull' in that repository.",
            )


def missing_package(who: str, error: ImportError | NameError) -> InputError:
    """Make the error for another library's optional dependency that is not installed."""
    reason = first_line(error).partition(". ")[0].rstrip(".")
    return InputError(
        f"{who} needs a package that is not installed: {reason}.",
        "Install it beside export-model.",
    )


def not_installed(*modules: str) -> InputError:
    """Make the error for modules that are missing, as many are from the runtime-only install."""
    top_level = [module.partition(".")[0] for module in modules]
    packages = [_PIP_NAMES.get(name) for name in top_level]
    cause = f"This job needs the {top_level[0]} package, which is not installed."
    if None in packages:
        return InputError(cause, INSTALL_ALL)
    return InputError(cause, f"Run 'pip install {' '.join(map(str, packages))}'.")


@contextlib.contextmanager
def needing_all_packages() -> Iterator[None]:
    """Turn the failed import of another package into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "export_model").startswith("export_model"):
            raise
        raise not_installed(str(error.name)) from error


def missing_packages(*modules: str) -> list[str]:
    """List the modules that are not installed. One that is there but broken is not among them."""
    return [module for module in modules if importlib.util.find_spec(module) is None]


def require_packages(*modules: str) -> None:
    """Refuse a job at its start, if it would import a missing module later."""
    if missing := missing_packages(*modules):
        raise not_installed(*missing)


def first_line(error: BaseException, limit: int = 400) -> str:
    """Return the first line of another library's exception, short enough to quote."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def is_internal_error(error: BaseException) -> bool:
    """Tell a bug of ours from an exception of the library whose pipeline we run."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_in_package = frame.f_globals.get("__name__", "").startswith("export_model.")
    return is_in_package and frame.f_code.co_name not in _FORWARDING_FUNCTIONS
