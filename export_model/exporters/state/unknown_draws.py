"""Putting unknown values in the place of what `random` and `numpy.random` draw."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from export_model.exporters.state.dataflow import Unknown
from export_model.exporters.state.generators import SYSTEM
from export_model.exporters.state.holders import Holder, reachable
from export_model.patching import wrapped_in_this_thread

_RandomState = np.random.RandomState
_UNBOUNDED = (-math.inf, math.inf)
_FROM_0_TO_1 = ("rand", "random", "random_sample", "ranf", "sample")
_NOT_THE_MODELS = ("random", "numpy", "export_model")
_MOST_OPTIONS, _MOST_ITEMS = 8, 1024
"""A longer list to choose from, or a larger array, is one unknown value."""
_FUNCTIONS = [
    (owner, name)
    for owner in (random, np.random)
    for name in owner.__all__
    if name.islower() and not name.endswith(("state", "bit_generator"))
]


class UnknownDraws:
    """Replaces the draws of this thread, and records what the module does with them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.reads: list[str] = []
        """It gets an entry whenever a draw is used in another way than in a comparison."""
        self.was_compared = False
        self._answer: Callable[[], bool] = lambda: False
        self._seeded: set[object] = set()
        # `from random import random` gives a function another name.
        originals = {id(getattr(*each)) for each in [*_FUNCTIONS, (np.random, "RandomState")]}
        holders = [value for _, value in reachable(module) if isinstance(value, Holder)]
        holders += [
            Holder(imported, name)
            for name, imported in list(sys.modules.items())
            if type(imported) is types.ModuleType and name.partition(".")[0] not in _NOT_THE_MODELS
        ]
        self._aliases = [
            (holder, key, value)
            for holder in holders
            for key, value in holder.items.items()
            if id(value) in originals
        ]

    def answer(self) -> bool:
        self.was_compared = True
        return self._answer()

    @contextlib.contextmanager
    def replacing(self, answer: Callable[[], bool], sources: set[str]) -> Iterator[None]:
        """Let `answer` decide each comparison. `sources` is that of `sources_drawn_from`."""
        self._answer, self._seeded = answer, set()
        random_state = _RandomStateClass(sources)
        patches: dict[int, object] = {id(np.random.RandomState): random_state}
        with contextlib.ExitStack() as stack:
            for owner, name in _FUNCTIONS:
                original, draw = getattr(owner, name), functools.partial(self._draw, owner, name)
                stack.enter_context(wrapped_in_this_thread(owner, name, draw))
                patches[id(original)] = getattr(owner, name)
            stack.enter_context(mock.patch.object(np.random, "RandomState", random_state))
            for holder, key, original in self._aliases:
                holder.put(key, patches[id(original)])
                stack.callback(holder.put, key, original)
            yield

    def _draw(self, owner: object, name: str, function: Any, *args: Any, **kwargs: Any) -> object:
        first = next(iter([*args, *kwargs.values()]), None)
        if name == "default_rng":
            return _Draw(self, _UNBOUNDED) if first is None else function(*args, **kwargs)
        if name == "seed":
            self._seeded.add(owner)
        if owner in self._seeded:
            return function(*args, **kwargs)
        is_plain_choice = name == "choice" and len(args) == 1 and not kwargs
        if is_plain_choice and isinstance(first, list | tuple) and len(first) <= _MOST_OPTIONS:
            return self._one_of(first)
        example = _example_of(owner, name, args, kwargs)
        if not _is_number(example) and not _is_array_of_numbers(example):
            self.reads.append(name)  # it shuffles in place, or its result may be tested with `is`
        low, high = bounds = _bounds(name, *args, **kwargs)
        if isinstance(example, np.ndarray) and example.size <= _MOST_ITEMS:
            draws = np.empty(example.shape, object)
            draws.fill(_Draw(self, bounds))
            return draws
        return example if low == high else _Draw(self, bounds)

    def _one_of(self, options: Any) -> object:
        while len(options) > 1:
            half = len(options) // 2
            options = options[half:] if self.answer() else options[:half]
        return options[0]


def _example_of(owner: object, name: str, args: Any, kwargs: Any) -> object:
    """Return a real result, from a generator that is not the model's."""
    if owner is random:
        return getattr(random.Random(0), name)(*args, **kwargs)
    method = "random_sample" if name in ("ranf", "sample") else name
    return getattr(_RandomState(np.random.MT19937(0)), method)(*args, **kwargs)


def _bounds(name: str, *args: Any, **kwargs: Any) -> tuple[float, float]:
    if name == "uniform":
        ends = [kwargs.get("low", kwargs.get("a", 0)), kwargs.get("high", kwargs.get("b", 1))]
        ends[: len(args)] = args[:2]
        return (min(ends), max(ends)) if all(map(_is_number, ends)) else _UNBOUNDED
    return (0, 1) if name in _FROM_0_TO_1 else _UNBOUNDED


def _is_number(value: object) -> bool:
    """A bool or a member of an IntEnum is none, since it may be tested with `is`."""
    return type(value) in (int, float) or isinstance(value, np.number)


def _is_array_of_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iuf"


class _RandomStateClass:
    """Stands for `RandomState`, which asks the system for a seed even if it is given one."""

    def __init__(self, sources: set[str]) -> None:
        self._sources = sources

    def __call__(self, seed: Any = None) -> object:
        was_asked, generator = SYSTEM in self._sources, _RandomState(seed)
        if seed is not None and not was_asked:
            self._sources.discard(SYSTEM)
        return generator

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, _RandomState)


def _comparison(compare: Callable[[float, float], bool]) -> Any:
    def method(draw: _Draw, other: Any) -> bool:
        low, high = draw._bounds
        # Only a rate of exactly 0 or 1 decides it. One beyond those may follow the input's size.
        if _is_number(other) and other in (low, high):
            return bool(compare((low + high) / 2, other))
        return draw._draws.answer()

    return method


class _Draw(Unknown):
    """A random value that lies between two bounds."""

    __slots__ = ("_bounds", "_draws")
    _bounds: tuple[float, float]
    _draws: UnknownDraws

    def __init__(self, draws: UnknownDraws, bounds: tuple[float, float]) -> None:
        super().__init__("a draw", draws.reads)
        object.__setattr__(self, "_bounds", bounds)
        object.__setattr__(self, "_draws", draws)

    def _derived(self) -> Unknown:
        return _Draw(self._draws, _UNBOUNDED)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """An op may write in place, so its result cannot just be unknown."""
        return super().__torch_function__(func, types, args, kwargs)._read()

    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __hash__ = Unknown._read
