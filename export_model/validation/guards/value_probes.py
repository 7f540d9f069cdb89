"""Value probes: one sample with zeros, ties, other magnitudes, large integers or NaN in it.

Each probe carries the range that excludes it. If the input scaled by 8 passes, and scaled by 32
overflows fp16, the domain limits its RMS to 8 times the largest that the samples have.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from export_model.data.cases import ValueProbe
from export_model.graph.analysis import input_uses
from export_model.report import ValueRange
from export_model.shapes import value_ranges
from export_model.validation.guards.input_values import InputValues

Probes = Iterator[ValueProbe]

_SCALES_UP, _SCALES_DOWN = (1.5, 3, 8, 32, 256, 4096), (1 / 2, 1 / 4, 1 / 16, 1 / 256, 1 / 65536)
_FEWER_SCALES_UP, _FEWER_SCALES_DOWN = (3, 8, 32), (1 / 4, 1 / 16, 1 / 256)
"""For a library's model, and for any whose runs are costly."""
_ORDINARY_SCALE_UP, _ORDINARY_SCALE_DOWN = 3, 1 / 4
"""Real inputs are expected between these multiples of the samples' magnitude, as far as the
model's own preprocessing can give them."""
_OFFSETS = (32, 256, 4096)
_BEYOND_FP16 = 2.0**17
"""An export that is right at this RMS needs no limit."""
_LARGE_INTEGERS = (1 << 8, 1 << 12, 1 << 16, 1 << 24, 1 << 31, 1 << 42)
_MOST_PROBED_ALONE = 3


def all_probes(values: InputValues, is_lower_precision: bool, is_costly: bool) -> Probes:
    """Yield the probes that the export is run on. A model whose runs are costly gets fewer."""
    if values.floats:
        if is_lower_precision and not values.knows_inputs:
            yield from _as_the_first_layer_expects(values)
        fewer = is_costly or values.knows_inputs
        # In a lower precision, two inputs overflow when multiplied before either does alone.
        for names in [values.floats] if is_lower_precision or fewer else _groups(values.floats):
            yield from _scaled_up(values, names, _FEWER_SCALES_UP if fewer else _SCALES_UP)
            yield from _scaled_down(values, names, _FEWER_SCALES_DOWN if fewer else _SCALES_DOWN)
        yield from _one_not_finite(values)
        if not fewer:
            yield from _many_not_finite(values)
            yield from _with_offsets(values)
        if not is_costly:
            yield from _ties(values)
            yield from _negated(values)
    yield from _zeros(values)
    if not values.knows_inputs:
        for name in values.integers:
            yield from _large_integers(values, name)


def ids_outside_tables(values: InputValues) -> Probes:
    """Yield an id of -1, and the first ones past each end of the table that the ids index.

    PyTorch's embedding raises on them. ONNX counts -1 from the end, and a GPU's Gather gives some
    row, or zeros, for any other.
    """
    for name in values.integers:
        rows = input_uses.table_rows(values.graph_inputs[name], all_of_them=True)
        array = values.base[name]
        if not rows:
            continue
        bounds, seen = np.iinfo(array.dtype), values.observed[name]
        for id_, limit in (
            (-1, ValueRange(minimum=0)),
            (-rows - 1, ValueRange(minimum=-rows)),
            (rows, ValueRange(maximum=rows - 1)),
        ):
            excludes_no_sample = all(
                value_ranges.within_ranges({name: x}, {name: limit}) for x in seen
            )
            if bounds.min <= id_ <= bounds.max and excludes_no_sample:
                changes = {name: _with_one(array, id_)}
                yield ValueProbe(f"with an id of {id_}", changes, {name: limit})


