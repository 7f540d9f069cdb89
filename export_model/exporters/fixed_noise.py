"""Giving a PyTorch model the noise that `passes/fixed_noise.py` gives its graph."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from export_model.errors import InputError
from export_model.exporters.torch_internals import DispatchMode
from export_model.exporters.translations.tables import aten
from export_model.exporters.translations.tensor.sampling import SAMPLERS
from export_model.passes.fixed_noise import fixed_noise


class FixedNoise(DispatchMode):
    """Answers one call's random ops. Its n-th draw is the n-th random node that was traced."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._streams = seed, itertools.count()
        torch.rand(1)  # so that a freshly seeded generator is the model's doing

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in (aten.rand.default, aten.randn.default):
            _refuse_seeding()
            size, is_normal = args[0], op == aten.randn.default
            noise = fixed_noise(next(self._streams), self._seed, math.prod(size), is_normal)
            return torch.tensor(noise, dtype=kwargs.get("dtype")).reshape(size)
        if op in SAMPLERS:
            with self:
                result = SAMPLERS[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return op(*args, **kwargs)


def _refuse_seeding() -> None:
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    if torch.equal(torch.get_rng_state(), fresh.get_state()):
        raise InputError(
            "The model seeds PyTorch's generator before it draws random numbers, and a graph "
            "would draw other numbers on each run.",
            "Remove the seeding from forward, or keep that noise in a buffer.",
        )
