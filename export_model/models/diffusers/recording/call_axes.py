"""Finding the dynamic axes of a recorded call, from how its shapes change from run to run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

BASE = "base"
"""The run from which each of the others differs in one thing, which is its name."""
FACTORS = ("batch", "frames", "height", "width", "sequence")
Sizes = tuple[int, ...]
"""One axis's size in each call."""
Place = tuple[str, int]


def causes(sizes: Sizes, runs: Sequence[str]) -> list[str]:
    """The factors that give the axis a size which it does not have in the base run.

    The other factors of a video are tried at both of its lengths.
    """

    def seen(*names: str) -> set[int]:
        return {size for size, run in zip(sizes, runs, strict=True) if run in names}

    usual = {
        factor: seen(BASE) if factor == "frames" else seen(BASE, "frames") for factor in FACTORS
    }
    return [factor for factor in FACTORS if usual[factor] and seen(factor) - usual[factor]]


def label_axes(sizes: Mapping[Place, Sizes], runs: Sequence[str]) -> dict[Place, str]:
    """A name for each axis that varies, or its formula in other names, such as "2 * height"."""
    named: dict[str, Sizes] = {}
    labels: dict[Sizes, str] = {}
    for each in sorted({x for x in sizes.values() if len(set(x)) > 1}, key=lambda x: (sum(x), x)):
        label = _formula(each, named)
        if label is None:
            stem = _name(each, runs)
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            label = next(name for name in itertools.chain([stem], numbered) if name not in named)
            named[label] = each
        labels[each] = label
    return {place: labels[each] for place, each in sizes.items() if each in labels}


def _name(sizes: Sizes, runs: Sequence[str]) -> str:
    found = causes(sizes, runs)
    if len({"frames", "height", "width"} & set(found)) > 1:
        return "tokens"
    # The batch's run has other prompts too.
    return "sequence" if "sequence" in found or not found else found[-1]


def _formula(sizes: Sizes, named: Mapping[str, Sizes]) -> str | None:
    """A whole multiple of a product of named axes, plus a constant."""
    groups = (x for count in (1, 2, 3) for x in itertools.combinations(named, count))
    for names in groups:
        product = [math.prod(each) for each in zip(*(named[name] for name in names), strict=True)]
        if max(product) == min(product):
            continue
        slope = (max(sizes) - min(sizes)) // (max(product) - min(product))
        offsets = {size - slope * value for size, value in zip(sizes, product, strict=True)}
        # Any two points lie on a line, so a constant needs a third.
        if slope and len(offsets) == 1 and (offsets == {0} or len(set(product)) > 2):
            (offset,) = offsets
            text = " * ".join([str(slope)] * (slope > 1) + list(names))
            return f"{text} {'-+'[offset > 0]} {abs(offset)}" if offset else text
    return None
