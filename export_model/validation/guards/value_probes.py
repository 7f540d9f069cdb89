"""Choosing the values at which faults hide: zeros, ties, other loudnesses, large integers, NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from export_model.data import augmentation
from export_model.graph import query as q
from export_model.graph.analysis import input_uses
from export_model.report import ValueRange
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import PAST
from export_model.shapes.value_ranges import has_item_of_zeros, is_constant, loudness, loudnesses

ALLOWANCE_DB = 6.0
"""How far under the thresholds a probe may be: twice the error. A plan is tuned to real samples."""
Ranges = Mapping[str, ValueRange]

_LOUDER = (1.5, 3, 8, 32, 256, 4096)
_QUIETER = (1 / 2, 1 / 4, 1 / 16, 1 / 256, 1 / 65536)
_FEWER_LOUDER, _FEWER_QUIETER = (3, 8, 32), (1 / 4, 1 / 16, 1 / 256)
"""For a library's model, and for any whose runs are costly."""
_OFFSETS = (32, 256, 4096)
_ORDINARY = (1 / 4, 3)
"""Inputs between these multiples of the samples' loudness are to be expected."""
_LOUDEST = 2.0**17
"""An RMS beyond fp16's range. An export that is right there has no limit."""
_LARGE_INTEGERS = (1 << 8, 1 << 12, 1 << 16, 1 << 24, 1 << 31, 1 << 42)
_MOST_APART = 3


@dataclass(frozen=True, eq=False)
class Probe:
    label: str
    changes: Arrays
    """The inputs that differ from the sample's."""
    exclusion: Ranges = field(default_factory=dict)
    """The ranges that leave out such values. Without any, a failure here fails the export."""
    is_ordinary: bool = False
    """Whether the precision plan is repaired for its sake, before its values are left out."""
    on_overflow: Ranges = field(default_factory=dict)
    """Further ranges, for a result that is not finite: one large value may be enough for that."""
    is_flat: bool = False
    """Whether an input has one value throughout, so that the result may be only rounding noise."""


def intersection(all_ranges: Iterable[Ranges]) -> dict[str, ValueRange]:
    found: dict[str, ValueRange] = {}
    for ranges in all_ranges:
        for name, accepted in ranges.items():
            found[name] = _both(found.get(name, ValueRange()), accepted)
    return found


def _both(a: ValueRange, b: ValueRange) -> ValueRange:
    def known(*limits: float | None) -> list[float]:
        return [limit for limit in limits if limit is not None]

    return ValueRange(
        minimum=max(known(a.minimum, b.minimum), default=None),
        maximum=min(known(a.maximum, b.maximum), default=None),
        min_rms=max(known(a.min_rms, b.min_rms), default=None),
        max_rms=min(known(a.max_rms, b.max_rms), default=None),
        max_offset=min(known(a.max_offset, b.max_offset), default=None),
        constant=a.constant and b.constant,
        zeros=a.zeros and b.zeros,
        integers=a.integers and b.integers,
        nan=a.nan and b.nan,
        infinity=a.infinity and b.infinity,
    )


