"""Comparing detections as sets: pairing the rows of a detector's outputs, and judging each pair.

The columns are told apart by their data. Four that are always two corners are a box, and one that
has only whole numbers is a label. Callers take the first rows as the best, so the order may differ
only where the export is sorted by its own scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from export_model.shapes.arrays import Arrays
from export_model.validation.metrics import measures

_MOST_PAIRED = 4096
"""More rows than this are compared in their order."""
_SMALLEST_BOX = 0.02
"""A box counts as at least this fraction of the largest coordinate."""
_SAME_OBJECT = 0.25
"""Two boxes show the same object if no side differs by over this fraction of the box's size."""
_OTHER_LABEL = 1e3
_TIED_SCORES = 1e-4
_MASK_PIXELS, _MASK_SHARE = 2, 0.01
"""So many of a binary mask's pixels may differ, or this share of its area if that is more."""


class Figures(NamedTuple):
    """What pairing shows of one output."""

    problem: str = ""
    worst_psnr: float | None = None
    detections: int | None = None
    unpaired: int | None = None
    """Of the `detections` of both sides, how many show an object that the other side lacks."""


class _Column(NamedTuple):
    output: str
    actual: np.ndarray
    expected: np.ndarray
    scale: np.ndarray | None
    """What each expected row's error is relative to. A label has none, and must be equal."""
    is_side: bool = False


def pair_detections(
    groups: Sequence[Sequence[str]], actual: Arrays, expected: Arrays
) -> tuple[Arrays, dict[str, Figures]]:
    """Return `actual` with its detections in the reference's order, and each output's figures.

    `groups` names the outputs of each selection, such as each image's NMS.
    """
    actual, figures = dict(actual), dict[str, Figures]()
    for names in _by_boxes(groups, actual, expected):
        axes = _row_axes(expected[names[0]])
        ours, theirs = (
            {
                x: side[x].reshape(math.prod(side[x].shape[:axes]), *side[x].shape[axes:])
                for x in names
            }
            for side in (actual, expected)
        )
        columns = _columns(ours, theirs)
        if axes == 2:  # a box must stay with its image
            own, right = (np.indices(x[names[0]].shape[:2])[0].ravel() for x in (actual, expected))
            columns.append(_Column(names[0], own, right, None))
        order, problem = _pairs(columns), ""
        detections, unpaired = _count(columns, order)
        if len(ours[names[0]]) == len(order):
            if not _is_sorted(columns, order, len(expected[names[0]]) if axes == 2 else 1):
                order = np.arange(len(order))
                if not unpaired and _count(columns, order)[1]:
                    problem = "has its detections in another order"
            actual |= {name: ours[name][order].reshape(actual[name].shape) for name in names}
            figures |= {x: _figures(x, columns, order, ours[x][order], theirs[x]) for x in names}
        else:
            problem = f"has {len(ours[names[0]])} detections in place of {len(order)}"
        if problem:
            figures |= dict.fromkeys(names, Figures(problem))
        figures[names[0]] = figures[names[0]]._replace(detections=detections, unpaired=unpaired)
    return actual, figures


