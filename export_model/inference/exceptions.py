"""Telling an exception of ours from one of the library whose pipeline we run."""

from __future__ import annotations

import traceback

_RELAYS = ("__torch_function__", "call_entry")
"""Our functions that only pass a pipeline's own call on."""


def is_ours(error: BaseException) -> bool:
    """Whether our code raised it. Such an error says nothing of what the model can do."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_inside = frame.f_globals.get("__name__", "").startswith("export_model.")
    return is_inside and frame.f_code.co_name not in _RELAYS
