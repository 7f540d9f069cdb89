"""What `torch.compiler.is_compiling()` and its like answer while a model is traced.

The graph must be the model that the user runs, so the user's code gets the answers of an ordinary
call. So do other threads. torch and the model libraries need to know, and are told.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from export_model.exporters import failures

ASKING = re.compile(r"_?is_(\w*(compiling|exporting|tracing|scripting)|in_onnx_export)")
"""The names of the functions that ask, and of other libraries' wrappers for them."""


def _delegating(answer: Any = None) -> Any:
    return answer()


@contextlib.contextmanager
def _answered_by(function: Any, answer: Callable[[Callable[[], bool]], bool]) -> Iterator[None]:
    """The function's code is swapped, since it may have been imported under any name."""
    code = function.__code__
    usual = type(function)(code, function.__globals__)
    function.__defaults__ = (functools.partial(answer, usual),)
    function.__code__ = _delegating.__code__.replace(co_name=code.co_name)
    try:
        yield
    finally:
        function.__code__, function.__defaults__ = code, None


def _asker() -> FrameType:
    frame: Any = inspect.currentframe()
    while frame.f_back is not None and (
        frame.f_code.co_filename == __file__
        or frame.f_globals.get("__name__") in ("typing_extensions", "warnings")  # @deprecated
        or (ASKING.fullmatch(frame.f_code.co_name) and "_fx_" not in frame.f_code.co_name)
    ):
        frame = frame.f_back
    return frame


@contextlib.contextmanager
def answering(export_branches: bool) -> Iterator[None]:
    """With `export_branches`, all code in this thread is told that it is being exported."""
    thread = threading.get_ident()

    def is_compiling(usual: Callable[[], bool]) -> bool:
        if not usual():
            return False
        if threading.get_ident() == thread:
            return export_branches or not failures.is_users(_asker().f_code.co_filename)
        # torch's compilers share more state than this flag, and must see all of it.
        asker = _asker().f_globals.get("__name__", "")
        return bool(asker.startswith("torch.") and not asker.startswith("torch.nn."))

    def is_in_onnx_export(usual: Callable[[], bool]) -> bool:
        return (export_branches and threading.get_ident() == thread) or usual()

    with (
        _answered_by(torch.compiler.is_compiling, is_compiling),
        _answered_by(torch.compiler.is_exporting, is_compiling),
        _answered_by(torch.onnx.is_in_onnx_export, is_in_onnx_export),
    ):
        yield
