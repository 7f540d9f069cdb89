"""Telling a bug of ours from an exception of the library whose pipeline we run."""

from __future__ import annotations

import traceback

_FORWARDING_FUNCTIONS = ("__torch_function__", "invoke")


def is_internal_error(error: BaseException) -> bool:
    """Return whether our code raised it, other than by forwarding a pipeline's own call."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_in_package = frame.f_globals.get("__name__", "").startswith("export_model.")
    return is_in_package and frame.f_code.co_name not in _FORWARDING_FUNCTIONS
