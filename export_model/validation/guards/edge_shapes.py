"""Proposing edge-case shapes: the ends of each axis's range, primes, and a guard's boundaries."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from export_model.graph.analysis.workload import Workload
from export_model.shapes.axes import rule_allows
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.input_checks import AxisRules

IMPRACTICAL_TENSOR_SIZE = 1 << 29
"""A shape at which one tensor has this many values is of no practical use."""
_AFFORDABLE, _CHEAP = 1 << 28, 1 << 25
"""Budgets for the values that the nodes compute in one run, unless the typical shape needs more."""
_LARGEST_SIZE = 1 << 32
_NEIGHBORS = 6
_MOST_COMBINATIONS = 1 << 13


class Boundary(NamedTuple):
    """Two shapes that differ in one axis. A guard holds `inside`, and is violated `outside`."""

    axis: str
    inside: Sizes
    outside: Sizes


class EdgeShapes:
    """Proposes sizes for the dynamic axes, starting from `traced`, where every guard holds."""

    def __init__(self, rules: AxisRules, workload: Workload, typical: Sizes, traced: Sizes) -> None:
        self._rules, self._cost, self._traced = rules, workload.values, traced
        usual = max(self._cost(typical), self._cost(traced)) * 3 // 2
        self._affordable, self._cheap = max(_AFFORDABLE, usual), max(_CHEAP, usual)
        self._smallest = {axis: self._round_up(axis, 1) for axis in traced}

    def is_affordable(self, sizes: Sizes) -> bool:
        return self._cost(sizes) <= self._affordable

    def is_cheap(self, sizes: Sizes) -> bool:
        return self._cost(sizes) <= self._cheap

    def is_allowed(self, sizes: Sizes) -> bool:
        return all(rule_allows(self._rules.get(axis, {}), size) for axis, size in sizes.items())

    def _step(self, axis: str) -> int:
        return self._rules.get(axis, {}).get("multiple", 1)

    def _round_up(self, axis: str, size: int) -> int:
        size = max(size, self._rules.get(axis, {}).get("minimum", 1))
        return size + -size % self._step(axis)

    def limit(self, axis: str) -> int | None:
        limit = self._rules.get(axis, {}).get("limit")
        return None if limit is None else limit - limit % self._step(axis)

    def from_smallest(self, axes: Sequence[str]) -> Iterator[Sizes]:
        """Double these axes from their smallest sizes, which a model may refuse, to the traced."""
        for power in range(16):
            sizes = dict(self._traced)
            for axis in axes:
                sizes[axis] = min(sizes[axis], self._round_up(axis, self._smallest[axis] << power))
            yield sizes
            if sizes == self._traced:
                return

    def primes(self, tied: bool) -> Iterator[Sizes]:
        """Give each axis its own prime. If `tied`, axes that were traced at one size share one."""
        for base in (self._traced, self._smallest):
            sizes: dict[str, int] = {}
            by_traced: dict[int, int] = {}
            for axis, traced in self._traced.items():
                step = self._step(axis)
                candidates = (step * prime for prime in _primes_above(base[axis] // step))
                size = by_traced.get(traced) if tied else None
                size = size or next(n for n in candidates if n not in sizes.values())
                sizes[axis] = by_traced[traced] = size if self.is_allowed({axis: size}) else traced
            if not self.is_cheap(sizes):
                first = next(iter(sizes))  # usually the batch
                sizes[first] = self._smallest[first]
            if self.is_cheap(sizes):
                yield sizes

    def with_odd_size(self, axis: str) -> Iterator[Sizes]:
        """Yield cheap shapes in which the axis is odd, and close to its traced size."""
        for offset in (-1, 1, 0, -2, 2):
            size = self._traced[axis] + self._step(axis) * offset
            if self.is_odd(axis, size) and self.is_allowed({axis: size}):
                yield from filter(self.is_cheap, self.with_size(axis, size))

    def is_odd(self, axis: str, size: int) -> bool:
        """Tell whether the size is 3, 5, 7... times what the axis must be a multiple of."""
        return size > self._step(axis) and size // self._step(axis) % 2 == 1

    def with_size(self, axis: str, size: int) -> list[Sizes]:
        """Return affordable shapes with this size. The first is the largest that is cheap."""
        others = [other for other in self._traced if other != axis]
        shapes = [{**base, axis: size} for base in self.from_smallest(others)]
        costly = [sizes for sizes in shapes if not self.is_cheap(sizes)]
        return [*filter(self.is_cheap, reversed(shapes)), *filter(self.is_affordable, costly)]

    def far_above(self, axis: str, size: int) -> int:
        """Return a size well above this one, and no multiple of it."""
        return min(self._round_up(axis, 4 * size + 3), self.limit(axis) or _LARGEST_SIZE)

    def beyond(self, boundary: Boundary) -> Iterator[Sizes]:
        """Yield shapes past a boundary: the farthest few, a few at half the distance, and so on."""
        axis, edge = boundary.axis, boundary.outside[boundary.axis]
        is_upward = edge > boundary.inside[axis]
        step = self._step(axis) if is_upward else -self._step(axis)
        most = ((self.far_above(axis, edge) if is_upward else self._smallest[axis]) - edge) // step
        counts = {(most >> power) - back for power in range(32) for back in range(16)}
        for count in sorted(counts, reverse=True):
            if count > 0:
                yield {**boundary.outside, axis: edge + count * step}

    def combinations(self, shapes: Sequence[Sizes]) -> list[Sizes]:
        """Combine the sizes that the axes have in `shapes`, and their neighbors, cheapest first."""
        choices = {}
        for axis, traced in self._traced.items():
            others = {sizes[axis] for sizes in shapes} - {traced}
            near = {size + self._step(axis) * n for size in others for n in range(_NEIGHBORS)}
            choices[axis] = sorted(n for n in {traced, *near} if self.is_allowed({axis: n}))
        rows = itertools.islice(itertools.product(*choices.values()), _MOST_COMBINATIONS)
        return sorted((dict(zip(choices, row, strict=True)) for row in rows), key=self._cost)

    def boundaries(self, guard: Expression, others: Sequence[Expression] = ()) -> list[Boundary]:
        """Find the nearest shapes that violate the guard, down and up each of its axes.

        If one is costly, the other axes are made smaller, if possible without violating `others`.
        """
        boundaries, bases = [], self._smaller_bases(guard, others)
        for axis, upward in itertools.product(sorted(guard.axes), (False, True)):
            boundary = self._boundary(guard, self._traced, axis, upward)
            if boundary is not None and _AFFORDABLE < self._cost(boundary.outside) <= self._cheap:
                base = self._least_sizes(guard, others)
                boundary = self._boundary(guard, base, axis, upward) or boundary
            for base in bases:
                if boundary is not None and not self.is_cheap(boundary.outside):
                    boundary = self._boundary(guard, base, axis, upward)
            if boundary is not None:
                boundaries.append(boundary)
        return boundaries

    def _least_sizes(self, guard: Expression, others: Sequence[Expression]) -> Sizes:
        """Shrink the axes that are not the guard's, down to 2, as far as every guard still holds.

        A large model's typical run makes much look cheap, such as a UNet's probe at a batch of 259.
        """
        sizes = dict(self._traced)
        for axis in sorted(sizes.keys() - guard.axes):
            for size in range(self._round_up(axis, 2), sizes[axis], self._step(axis)):
                if all(other.at({**sizes, axis: size}) for other in others):
                    sizes[axis] = size
                    break
        return sizes

    def _smaller_bases(self, guard: Expression, others: Sequence[Expression]) -> list[Sizes]:
        """Shrink the axes that are not the guard's: first while `others` hold, then fully.

        The graph may be wrong at size 1 of an axis with no rule, and `guard` would be blamed.
        """
        smallest = {**self._smallest, **{axis: self._traced[axis] for axis in guard.axes}}
        unruled = [axis for axis in smallest if axis not in self._rules and axis not in guard.axes]
        for sizes in self.from_smallest(unruled):
            base = {**smallest, **{axis: sizes[axis] for axis in unruled}}
            if all(other.at(base) for other in others):
                return [base, smallest]
        return [smallest]

    def _boundary(self, guard: Expression, base: Sizes, axis: str, upward: bool) -> Boundary | None:
        """Walk along one axis until the guard is violated, and then bisect."""
        step, start = self._step(axis), base[axis]

        def holds(size: int) -> bool:
            return bool(guard.at({**base, axis: size}))

        near = [start + step * count for count in range(-64, 65)]
        constants = [size + offset for size in guard.constants for offset in (-1, 0, 1)]
        powers = [*(1 << power for power in range(33)), self.limit(axis) or _LARGEST_SIZE]
        sizes = {self._round_up(axis, size) for size in (*near, *constants, *powers)}
        ahead = (n for n in sizes if (n > start if upward else n < start) and n <= _LARGEST_SIZE)
        inside = start
        for outside in sorted(ahead, reverse=not upward):
            if not self.is_allowed({axis: outside}):
                continue
            if holds(outside):
                inside = outside
                continue
            while abs(outside - inside) > step:
                middle = (inside + outside) // 2 // step * step
                inside, outside = (middle, outside) if holds(middle) else (inside, middle)
            return Boundary(axis, {**base, axis: inside}, {**base, axis: outside})
        return None


def _primes_above(size: int) -> Iterator[int]:
    for number in itertools.count(max(3, size + 1)):
        if all(number % divisor for divisor in range(2, int(number**0.5) + 1)):
            yield number
