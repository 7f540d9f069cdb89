"""Choosing the sizes at which faults hide: ends of ranges, primes, and both sides of conditions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from export_model.graph.analysis.workload import Workload
from export_model.shapes.axes import allows
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.input_checks import AxisRules

BUDGET = 1 << 28
"""The most values that the nodes may compute in one run, unless the natural size needs more."""
_CHEAP = 1 << 25
_LONGEST = 1 << 32
_NEAR = 6
_MOST_MIXTURES = 1 << 13


@dataclass(frozen=True)
class Crossing:
    """Sizes that differ in one axis, on the two sides of a condition."""

    axis: str
    inside: Sizes
    outside: Sizes


class SizeChooser:
    def __init__(self, rules: AxisRules, workload: Workload, natural: Sizes, traced: Sizes) -> None:
        """Every condition holds at the `traced` sizes."""
        self._rules, self.cost, self.traced = rules, workload.values, traced
        usual = max(self.cost(natural), self.cost(traced)) * 3 // 2
        self._budget, self._cheap = max(BUDGET, usual), max(_CHEAP, usual)
        self.lowest = {axis: self._at_least(axis, 1) for axis in traced}

    def affordable(self, sizes: Sizes) -> bool:
        return self.cost(sizes) <= self._budget

    def cheap(self, sizes: Sizes) -> bool:
        return self.cost(sizes) <= self._cheap

    def allowed(self, sizes: Sizes) -> bool:
        return all(allows(self._rules.get(axis, {}), size) for axis, size in sizes.items())

    def _step(self, axis: str) -> int:
        return self._rules.get(axis, {}).get("multiple", 1)

    def _at_least(self, axis: str, size: int) -> int:
        size = max(size, self._rules.get(axis, {}).get("minimum", 1))
        return size + -size % self._step(axis)

    def limit(self, axis: str) -> int | None:
        limit = self._rules.get(axis, {}).get("limit")
        return None if limit is None else limit - limit % self._step(axis)

    def rising(self, axes: Sequence[str]) -> Iterator[Sizes]:
        """From the low end of these axes up to the traced sizes, since a model may need more."""
        for power in range(16):
            low = {a: min(self.traced[a], self._at_least(a, self.lowest[a] << power)) for a in axes}
            yield {**self.traced, **low}
            if all(low[axis] == self.traced[axis] for axis in axes):
                return

    def primes(self, tied: bool) -> Iterator[Sizes]:
        """Each axis at its own prime. With `tied`, axes that were traced at one size share one."""
        for base in (self.traced, self.lowest):
            sizes: dict[str, int] = {}
            by_size: dict[int, int] = {}
            for axis, traced in self.traced.items():
                step = self._step(axis)
                fitting = (step * prime for prime in _primes_above(base[axis] // step))
                size = by_size.get(traced) if tied else None
                size = size or next(each for each in fitting if each not in sizes.values())
                sizes[axis] = by_size[traced] = size if self.allowed({axis: size}) else traced
            if not self.cheap(sizes):
                first = next(iter(sizes))  # usually the batch
                sizes[first] = self.lowest[first]
            if self.cheap(sizes):
                yield sizes

    def odd_sizes(self, axis: str) -> list[int]:
        """The nearest to the traced size."""
        step = self._step(axis)
        near = (self.traced[axis] + step * offset for offset in (-1, 1, 0, -2, 2))
        return [size for size in near if self.is_odd(axis, size) and self.allowed({axis: size})]

    def is_odd(self, axis: str, size: int) -> bool:
        """As far as the axis allows."""
        return size > self._step(axis) and size // self._step(axis) % 2 == 1

    def with_size(self, axis: str, size: int) -> Iterator[Sizes]:
        """The other axes as they were traced if that is cheap, and else smaller."""
        others = [each for each in self.traced if each != axis]
        choices = [{**base, axis: size} for base in self.rising(others)]
        yield from (each for each in reversed(choices) if self.cheap(each))
        yield from (each for each in choices if not self.cheap(each) and self.affordable(each))

    def far(self, axis: str, size: int) -> int:
        """A size well beyond this one, and no multiple of it."""
        return min(self._at_least(axis, 4 * size + 3), self.limit(axis) or _LONGEST)

    def beyond(self, crossing: Crossing) -> Iterator[Sizes]:
        """Sizes past a crossing: the farthest few, then a few at half the distance, and so on."""
        axis, edge = crossing.axis, crossing.outside[crossing.axis]
        is_upward = edge > crossing.inside[axis]
        step = self._step(axis) if is_upward else -self._step(axis)
        most = ((self.far(axis, edge) if is_upward else self.lowest[axis]) - edge) // step
        counts = {(most >> power) - back for power in range(32) for back in range(16)}
        for count in sorted(counts, reverse=True):
            if count > 0:
                yield {**crossing.outside, axis: edge + count * step}

    def mixtures(self, given: Sequence[Sizes]) -> list[Sizes]:
        """Each axis at or near a size that it has in one of these, in all ways, cheapest first."""
        choices = {}
        for axis, traced in self.traced.items():
            others = {sizes[axis] for sizes in given} - {traced}
            near = {size + self._step(axis) * count for size in others for count in range(_NEAR)}
            choices[axis] = sorted(x for x in {traced, *near} if self.allowed({axis: x}))
        ways = itertools.islice(itertools.product(*choices.values()), _MOST_MIXTURES)
        return sorted((dict(zip(choices, way, strict=True)) for way in ways), key=self.cost)

    def crossings(self, condition: Expression, others: Sequence[Expression] = ()) -> list[Crossing]:
        """The nearest sizes that break it, up and down each axis from the traced ones.

        Where those cost much, the other axes are lowered, if possible within the `others`.
        """
        found, bases = [], self._lowered(condition, others)
        for axis, upward in itertools.product(sorted(condition.axes), (False, True)):
            crossing = self._crossing(condition, self.traced, axis, upward)
            for base in bases:
                if crossing is not None and not self.cheap(crossing.outside):
                    crossing = self._crossing(condition, base, axis, upward)
            found += [crossing] if crossing else []
        return found

    def _lowered(self, condition: Expression, others: Sequence[Expression]) -> list[Sizes]:
        """An axis with no rule may be wrong at 1, and `condition` would be blamed for that."""
        lowest = {**self.lowest, **{axis: self.traced[axis] for axis in condition.axes}}
        unruled = [x for x in lowest if x not in self._rules and x not in condition.axes]
        rising = ({**lowest, **{x: sizes[x] for x in unruled}} for sizes in self.rising(unruled))
        return [*itertools.islice((x for x in rising if all(y.at(x) for y in others)), 1), lowest]

    def _crossing(
        self, condition: Expression, base: Sizes, axis: str, upward: bool
    ) -> Crossing | None:
        step, start = self._step(axis), base[axis]

        def holds(size: int) -> bool:
            return bool(condition.at({**base, axis: size}))

        near = [start + step * count for count in range(-64, 65)]
        marks = [size + offset for size in condition.constants for offset in (-1, 0, 1)]
        spread = [*(1 << power for power in range(33)), self.limit(axis) or _LONGEST]
        sizes = {self._at_least(axis, size) for size in (*near, *marks, *spread)}
        beyond = (x for x in sizes if (x > start if upward else x < start) and x <= _LONGEST)
        inside = start
        for outside in sorted(beyond, reverse=not upward):
            if not self.allowed({axis: outside}):
                continue
            if holds(outside):
                inside = outside
                continue
            while abs(outside - inside) > step:
                middle = (inside + outside) // 2 // step * step
                inside, outside = (middle, outside) if holds(middle) else (inside, middle)
            return Crossing(axis, {**base, axis: inside}, {**base, axis: outside})
        return None


def _primes_above(size: int) -> Iterator[int]:
    for number in itertools.count(max(3, size + 1)):
        if all(number % divisor for divisor in range(2, int(number**0.5) + 1)):
            yield number
