"""Patching another library's function for one thread, so that a job leaves the others alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped_in_this_thread(
    owner: object,
    name: str,
    wrapper: Callable[..., object],
    or_if: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Patch a function so that this thread's calls go to `wrapper(function, *args)`.

    Other threads' calls are unchanged, unless `or_if()` is true.
    """
    unpatched, stored, threads = getattr(owner, name), vars(owner)[name], {threading.get_ident()}

    def call(*args: object, **kwargs: object) -> object:
        if or_if() or threading.get_ident() in threads:
            return wrapper(unpatched, *args, **kwargs)
        return unpatched(*args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, stored)
        threads.clear()  # a module that was imported meanwhile may have kept `call`


def _delegate(*args: object, _patch: Any, **kwargs: object) -> object:
    return _patch(*args, **kwargs)


@contextlib.contextmanager
def wrapped_under_any_name(
    function: Any, wrapper: Callable[..., object], or_if: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Patch like `wrapped_in_this_thread`, by swapping a Python function's code.

    So the patch also holds where the function has been imported under another name.
    """
    code, keywords, thread = function.__code__, function.__kwdefaults__, threading.get_ident()
    unpatched = type(function)(code, function.__globals__, argdefs=function.__defaults__)
    unpatched.__kwdefaults__ = keywords

    def call(*args: object, **kwargs: object) -> object:
        if or_if() or threading.get_ident() == thread:
            return wrapper(unpatched, *args, **kwargs)
        return unpatched(*args, **kwargs)

    function.__kwdefaults__ = {**(keywords or {}), "_patch": call}
    function.__code__ = _delegate.__code__.replace(co_name=code.co_name)
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords
