"""Narrowing the domain around a shape that validation chose, and at which the export fails.

Ops have special cases at their smallest sizes. Where the result is one pixel wide, even PyTorch's
own antialiased resizing is wrong. So a failure at the lower end of an axis raises its minimum, to
the next size that was seen to pass. A failure at any other size is left to fail the export.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from export_model.data.cases import Case
from export_model.shapes.expressions import Sizes
from export_model.validation.guards.suite import ValidationSuite

_NEXT_SIZES = 4


class Narrowing:
    """Finds the guards that leave out an optional case."""

    def __init__(self, suite: ValidationSuite) -> None:
        self._suite = suite
        self._raised: dict[Case, list[str]] = {}
        """The cases that were added to find a minimum, with the axes that they raise."""

    def _least_usual(self, axis: str) -> int:
        required = (case.sizes[axis] for case in self._suite.cases if case.required)
        return min([self._suite.traced[axis], *required])

    def small_axes(self, case: Case) -> list[str]:
        """Return the axes that are below every sample, and near the least that the source took."""
        return self._raised.get(case) or [
            axis
            for axis, size in case.sizes.items()
            if axis.isidentifier()
            and size < self._least_usual(axis)
            and size <= 2 * min(other.sizes[axis] for other in self._suite.cases)
        ]

    def add_larger_cases(self, failed: Case) -> bool:
        """Add cases between a small one that failed and the samples. Tell whether any is new."""
        suite, axes, known = self._suite, self.small_axes(failed), set(self._suite.cases)
        if not axes or failed in self._raised:
            return False
        nearest = ({x: failed.sizes[x] + n + 1 for x in axes} for n in range(_NEXT_SIZES))
        doubled = ({x: failed.sizes[x] << n for x in axes} for n in range(1, 16))
        for raised in itertools.chain(nearest, doubled):
            sizes = {**failed.sizes, **raised}
            is_below = all(size < self._least_usual(axis) for axis, size in raised.items())
            case = suite.case_at(sizes) if is_below and suite.shapes.is_cheap(sizes) else None
            if case is not None and case not in known:
                self._raised[case] = axes
        return len(suite.cases) > len(known)

    def guards(self, failed: Case, passed: Sequence[Sizes]) -> list[str]:
        """Return guards that exclude a case, if it differs in kind from the shapes that passed.

        Its small axes get a minimum, of which one must hold. Otherwise an axis must be smaller
        than ever, or two axes must differ that were always equal.
        """
        sizes = {axis: size for axis, size in failed.sizes.items() if axis.isidentifier()}
        if axes := self.small_axes(failed):
            rest = [axis for axis in sizes if axis not in axes]
            larger = [
                shape
                for shape in passed
                if all(shape[x] > sizes[x] for x in axes)
                and all(shape[x] >= sizes[x] for x in rest)
            ]
            least = {x: min([self._least_usual(x), *(shape[x] for shape in larger)]) for x in axes}
            return [" | ".join(f"({axis} >= {least[axis]})" for axis in axes)]
        least = {axis: min(shape[axis] for shape in passed) for axis in sizes}
        return [f"{axis} >= {least[axis]}" for axis in sizes if sizes[axis] < least[axis]] or [
            f"{a} == {b}"
            for a, b in itertools.combinations(sizes, 2)
            if sizes[a] != sizes[b] and all(shape[a] == shape[b] for shape in passed)
        ]