def worst_value_psnr(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the PSNR of the one value with the largest error."""
    valid = measures.valid_values(expected)
    error = np.nan_to_num(np.abs(actual[valid] - expected[valid].astype(float)))
    peak = float(np.abs(expected[valid]).max(initial=0))
    return round(measures.decibels(peak, float(error.max(initial=0))), 2)


def _row_axes(boxes: np.ndarray) -> int:
    """Count the axes that number the detections: two in [batch, boxes, columns]."""
    return 2 if boxes.ndim == 3 and _may_be_boxes(boxes) else 1


def _may_be_boxes(array: np.ndarray) -> bool:
    return array.ndim in (2, 3) and array.shape[-1] >= 4


def _by_boxes(groups: Sequence[Sequence[str]], actual: Arrays, expected: Arrays) -> list[list[str]]:
    """Return each output of boxes, followed by the outputs that have a row for each of them.

    An output is never paired alone beside them, or a label could belong to the wrong box.
    """

    def is_comparable(name: str) -> bool:
        if name not in actual or name not in expected or expected[name].dtype.kind not in "biuf":
            return False
        return actual[name].ndim == expected[name].ndim > 0

    def follows(name: str, boxes: str) -> bool:
        axes = _row_axes(expected[boxes])
        has_rows = all(x[name].shape[:axes] == x[boxes].shape[:axes] for x in (actual, expected))
        return has_rows and actual[name].shape[axes:] == expected[name].shape[axes:]

    groups = [list(filter(is_comparable, group)) for group in groups]
    leaders = {}
    for index, group in enumerate(groups):
        boxes = [name for name in group if _may_be_boxes(expected[name]) and follows(name, name)]
        if boxes:
            leaders[index] = min(boxes, key=lambda name: expected[name].shape[-1])
    leaders = leaders or dict(enumerate([x for y in groups for x in y if follows(x, x)][:1]))
    members = {leader: [leader] for leader in leaders.values()}
    for index, group in enumerate(groups):
        candidates = [leaders[index]] if index in leaders else list(members)
        for name in (name for name in group if name not in members):
            if leader := next((x for x in candidates if follows(name, x)), None):
                members[leader].append(name)
    return list(members.values())


def _columns(actual: Arrays, expected: Arrays) -> list[_Column]:
    """Split the outputs that have a few numbers for each detection. The first may hold boxes."""
    columns = []
    for index, name in enumerate(name for name in expected if expected[name].ndim <= 2):
        width = math.prod(expected[name].shape[1:])
        ours, theirs = (
            np.nan_to_num(x[name].astype(float), nan=0, posinf=0, neginf=0).reshape(
                len(x[name]), width
            )
            for x in (actual, expected)
        )
        sides, sizes = _find_boxes(theirs) if index == 0 else (range(0), None)
        for at, (a, b) in enumerate(zip(ours.T, theirs.T, strict=True)):
            scale = np.full(len(b), np.abs(b).max(initial=1))
            is_label = _is_whole(a) and _is_whole(b)
            scale_or_none = sizes if at in sides else None if is_label else scale
            columns.append(_Column(name, a, b, scale_or_none, at in sides))
    return columns or [_means(actual, expected)]


def _means(actual: Arrays, expected: Arrays) -> _Column:
    """Stand in for boxes, where there are only masks or crops. No output is judged by it."""
    name = next(iter(expected))
    ours, theirs = (
        np.nan_to_num(x.astype(float), posinf=0, neginf=0).mean(tuple(range(1, x.ndim)))
        for x in (actual[name], expected[name])
    )
    return _Column("", ours, theirs, np.full(len(theirs), np.abs(theirs).max(initial=1)))


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _find_boxes(rows: np.ndarray) -> tuple[range, np.ndarray | None]:
    """Return the four columns that are boxes, if there are such, and each box's longer side."""
    windows = {start: rows[:, start : start + 4] for start in range(min(rows.shape[1] - 3, 4))}
    corners = [start for start, x in windows.items() if (x[:, 2:] >= x[:, :2]).all()]
    if not corners and rows.shape[1] != 4:
        return range(0), None
    start = min(
        corners or [0], key=lambda i: (sum(map(_is_whole, windows[i].T)), -np.abs(windows[i]).sum())
    )
    boxes = windows[start]
    extents = boxes[:, 2:] - boxes[:, :2] if corners else boxes[:, 2:]
    least = _SMALLEST_BOX * (np.abs(boxes).max(initial=0) or 1)
    return range(start, start + 4), np.maximum(np.abs(extents).max(1), least)


def _errors(column: _Column, rows: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Return the relative errors between these expected rows and those actual ones."""
    error = np.abs(column.actual[partners] - column.expected[rows])
    return np.asarray(
        _OTHER_LABEL * (error > 0) if column.scale is None else error / column.scale[rows]
    )


def _pairs(columns: Sequence[_Column]) -> np.ndarray:
    """Give each expected row its nearest actual one that is still free, or -1 if none is left."""
    rows, free = np.arange(len(columns[0].expected)), np.arange(len(columns[0].actual))
    order = np.where(rows < len(free), rows, -1)
    if max(len(rows), len(free)) > _MOST_PAIRED:
        return order
    costs = 1e-12 * np.abs(rows[:, None] - free)  # equal rows, such as padding, keep their order
    for column in columns:
        # A box with another label is still paired with its own place, so that the fault is named.
        costs = costs + np.minimum(_errors(column, rows[:, None], free), 1)
    order[:] = -1
    while costs.size:
        nearest = costs.argmin(1)
        is_mutual = costs.argmin(0)[nearest] == np.arange(len(rows))
        order[rows[is_mutual]] = free[nearest[is_mutual]]
        costs = np.delete(costs[~is_mutual], nearest[is_mutual], axis=1)
        rows, free = rows[~is_mutual], np.delete(free, nearest[is_mutual])
    return order


def _is_sorted(columns: Sequence[_Column], order: np.ndarray, images: int) -> bool:
    """Tell whether the reference is sorted by a score, and each image's detections still are."""

    def descends(scores: np.ndarray) -> bool:
        return bool((np.diff(scores.reshape(images, -1)) <= 0).all())

    def still_descends(scores: _Column) -> bool:
        only_ties_moved = np.allclose(scores.expected[order], scores.expected, _TIED_SCORES, 0)
        return only_ties_moved or descends(scores.actual)

    if not order.size:
        return True
    numbers = (x for x in columns if x.output and x.scale is not None and not x.is_side)
    sorted_by = [x for x in numbers if descends(x.expected) and np.ptp(x.expected) > 0]
    return bool(sorted_by) and all(map(still_descends, sorted_by))


def _count(columns: Sequence[_Column], order: np.ndarray) -> tuple[int, int]:
    """Count the detections, and those with no box of the same label near them on the other side."""
    sides = [column for column in columns if column.is_side]
    ours, theirs = np.ones(len(columns[0].actual), bool), np.ones(len(order), bool)
    if sides:  # rows of padding have no extent
        ours = np.ptp([column.actual for column in sides], axis=0) > 0
        theirs = np.ptp([column.expected for column in sides], axis=0) > 0
    rows = np.flatnonzero(theirs & (order >= 0))
    is_found = ours[order[rows]]
    for column in columns:
        if column.is_side or column.scale is None or not sides:
            is_found &= _errors(column, rows, order[rows]) <= _SAME_OBJECT
    detections = int(ours.sum() + theirs.sum())
    return detections, detections - 2 * int(is_found.sum())


def _figures(
    name: str,
    columns: Sequence[_Column],
    order: np.ndarray,
    actual: np.ndarray,
    expected: np.ndarray,
) -> Figures:
    """Judge each detection alone, since an average would hide one among hundreds."""
    if expected.ndim > 2:
        return _mask_figures(actual, expected)
    worst, rows = 0.0, np.arange(len(order))
    for column in (column for column in columns if column.output == name):
        errors = _errors(column, rows, order)
        if column.scale is None and errors.any():
            return Figures(
                f"has another label in {np.count_nonzero(errors)} of {len(rows)} detections"
            )
        worst = max(worst, errors.max(initial=0))
    return Figures(worst_psnr=round(measures.decibels(1, worst), 2))


def _mask_figures(actual: np.ndarray, expected: np.ndarray) -> Figures:
    """Measure each detection's mask or keypoints, where either side is not zero."""
    worst, peak = 0.0, float(np.abs(expected[np.isfinite(expected)].astype("f")).max(initial=0))
    for ours, theirs in zip(actual, expected, strict=True):
        area = ((ours != 0) | (theirs != 0)) & np.isfinite(ours) & np.isfinite(theirs)
        error = ours[area].astype(float) - theirs[area]
        if expected.dtype.kind == "f":
            worst = max(worst, measures.rms(error))
        elif (wrong := np.count_nonzero(error)) > max(_MASK_PIXELS, _MASK_SHARE * error.size):
            return Figures(f"differs in {wrong} of the {error.size} values of one detection")
    return Figures(worst_psnr=round(measures.decibels(peak, worst), 2))