def whole_numbers(values: InputValues) -> Iterator[tuple[ValueProbe, ValueProbe]]:
    """Yield the same numbers as floats and as integers, which a model may scale differently."""
    for names in [] if values.knows_inputs else _groups(values.floats):
        floats = {name: np.asarray(values.scaled_to(name, 9).round()) for name in names}
        integers = {name: array.astype(np.int64) for name, array in floats.items()}
        limits = dict.fromkeys(names, ValueRange(integers=False))
        yield ValueProbe("in whole numbers", floats), ValueProbe("as integers", integers, limits)


def _scaled_up(values: InputValues, names: Sequence[str], factors: Sequence[float]) -> Probes:
    largest = {name: values.max_rms(name) for name in names}
    ordinary = min(_ORDINARY_SCALE_UP, max(map(values.largest_scale, names)))
    factors = sorted({ordinary, *factors})
    last = max(4 * factors[-1], _BEYOND_FP16 / min(largest.values()))
    for previous, factor in zip((1, *factors), (*factors, last), strict=True):
        changes, limits, peaks = {}, {}, {}
        for name, rms in largest.items():
            changes[name] = values.scaled_to(name, factor * rms)
            limits[name] = ValueRange(max_rms=_rounded_up(previous * rms))
            # Real text encoders give a few values in the hundreds, which synthetic samples lack.
            if name == names[0] or not values.knows_inputs:
                peak = max(values.absmax(name), np.abs(values.scaled_to(name, rms)).max().item())
                peak = _rounded_up(previous * peak)
                peaks[name] = ValueRange(minimum=-peak, maximum=peak)
        label = f"with {', '.join(names)} scaled by {factor:.4g}"
        yield ValueProbe(label, changes, limits, factor <= ordinary, overflow_limits=peaks)


def _scaled_down(values: InputValues, names: Sequence[str], factors: Sequence[float]) -> Probes:
    for previous, factor in zip((1, *factors), factors, strict=False):
        changes, limits = {}, {}
        for name in names:
            smallest, items = values.min_rms(name), value_ranges.item_rms(values.base[name])
            changes[name] = values.scaled_to(name, factor * smallest * items.max() / items.min())
            limits[name] = ValueRange(min_rms=-_rounded_up(-previous * smallest))
        label = f"with {', '.join(names)} scaled by 1/{1 / factor:g}"
        yield ValueProbe(label, changes, limits, is_ordinary=factor >= _ORDINARY_SCALE_DOWN)


def _with_offsets(values: InputValues) -> Probes:
    """Add an offset, as air pressure has. Rounding loses the signal before a norm can center it."""
    for previous, factor in zip((_ORDINARY_SCALE_UP, *_OFFSETS), _OFFSETS, strict=False):
        changes, limits = {}, {}
        for name in values.floats:
            array, rms = values.base[name], values.max_rms(name)
            changes[name] = np.asarray(array + factor * rms, array.dtype)
            limits[name] = ValueRange(max_offset=_rounded_up(previous * rms))
        yield ValueProbe(f"with an offset of {factor} times its RMS", changes, limits)


def _one_not_finite(values: InputValues) -> Probes:
    for label, value, limit in (
        ("a NaN", math.nan, ValueRange(nan=False)),
        ("an infinity", math.inf, ValueRange(infinity=False)),
        ("a negative infinity", -math.inf, ValueRange(infinity=False)),
    ):
        changes = {name: _with_one(values.base[name], value) for name in values.floats}
        yield ValueProbe(f"with {label}", changes, dict.fromkeys(changes, limit))


def _many_not_finite(values: InputValues) -> Probes:
    """Probe input by input, since a NaN from one would hide that the graph loses another's."""
    for label, choices, limit in (
        ("NaN", [math.nan], ValueRange(nan=False)),
        ("infinities", [math.inf, -math.inf], ValueRange(infinity=False)),
    ):
        for names in _groups(values.floats):
            changes = {}
            for name in names:
                array, rng = values.base[name], values.rng
                chance, special = rng.random(array.shape), rng.choice(choices, array.shape)
                chosen = chance <= max(0.1, np.min(chance))
                changes[name] = np.asarray(np.where(chosen, special, array), array.dtype)
            where = f"in many places of {', '.join(names)}"
            yield ValueProbe(f"with {label} {where}", changes, dict.fromkeys(names, limit))


