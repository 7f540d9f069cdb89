"""Limits on the inputs that we make or read, so that a mistyped size is refused at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from export_model.errors import InputError

MAX_ELEMENTS = 1 << 28
"""The most elements in all the inputs of one sample, which is 1 GiB in fp32."""
_MAX_SIZE = 1 << 24
_MAX_SIZE_BY_AXIS = {"height": 1 << 14, "width": 1 << 14, "batch": 1 << 16}


def check_axis_sizes(sizes: Mapping[str, int]) -> None:
    """Refuse a size that is under 1, or over the limit for its axis."""
    for axis, size in sizes.items():
        limit = _MAX_SIZE_BY_AXIS.get(axis, _MAX_SIZE)
        if not 1 <= size <= limit:
            raise InputError(
                f"A {axis} of {size:,} is outside the limit, which is 1 to {limit:,}.",
                "Give a smaller size." if size > 0 else "Give a size of at least 1.",
            )


def check_element_count(shapes: Iterable[Sequence[int]], what: str) -> None:
    """Refuse arrays that hold too many elements in all. `what` names them in the error."""
    count = sum(map(math.prod, shapes))
    if count > MAX_ELEMENTS:
        raise InputError(
            f"{what} would hold {count:,} values, and the limit is {MAX_ELEMENTS:,}.",
            "Use smaller sizes.",
        )
