"""What `torch.compiler.is_compiling()` and similar functions return while a model is traced.

The graph must be the model that the user runs, so the user's code sees the flags as in eager mode.
So do other threads. torch and the model libraries rely on the flags, and see them set.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from export_model import patching
from export_model.exporters import failures

FLAG_FUNCTION = re.compile(r"_?is_(\w*(compiling|exporting|tracing|scripting)|in_onnx_export)")
"""Matches the names of these functions, and of other libraries' wrappers for them."""


def _patched(
    function: Any, patch: Callable[[Callable[[], bool]], bool]
) -> contextlib.AbstractContextManager[None]:
    return patching.wrapped_under_any_name(function, patch, or_if=lambda: True)


def _caller() -> FrameType:
    """Return the frame that reads the flag, outside any wrappers."""
    frame: Any = inspect.currentframe()
    while frame.f_back is not None and (
        frame.f_code.co_filename in (__file__, patching.__file__)
        or frame.f_globals.get("__name__") in ("typing_extensions", "warnings")  # @deprecated
        or (FLAG_FUNCTION.fullmatch(frame.f_code.co_name) and "_fx_" not in frame.f_code.co_name)
    ):
        frame = frame.f_back
    return frame


@contextlib.contextmanager
def patched_flags(export_branches: bool) -> Iterator[None]:
    """Patch the flags. With `export_branches`, they are set for all code in this thread."""
    thread = threading.get_ident()

    def is_compiling(unpatched: Callable[[], bool]) -> bool:
        if not unpatched():
            return False
        if threading.get_ident() == thread:
            return export_branches or not failures.is_users_file(_caller().f_code.co_filename)
        # torch's compilers share more state than this flag, and must see all of it.
        module = _caller().f_globals.get("__name__", "")
        return bool(module.startswith("torch.") and not module.startswith("torch.nn."))

    def is_in_onnx_export(unpatched: Callable[[], bool]) -> bool:
        return (export_branches and threading.get_ident() == thread) or unpatched()

    with (
        _patched(torch.compiler.is_compiling, is_compiling),
        _patched(torch.compiler.is_exporting, is_compiling),
        _patched(torch.onnx.is_in_onnx_export, is_in_onnx_export),
    ):
        yield


@contextlib.contextmanager
def flags_set_for_libraries() -> Iterator[None]:
    """Make the model libraries take the same path in an eager call as they do in a trace.

    transformers, for one, skips a mask of all ones unless it is traced. Without this, an eager call
    would never run the same operations as the trace.
    """
    thread = threading.get_ident()

    def is_compiling(unpatched: Callable[[], bool]) -> bool:
        caller = _caller()
        is_torch = caller.f_globals.get("__name__", "").startswith("torch.")
        is_library = not is_torch and not failures.is_users_file(caller.f_code.co_filename)
        return unpatched() or (is_library and threading.get_ident() == thread)

    with _patched(torch.compiler.is_compiling, is_compiling):
        yield