class ValueProbes:
    """Variations of one sample, the `base`. Limits are multiples of what all `samples` reach."""

    def __init__(
        self, graph: ir.Graph, base: Arrays, samples: Sequence[Arrays], meanings_known: bool
    ) -> None:
        """With `meanings_known`, as in a library's model, only images, sounds and hidden states
        vary: its masks, positions and timesteps already have the values that they can have.
        """
        self._inputs = {q.name_of(x): x for x in graph.inputs if x.name in base}
        self._meanings_known = meanings_known
        self._rng = np.random.default_rng(0)
        self._given, self.base = base, augmentation.with_variation(base)
        free = [name for name in self._inputs if self._may_vary(name, samples)]
        self._seen = {
            name: [each[name] for each in (self.base, *samples) if each[name].size] for name in free
        }
        self._floats = [x for x in free if base[x].dtype.kind == "f" and self._is_signal(x)]
        self.left_alone = [
            name
            for name, array in base.items()
            if name not in free and array.size and not (meanings_known or name.startswith(PAST))
        ]
        self._integers = [x for x in free if base[x].dtype.kind in "iu"]

    def _may_vary(self, name: str, samples: Sequence[Arrays]) -> bool:
        array, value = self.base[name], self._inputs[name]
        if not array.size or array.dtype.kind not in "biuf" or name.startswith(PAST):
            return False
        is_finite = all(np.isfinite(each[name]).all() for each in (self.base, *samples))
        return is_finite and not input_uses.sets_amount_of_work(value)

    def _is_signal(self, name: str) -> bool:
        array = self.base[name]
        is_whole = bool((array == array.round()).all())
        is_mask = array.size > 1 and is_whole and array.min() >= 0 and array.max() <= 1
        if is_mask or not array.any() or input_uses.is_additive_mask(self._inputs[name]):
            return False
        if not self._meanings_known:
            return True
        first = next(iter(self.base.values()))
        return array.ndim > 1 and array.shape[:1] == first.shape[:1] and not is_whole

    def negative_ids(self) -> Iterator[Probe]:
        """ONNX counts a negative index from a table's end, where PyTorch's embedding raises."""
        for name in self._integers:
            is_signed = self.base[name].dtype.kind == "i"
            if is_signed and input_uses.table_rows(self._inputs[name]) and self._least(name) >= 0:
                changes = {name: _with_one(self.base[name], -1)}
                yield Probe("with an id of -1", changes, {name: ValueRange(minimum=0)})

    def whole_numbers(self) -> Iterator[tuple[Probe, Probe]]:
        """The same numbers as floats and as integers, which a model may scale differently."""
        for names in [] if self._meanings_known else _apart(self._floats):
            whole = {name: np.asarray(self._at(name, 9).round()) for name in names}
            integers = {name: array.astype(np.int64) for name, array in whole.items()}
            excluded = dict.fromkeys(names, ValueRange(integers=False))
            yield Probe("in whole numbers", whole), Probe("as integers", integers, excluded)

    def all(self, is_rounded: bool, is_costly: bool) -> Iterator[Probe]:
        """`is_rounded` for a lower precision. A model whose runs are costly gets fewer."""
        if self._floats:
            if is_rounded and not self._meanings_known:
                yield from self._as_the_first_layer_expects()
            takes_fewer = is_costly or self._meanings_known
            # In a lower precision, a product of two inputs overflows before either does.
            are_together = is_rounded or takes_fewer
            for names in [self._floats] if are_together else _apart(self._floats):
                yield from self._louder(names, _FEWER_LOUDER if takes_fewer else _LOUDER)
                yield from self._quieter(names, _FEWER_QUIETER if takes_fewer else _QUIETER)
            yield from self._not_finite(in_many_places=not takes_fewer)
            if not takes_fewer:
                yield from self._shifted()
            if not is_costly:
                yield from self._ties()
                yield from self._negative()
        yield from self._zeros()
        if not self._meanings_known:
            yield from (probe for name in self._integers for probe in self._large_integers(name))

    def perturbed(self, inputs: Arrays, times: float) -> Arrays:
        """The floats with so many times the error of fp32's rounding, which breaks every tie."""
        rng, found = np.random.default_rng(0), dict(inputs)
        for name in self._floats:
            array = inputs[name]
            finite = np.where(np.isfinite(array), array, 0)
            scale = np.where(finite != 0, np.abs(finite), loudness(finite) or self._loudest(name))
            noise = rng.uniform(-2, 2, array.shape) * 2.0**-22 * times * scale
            found[name] = np.asarray(array + noise, array.dtype)
        return found

    def _loudest(self, name: str) -> float:
        return max(map(loudness, self._seen[name]))

    def _quietest(self, name: str) -> float:
        return min(loudnesses(each).min(initial=math.inf) for each in self._seen[name])

    def _least(self, name: str) -> float:
        return min(each.min().item() for each in self._seen[name])

    def _peak(self, name: str) -> float:
        return max(np.abs(each.astype(np.float64)).max().item() for each in self._seen[name])

    def _at(self, name: str, rms: float) -> np.ndarray:
        array = self.base[name]
        with np.errstate(over="ignore"):
            return np.asarray(array.astype(np.float64) * (rms / loudness(array)), array.dtype)

    def _louder(self, names: Sequence[str], factors: Sequence[float]) -> Iterator[Probe]:
        loudest = {name: self._loudest(name) for name in names}
        last = max(4 * factors[-1], _LOUDEST / min(loudest.values()))
        for before, factor in zip((1, *factors), (*factors, last), strict=True):
            limits, peaks = {}, {}
            for name, rms in loudest.items():
                limits[name] = ValueRange(max_rms=_rounded_up(before * rms))
                peak = max(self._peak(name), np.abs(self._at(name, rms)).max().item())
                peak = _rounded_up(before * peak)
                # Real text encoders give a few values in the hundreds, which drawn samples lack.
                if name == names[0] or not self._meanings_known:
                    peaks[name] = ValueRange(minimum=-peak, maximum=peak)
            changes = {name: self._at(name, factor * rms) for name, rms in loudest.items()}
            label = f"with {', '.join(names)} scaled by {factor:.4g}"
            yield Probe(label, changes, limits, factor <= _ORDINARY[1], peaks)

    def _quieter(self, names: Sequence[str], factors: Sequence[float]) -> Iterator[Probe]:
        for before, factor in zip((1, *factors), factors, strict=False):
            changes, limits = {}, {}
            for name in names:
                quietest, base = self._quietest(name), loudnesses(self.base[name])
                changes[name] = self._at(name, factor * quietest * base.max() / base.min())
                limits[name] = ValueRange(min_rms=-_rounded_up(-before * quietest))
            label = f"with {', '.join(names)} scaled by 1/{1 / factor:g}"
            yield Probe(label, changes, limits, is_ordinary=factor >= _ORDINARY[0])

    def _shifted(self) -> Iterator[Probe]:
        """As air pressure is. Rounding takes the differences before a norm can take the offset."""
        loudest = {name: self._loudest(name) for name in self._floats}
        for before, factor in zip((_ORDINARY[1], *_OFFSETS), _OFFSETS, strict=False):
            changes, limits = {}, {}
            for name, rms in loudest.items():
                changes[name] = np.asarray(self.base[name] + factor * rms, self.base[name].dtype)
                limits[name] = ValueRange(max_offset=_rounded_up(before * rms))
            yield Probe(f"with an offset of {factor} times its RMS", changes, limits)

    def _not_finite(self, in_many_places: bool) -> Iterator[Probe]:
        for label, value, excluded in (
            ("a NaN", math.nan, ValueRange(nan=False)),
            ("an infinity", math.inf, ValueRange(infinity=False)),
            ("a negative infinity", -math.inf, ValueRange(infinity=False)),
        ):
            changes = {name: _with_one(self.base[name], value) for name in self._floats}
            yield Probe(f"with {label}", changes, dict.fromkeys(changes, excluded))
        if not in_many_places:
            return
        for label, values, excluded in (
            ("NaN", [math.nan], ValueRange(nan=False)),
            ("infinities", [math.inf, -math.inf], ValueRange(infinity=False)),
        ):
            for names in _apart(self._floats):  # or one input's would hide that another's is lost
                changes = {name: self._scattered(name, values) for name in names}
                where = f"in many places of {', '.join(names)}"
                yield Probe(f"with {label} {where}", changes, dict.fromkeys(names, excluded))

    def _scattered(self, name: str, values: Sequence[float]) -> np.ndarray:
        array = self.base[name]
        draws, special = self._rng.random(array.shape), self._rng.choice(values, array.shape)
        chosen = draws <= max(0.1, np.min(draws))
        return np.asarray(np.where(chosen, special, array), array.dtype)

    def _zeros(self) -> Iterator[Probe]:
        names = self._floats if self._meanings_known else list(self._seen)
        for group in _apart(names):
            unseen = [x for x in group if not any(map(has_item_of_zeros, self._seen[x]))]
            if unseen:
                yield Probe(
                    f"with zeros for {', '.join(group)}",
                    {name: np.zeros_like(self.base[name]) for name in group},
                    dict.fromkeys(unseen, ValueRange(zeros=False)),
                    is_ordinary=True,
                    is_flat=True,
                )

    def _ties(self) -> Iterator[Probe]:
        coarse, steady = {}, {}
        for name in self._floats:
            array = self.base[name]
            step = 2.0 ** round(math.log2(array.std(dtype=np.float64) or loudness(array)))
            coarse[name] = np.asarray(np.round(array / step) * step + 0.0, array.dtype)
            level = min(self._peak(name), 2 * self._loudest(name))
            steady[name] = np.full_like(array, -level if self._least(name) < 0 else level)
        yield Probe("rounded to a few values", coarse, is_ordinary=True)
        unseen = [
            x for x in steady if steady[x].size > 1 and not any(map(is_constant, self._seen[x]))
        ]
        excluded = dict.fromkeys(unseen, ValueRange(constant=False))
        yield Probe("with one value throughout", steady, excluded, is_ordinary=True, is_flat=True)

    def _negative(self) -> Iterator[Probe]:
        names = [] if self._meanings_known else [x for x in self._floats if self._least(x) >= 0]
        if names:
            changes = {name: np.asarray(-self.base[name]) for name in names}
            yield Probe("negated", changes, dict.fromkeys(names, ValueRange(minimum=0)), True)

    def _large_integers(self, name: str) -> Iterator[Probe]:
        array, before = self.base[name], int(self._peak(name))
        if before <= 1 and "mask" in name.lower():
            return
        for top in _LARGE_INTEGERS:
            if before < top <= np.iinfo(array.dtype).max:
                moved = np.asarray(array.astype(np.int64) + (top - int(array.max())), array.dtype)
                limits = {name: ValueRange(minimum=-before, maximum=before)}
                yield Probe(f"with {name} up to {top}", {name: moved}, limits, top <= 1 << 8)
                before = top

    def further_samples(self, count: int) -> Iterator[tuple[str, Arrays]]:
        """Labels and inputs: noise where the base has constants, and `count` that are like it."""
        if plain := [name for name in self._floats if self.base[name] is not self._given[name]]:
            noise = {name: self._normal(name, 0, 1) for name in plain}
            yield f"with noise for {', '.join(plain)}", self.base | noise
        for number in range(1, 1 + count * bool(self._floats)):
            floats = {name: self.base[name] for name in self._floats}
            spreads = {
                name: np.minimum(abs(x), x.std() or np.inf) / 3 for name, x in floats.items()
            }
            varied = {name: self._normal(name, x, spreads[name]) for name, x in floats.items()}
            yield f"varied ({number})", self.base | varied

    def _as_the_first_layer_expects(self) -> Iterator[Probe]:
        expected = {
            name: self._normal(name, *found)
            for name in self._floats
            if (found := input_uses.expected_distribution(self._inputs[name])) is not None
            and (found.spread.max() > 4 * found.spread.min() or found.mean.any())
        }
        if expected:
            yield Probe("on the scales that its first layer expects", expected, is_ordinary=True)

    def _normal(
        self, name: str, mean: np.ndarray | float, spread: np.ndarray | float
    ) -> np.ndarray:
        like = self.base[name]
        return np.asarray(mean + spread * self._rng.standard_normal(like.shape), like.dtype)


def _apart(names: Sequence[str]) -> list[Sequence[str]]:
    """The first few inputs each alone, and the rest together."""
    groups = [*([name] for name in names[:_MOST_APART]), names[_MOST_APART:]]
    return [group for group in groups if group]


def _with_one(array: np.ndarray, value: float) -> np.ndarray:
    """A copy with this value in the middle of its first item."""
    copy = array.copy()
    copy[(0, *(size // 2 for size in array.shape[1:]))[: array.ndim]] = value
    return copy


def _rounded_up(number: float) -> float:
    """To three digits, and far enough that fp32's own rounding cannot pass it."""
    return float(f"{number + abs(number) * 0.006:.3g}")
