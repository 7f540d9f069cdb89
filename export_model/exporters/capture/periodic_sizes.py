"""Keeping the symbolic sizes of a trace short.

"Same" padding writes a strided convolution's size as `(h + max(2 * ceil(h / 2) - h + 1, 0) - 3)
// 2 + 1`. That has `h` three times, so each such layer triples the length of every later size, and
the time that sympy takes. It equals `(h + 1) // 2`.

Such an expression rises by the same amount in each period of `h`, and its structure gives that
period. So its values over one period determine it at every size, and no sample is relied on.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

_LONGEST_PERIOD = 1 << 12
_ROUNDING_DOWN = ("FloorDiv", "CleanDiv")
_REMAINDERS = ("Mod", "PythonMod")
_ROUNDING_A_QUOTIENT = {"CeilToInt": -1, "FloorToInt": 1}
"""With the sign `s` for which each is `s * (s * a // b)`."""


class _Periodic(NamedTuple):
    """A function of one integer, for which `at(n + period) == at(n) + slope * period`."""

    at: Callable[[int], int]
    period: int
    slope: Fraction
    operations: int = 0
    """How many divisions, roundings and comparisons it takes."""


class _NotPeriodicError(Exception):
    pass


def shortened(size: Any, floor_div: Callable[[Any, int], Any]) -> Any:
    """Write a sympy expression as `a * n + b` or `a * ((n + b) // c) + d`, if it equals either.

    It is returned as it is unless that is shorter. `floor_div` makes a `//`.
    """
    if len(size.free_symbols) != 1:
        return size
    try:
        function = _parse(size)
    except _NotPeriodicError:
        return size
    if not function.operations or function.period > _LONGEST_PERIOD:
        return size
    (n,), values = size.free_symbols, list(map(function.at, range(function.period + 1)))
    steps = [after - before for before, after in itertools.pairwise(values)]
    if len(set(steps)) == 1:
        return steps[0] * n + values[0]
    jumps = [index for index, step in enumerate(steps) if step]
    width, height = function.period // len(jumps), steps[jumps[0]]
    offset = width - 1 - jumps[0]
    is_staircase = all(
        x == height * ((i + offset) // width) + values[0] for i, x in enumerate(values)
    )
    if not is_staircase or function.period % width or function.operations == 1:
        return size
    return height * floor_div(n + offset, width) + values[0]


def _parse(size: Any) -> _Periodic:
    name, args = type(size).__name__, size.args
    if size.is_Integer:
        number = int(size)
        return _Periodic(lambda n: number, 1, Fraction(0))
    if size.is_Symbol and size.is_integer:
        return _Periodic(lambda n: n, 1, Fraction(1))
    if name == "Mul" and len(args) == 2 and args[0].is_Integer:
        factor, x = int(args[0]), _parse(args[1])
        return x._replace(at=lambda n: factor * x.at(n), slope=factor * x.slope)
    if name in ("Add", "Max", "Min"):
        return _combined(name, [_parse(arg) for arg in args])
    if name in _ROUNDING_DOWN:
        return _quotient(*args)
    if name in _REMAINDERS:
        x, divisor = _parse(args[0]), _positive(args[1])
        return _quotient(*args)._replace(at=lambda n: x.at(n) % divisor, slope=Fraction(0))
    if name in _ROUNDING_A_QUOTIENT and type(args[0]).__name__ == "IntTrueDiv":
        dividend, divisor = args[0].args
        rounded = _quotient(dividend, divisor, _ROUNDING_A_QUOTIENT[name])
        return rounded._replace(operations=rounded.operations + 1)
    raise _NotPeriodicError


def _combined(name: str, parts: list[_Periodic]) -> _Periodic:
    slopes = [part.slope for part in parts]
    if name != "Add" and len(set(slopes)) > 1:  # one overtakes the other at some size
        raise _NotPeriodicError
    combine: Any = {"Add": sum, "Max": max, "Min": min}[name]
    return _Periodic(
        lambda n: combine([part.at(n) for part in parts]),
        math.lcm(*(part.period for part in parts)),
        combine(slopes),
        sum(part.operations for part in parts) + (name != "Add"),
    )


def _quotient(dividend: Any, by: Any, sign: int = 1) -> _Periodic:
    x, divisor = _parse(dividend), _positive(by)
    slope = x.slope / divisor
    period = x.period * (slope * x.period).denominator
    return _Periodic(lambda n: sign * (sign * x.at(n) // divisor), period, slope, x.operations + 1)


def _positive(number: Any) -> int:
    if not number.is_Integer or number <= 0:
        raise _NotPeriodicError
    return int(number)
