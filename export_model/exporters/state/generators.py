"""Noticing random numbers that come from elsewhere than PyTorch's default generator.

A trace keeps one draw of Python's or numpy's as a constant, and a graph has no `torch.Generator`.
"""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from export_model.errors import InputError
from export_model.exporters.torch_internals import DispatchMode


class OtherGenerators(DispatchMode):
    """Tells which were drawn from since it was made. A `torch.Generator` is seen only within it."""

    def __init__(self) -> None:
        super().__init__()
        self._before, self._has_seen_torchs = _positions(), False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._has_seen_torchs |= any(
            isinstance(x, torch.Generator) for x in (*args, *kwargs.values())
        )
        return op(*args, **kwargs)

    def used(self) -> list[str]:
        moved = [name for name, position in _positions().items() if position != self._before[name]]
        return moved + ["a torch.Generator of its own"] * self._has_seen_torchs

    def error(self) -> InputError:
        return InputError(
            f"The model draws random numbers from {' and '.join(self.used())}, which a graph "
            "cannot do.",
            "Use torch.rand or torch.randn with no `generator`, or take the noise as an input.",
        )


def _positions() -> dict[str, object]:
    return {
        "Python's random module": random.getstate(),
        "numpy.random": [np.asarray(part).tobytes() for part in np.random.get_state()],
    }