def _zeros(values: InputValues) -> Probes:
    observed = values.observed
    for names in _groups(values.floats if values.knows_inputs else list(observed)):
        unseen = [x for x in names if not any(map(value_ranges.has_item_of_zeros, observed[x]))]
        if unseen:
            label = f"with zeros for {', '.join(names)}"
            changes = {name: np.zeros_like(values.base[name]) for name in names}
            limits = dict.fromkeys(unseen, ValueRange(zeros=False))
            yield ValueProbe(label, changes, limits, is_ordinary=True, is_constant=True)


def _ties(values: InputValues) -> Probes:
    rounded, constant, limits = {}, {}, {}
    for name in values.floats:
        array = values.base[name]
        spread = array.std(dtype=np.float64) or value_ranges.max_item_rms(array)
        step = 2.0 ** round(math.log2(spread))
        rounded[name] = np.asarray(np.round(array / step) * step + 0.0, array.dtype)
        level = min(values.absmax(name), 2 * values.max_rms(name))
        constant[name] = np.full_like(array, -level if values.minimum(name) < 0 else level)
        if array.size > 1 and not any(map(value_ranges.is_constant, values.observed[name])):
            limits[name] = ValueRange(constant=False)
    yield ValueProbe("rounded to a few values", rounded, is_ordinary=True)
    label = "with one value throughout"
    yield ValueProbe(label, constant, limits, is_ordinary=True, is_constant=True)


def _negated(values: InputValues) -> Probes:
    names = [name for name in values.floats if values.minimum(name) >= 0]
    if names and not values.knows_inputs:
        changes = {name: np.asarray(-values.base[name]) for name in names}
        limits = dict.fromkeys(names, ValueRange(minimum=0))
        yield ValueProbe("negated", changes, limits, is_ordinary=True)


def _large_integers(values: InputValues, name: str) -> Probes:
    array, previous = values.base[name], int(values.absmax(name))
    if previous <= 1 and "mask" in name.lower():
        return
    for top in _LARGE_INTEGERS:
        if previous < top <= np.iinfo(array.dtype).max:
            shifted = np.asarray(array.astype(np.int64) + (top - int(array.max())), array.dtype)
            limits = {name: ValueRange(minimum=-previous, maximum=previous)}
            label = f"with {name} up to {top}"
            yield ValueProbe(label, {name: shifted}, limits, is_ordinary=top <= 1 << 8)
            previous = top


def _as_the_first_layer_expects(values: InputValues) -> Probes:
    """Use the mean and deviation of each feature that the first layer's weights imply."""
    changes = {}
    for name in values.floats:
        implied = input_uses.expected_distribution(values.graph_inputs[name])
        if implied is not None:
            mean, std = implied
            if std.max() > 4 * std.min() or mean.any():
                changes[name] = values.normal(name, mean, std)
    if changes:
        yield ValueProbe("on the scales that its first layer expects", changes, is_ordinary=True)


def _groups(names: Sequence[str]) -> list[Sequence[str]]:
    """Return the first few inputs each alone, and the rest together."""
    groups = [*([name] for name in names[:_MOST_PROBED_ALONE]), names[_MOST_PROBED_ALONE:]]
    return [group for group in groups if group]


def _with_one(array: np.ndarray, value: float) -> np.ndarray:
    """Return a copy with this value in the middle of its first item."""
    copy = array.copy()
    copy[(0, *(size // 2 for size in array.shape[1:]))[: array.ndim]] = value
    return copy


def _rounded_up(number: float) -> float:
    """Round up to three digits, far enough that fp32's own rounding cannot pass the result."""
    return float(f"{number + abs(number) * 0.006:.3g}")
