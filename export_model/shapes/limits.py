"""The largest inputs that we make or read, so that a slip of the finger is refused at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from export_model.errors import InputError

MOST_VALUES = 1 << 28
"""In all the inputs of one sample: 1 GiB in fp32."""
_LONGEST_AXIS = 1 << 24
_LONGEST_NAMED = {"height": 1 << 14, "width": 1 << 14, "batch": 1 << 16}


def check_axes(sizes: Mapping[str, int]) -> None:
    for axis, size in sizes.items():
        limit = _LONGEST_NAMED.get(axis, _LONGEST_AXIS)
        if not 1 <= size <= limit:
            raise InputError(
                f"A {axis} of {size:,} is outside the limit, which is 1 to {limit:,}.",
                "Give a smaller size." if size > 0 else "Give a size of at least 1.",
            )


def check_values(shapes: Iterable[Sequence[int]], what: str) -> None:
    count = sum(map(math.prod, shapes))
    if count > MOST_VALUES:
        raise InputError(
            f"{what} would hold {count:,} values, and the limit is {MOST_VALUES:,}.",
            "Use smaller sizes.",
        )
