"""Finding the dynamic axes of recorded calls, from how their shapes change between probe runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import torch

from export_model.models.diffusers.recording.runs import BASE, Call

_PROBED = ("batch", "frames", "height", "width", "sequence")
AxisSizes = tuple[int, ...]
"""One axis's size in each call."""
ArgumentAxis = tuple[str, int]
"""An argument's path, and the index of an axis."""


def axis_sizes(calls: Sequence[Call]) -> dict[ArgumentAxis, AxisSizes]:
    values = [call.by_path for call in calls]
    return {
        (path, axis): tuple(arguments[path].shape[axis] for arguments in values)
        for path, value in values[0].items()
        for axis in range(value.ndim if isinstance(value, torch.Tensor) else 0)
    }


def depends_on(sizes: AxisSizes, runs: Sequence[str]) -> list[str]:
    """Return the probe runs in which the axis has a size that it lacks in the base run."""

    def sizes_in(*names: str) -> set[int]:
        return {size for size, run in zip(sizes, runs, strict=True) if run in names}

    def differs(run: str) -> bool:
        # The other sizes of a video are probed at both of its lengths.
        base = sizes_in(BASE) if run == "frames" else sizes_in(BASE, "frames")
        return bool(base and sizes_in(run) - base)

    return list(filter(differs, _PROBED))


def label_axes(
    axes: Mapping[ArgumentAxis, AxisSizes], runs: Sequence[str]
) -> dict[ArgumentAxis, str]:
    """Give each axis that varies a name, or a formula in other names, such as "2 * height"."""
    named: dict[str, AxisSizes] = {}
    labels: dict[AxisSizes, str] = {}
    varying = {sizes for sizes in axes.values() if len(set(sizes)) > 1}
    for sizes in sorted(varying, key=lambda sizes: (sum(sizes), sizes)):
        label = _formula(sizes, named)
        if label is None:
            stem = _name(depends_on(sizes, runs))
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            label = next(name for name in itertools.chain([stem], numbered) if name not in named)
            named[label] = sizes
        labels[sizes] = label
    return {axis: labels[sizes] for axis, sizes in axes.items() if sizes in labels}


def _name(runs: list[str]) -> str:
    """Name an axis after the probe runs that change it. The batch run has other prompts too."""
    if len({"frames", "height", "width"} & set(runs)) > 1:
        return "tokens"
    return "sequence" if "sequence" in runs or not runs else runs[-1]


def _formula(sizes: AxisSizes, named: Mapping[str, AxisSizes]) -> str | None:
    """Express the sizes as a whole multiple of a product of named axes, plus a constant."""
    for names in (names for count in (1, 2, 3) for names in itertools.combinations(named, count)):
        product = list(map(math.prod, zip(*(named[name] for name in names), strict=True)))
        if max(product) == min(product):
            continue
        slope = (max(sizes) - min(sizes)) // (max(product) - min(product))
        offsets = {size - slope * value for size, value in zip(sizes, product, strict=True)}
        # Any two points lie on a line, so a constant needs a third.
        if slope and len(offsets) == 1 and (offsets == {0} or len(set(product)) > 2):
            (offset,) = offsets
            text = " * ".join((str(slope), *names) if slope > 1 else names)
            return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else text
    return None
