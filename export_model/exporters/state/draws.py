"""Refusing a module whose result can depend on random numbers that a graph cannot draw.

A trace keeps one draw of Python's or numpy's as a constant. Repeating the call would miss a draw
that seldom matters, as in `if random.random() < 1e-6`. So each draw is replaced by an unknown value
that may only be compared, and each comparison is as often true as false. A draw that is ignored,
as LayerDrop's is in eval mode, or that only decides what is logged, is harmless.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any
from unittest import mock

import numpy as np
import torch

from export_model.errors import InputError
from export_model.exporters.state.dataflow import Unknown
from export_model.exporters.state.generators import SYSTEM, generator_of, sources_drawn_from
from export_model.exporters.state.holders import Holder, reachable
from export_model.exporters.state.preserving import preserved
from export_model.patching import wrapped_in_this_thread

_CALLS = 64
"""A branch that needs three comparisons to fall one way is missed with a probability of 0.0003."""
_UNBOUNDED = (-math.inf, math.inf)
_UNIT_INTERVAL = ("rand", "random", "random_sample", "ranf", "sample", "uniform")
_OTHER_FUNCTIONS = ("ranf", "sample", "seed")
"""In `numpy.random`, these are no methods of its generator."""


def refuse_draws(
    module: torch.nn.Module, call: Callable[[], object], generators: list[Any]
) -> None:
    """Raise InputError unless the module's draws are harmless. The module is left as it was.

    `call` returns a result that can be compared. The module has been called once before, so an
    import that draws is over. A call that seeds its generator now leaves it as it found it.
    """
    with preserved(module, weights=True):
        with sources_drawn_from(generators) as sources:
            call()
        if sources and not _are_harmless(_StandIns(module, call, generators)):
            raise InputError(
                f"The model draws random numbers from {' and '.join(sorted(sources))}, which a "
                "graph cannot do.",
                "Use torch.rand or torch.randn with no `generator`, or take the noise as an input. "
                "If they are only for training, draw them under `if self.training`.",
            )


def _are_harmless(stand_ins: _StandIns) -> bool:
    try:
        first, again = stand_ins.call(lambda: False), stand_ins.call(lambda: False)
        if stand_ins.missed_a_draw or stand_ins.reads:
            return False
        if first != again or not stand_ins.comparisons:
            return True  # results that differ by themselves come from state, which is checked next
        coin = functools.partial(random.Random(0).choice, (False, True))
        answers: list[Callable[[], bool]] = [lambda: True, *[coin] * _CALLS]
        return all(stand_ins.call(answer) == first for answer in answers) and not stand_ins.reads
    except InputError:
        return False


class _StandIns:
    """Calls a module with unknown values in the place of what `random` and `numpy.random` draw."""

    def __init__(
        self, module: torch.nn.Module, call: Callable[[], object], generators: list[Any]
    ) -> None:
        self._module, self._call, self._generators = module, call, generators
        self._answer: Callable[[], bool] = lambda: False
        self._seeded: set[object] = set()
        self.reads: list[str] = []
        self.comparisons = 0
        self.missed_a_draw = True
        """Whether every call also drew in another way. Another thread may cause that in some."""

    def call(self, answer: Callable[[], bool]) -> object:
        """Return the module's result if `answer` decides each comparison with a draw."""
        self._answer, self._seeded = answer, set()
        with (
            torch.random.fork_rng(devices=[]),
            sources_drawn_from(self._generators) as sources,
            self._patched(sources),
        ):
            result = self._call()
        self.missed_a_draw &= bool(sources)
        return result

    def answer(self) -> bool:
        self.comparisons += 1
        return self._answer()

    @contextlib.contextmanager
    def _patched(self, sources: set[str]) -> Iterator[None]:
        holders = [value for _, value in reachable(self._module) if isinstance(value, Holder)]
        random_state = _RandomStateClass(sources)
        patches: dict[int, object] = {id(np.random.RandomState): random_state}
        with contextlib.ExitStack() as stack:
            for owner, name, function in _functions_to_patch():
                draw = functools.partial(self._draw, owner)
                stack.enter_context(wrapped_in_this_thread(owner, name, draw))
                patches[id(function)] = getattr(owner, name)
            stack.enter_context(mock.patch.object(np.random, "RandomState", random_state))
            for holder in holders:  # for `from random import random`
                for key, value in holder.items.items():
                    if id(value) in patches:
                        holder.put(key, patches[id(value)])
                        stack.callback(holder.put, key, value)
            yield

    def _draw(
        self, owner: object, function: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        name, bounds = function.__name__, _UNBOUNDED
        if name == "seed":
            self._seeded.add(owner)
        if owner in self._seeded:
            return function(*args, **kwargs)
        options = args[0] if name == "choice" and len(args) == 1 and not kwargs else None
        if isinstance(options, Sized) and isinstance(options, Iterable) and len(options) == 1:
            return next(iter(options))
        if name == "shuffle":  # it has no result to stand in for
            self.reads.append(name)
        elif name in _UNIT_INTERVAL and not args and not kwargs:
            bounds = (0, 1)
        elif name == "uniform" and len(args) == 2 and all(map(_is_number, args)):
            bounds = (min(args), max(args))
        return bounds[0] if bounds[0] == bounds[1] else _Draw(self, bounds)


def _functions_to_patch() -> list[tuple[object, str, object]]:
    public = [(owner, name) for owner in (random, np.random) for name in owner.__all__]
    return [
        (owner, name, getattr(owner, name))
        for owner, name in public
        if name in _OTHER_FUNCTIONS or (generator_of(getattr(owner, name)) and "state" not in name)
    ]


class _RandomStateClass:
    """Stands for `RandomState`, which asks the system for a seed even if it is given one."""

    def __init__(self, sources: set[str]) -> None:
        self._sources, self._class = sources, np.random.RandomState

    def __call__(self, seed: Any = None) -> object:
        was_asked, generator = SYSTEM in self._sources, self._class(seed)
        if seed is not None and not was_asked:
            self._sources.discard(SYSTEM)
        return generator

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._class)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number)


def _comparison(compare: Callable[[float, float], bool]) -> Any:
    def method(draw: _Draw, other: Any) -> bool:
        low, high = draw._bounds
        if _is_number(other) and not low < other < high:
            return bool(compare((low + high) / 2, other))
        return draw._stand_ins.answer()

    return method


class _Draw(Unknown):
    """A random value that lies between two bounds."""

    __slots__ = ("_bounds", "_stand_ins")
    _bounds: tuple[float, float]
    _stand_ins: _StandIns

    def __init__(self, stand_ins: _StandIns, bounds: tuple[float, float]) -> None:
        super().__init__("a draw", stand_ins.reads)
        object.__setattr__(self, "_bounds", bounds)
        object.__setattr__(self, "_stand_ins", stand_ins)

    def _derived(self) -> Unknown:
        return _Draw(self._stand_ins, _UNBOUNDED)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """An op may write in place, so its result cannot just be unknown."""
        return super().__torch_function__(func, types, args, kwargs)._read()

    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
