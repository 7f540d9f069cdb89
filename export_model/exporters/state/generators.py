"""Noticing random numbers that come from elsewhere than PyTorch's default generator."""

from __future__ import annotations

import contextlib
import gc
import itertools
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from export_model.exporters.state.holders import Holder, reachable
from export_model.exporters.torch_internals import DispatchMode
from export_model.patching import wrapped_in_this_thread, wrapped_under_any_name

SYSTEM = "the operating system, or a generator that has no seed"
_PYTHON, _NUMPY, _TORCH = "Python's random module", "numpy.random", "a torch.Generator of its own"


def find_generators(module: torch.nn.Module) -> list[Any]:
    """Return every generator of Python's and numpy's. A model may keep its own anywhere."""
    bases = random.Random, np.random.RandomState, np.random.Generator
    classes = {cls for base in bases for cls in (base, *base.__subclasses__())}
    classes.discard(random.SystemRandom)  # it has no state
    objects = gc.get_objects()
    # That lacks what the program has given to gc.freeze(), so the usual places are added.
    functions: list[Any] = [random.random, np.random.rand]
    objects += [function.__self__ for function in functions]
    holders = (holder for _, holder in reachable(module) if isinstance(holder, Holder))
    objects += [item for holder in holders for item in holder.items.values()]
    return list(set(itertools.compress(objects, map(classes.__contains__, map(type, objects)))))


@contextlib.contextmanager
def sources_drawn_from(generators: list[Any]) -> Iterator[set[str]]:
    """Yield a set that gets the name of each source of random numbers that the block uses.

    It includes those of these generators that another thread draws from meanwhile.
    """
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
        return random.Random.getstate(generator)
    return pickle.dumps(generator.__reduce__()[1:])  # it holds arrays, which == does not compare


class _TorchGenerators(DispatchMode):
    def __init__(self, sources: set[str]) -> None:
        super().__init__()
        self._sources = sources

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            self._sources.add(_TORCH)
        return op(*args, **kwargs)
