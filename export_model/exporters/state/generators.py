"""Noticing random numbers that come from elsewhere than PyTorch's default generator."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from export_model.exporters.state.holders import everything_reachable
from export_model.exporters.torch_internals import DispatchMode
from export_model.patching import wrapped_in_this_thread, wrapped_under_any_name

SYSTEM = "the operating system, or a generator that has no seed"
_PYTHON, _NUMPY, _TORCH = "Python's random module", "numpy.random", "a torch.Generator of its own"
_CLASSES = frozenset({random.Random, np.random.RandomState, np.random.Generator})


def generator_of(value: object) -> Any:
    """Return the generator that a value is, or is a method of. None if there is none."""
    is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
    owner = value.__self__ if is_method else value  # type: ignore[attr-defined]
    has_state = not issubclass(type(owner), random.SystemRandom)
    return owner if has_state and issubclass(type(owner), tuple(_CLASSES)) else None


def find_generators(module: torch.nn.Module) -> list[Any]:
    """Return the generators that the module can reach, and those in any global variable."""
    values = [value for _, value in everything_reachable(module)]
    for imported in list(sys.modules.values()):
        namespace = vars(imported) if type(imported) is types.ModuleType else {}
        if not _CLASSES.isdisjoint(map(type, namespace.values())):
            values += namespace.values()
    return [each for each in dict.fromkeys(map(generator_of, values)) if each is not None]


@contextlib.contextmanager
def sources_drawn_from(generators: list[Any]) -> Iterator[set[str]]:
    """Yield a set that gets the name of each source of random numbers that the block uses."""
    sources, before = set[str](), [_state(generator) for generator in generators]

    def from_system(unpatched: Callable[..., object], *args: object) -> object:
        sources.add(SYSTEM)
        return unpatched(*args)

    def seed(
        unpatched: Callable[..., object], generator: object, a: object = None, version: int = 2
    ) -> object:
        if a is None:
            sources.add(SYSTEM)
        return unpatched(generator, a, version)

    # numpy seeds its generators through SystemRandom.
    with (
        wrapped_under_any_name(random.SystemRandom.getrandbits, from_system),
        wrapped_under_any_name(random.SystemRandom.random, from_system),
        wrapped_in_this_thread(random.Random, "seed", seed),
        _TorchGenerators(sources),
    ):
        yield sources
    for generator, state in zip(generators, before, strict=True):
        if _state(generator) != state:
            sources.add(_PYTHON if isinstance(generator, random.Random) else _NUMPY)


def _state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return pickle.dumps(state)  # it holds arrays, which == does not compare whole


class _TorchGenerators(DispatchMode):
    def __init__(self, sources: set[str]) -> None:
        super().__init__()
        self._sources = sources

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            self._sources.add(_TORCH)
        return op(*args, **kwargs)
