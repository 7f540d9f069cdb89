"""Near ties in `torch.topk`, where rounding alone decides which experts a token gets.

Two correct fp32 programs may then choose differently, and their outputs differ by far more than
rounding. Both modes here change a choice only between scores that are equal up to rounding.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_TOLERANCE = 1e-4
"""Scores are tied if they differ by at most this fraction of the largest chosen one."""


class _NearTies(torch.overrides.TorchFunctionMode, abc.ABC):
    def __init__(self) -> None:
        super().__init__()
        self.changed = 0
        """How many choices were changed."""

    @contextlib.contextmanager
    def inside(self, model: torch.nn.Module) -> Iterator[None]:
        """Apply only while the model runs, and so not to a search among its predictions."""
        with contextlib.ExitStack() as running:

            def enter(*_: object) -> None:
                running.enter_context(self)

            with (
                model.register_forward_pre_hook(enter),
                model.register_forward_hook(lambda *_: running.close()),
            ):
                yield

    @abc.abstractmethod
    def _proposal(self, scores: Tensor, own: Tensor) -> Tensor:
        """Return other indices in the shape of `own`, which are taken where they are as good."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        given = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | kwargs
        scores, (values, own) = given["input"], result
        is_last_axis = given.get("dim", -1) in (-1, scores.ndim - 1)
        if not (is_last_axis and given.get("largest", True) and values.numel() and scores.ndim):
            return result
        other = self._proposal(scores, own)
        tolerance = _TOLERANCE * values.nan_to_num(0, 0, 0).abs().amax(-1)
        is_tied = scores.gather(-1, other).amin(-1) >= values.amin(-1) - tolerance
        ascending = other.sort().values
        is_other_set = (ascending != own.sort().values).any(-1) & ascending.diff().ne(0).all(-1)
        self.changed += int((is_tied & is_other_set).sum())
        indices = torch.where((is_tied & is_other_set)[..., None], other, own)
        return type(result)((scores.gather(-1, indices), indices))


class FollowTies(_NearTies):
    """Breaks each near tie as a graph did. `choices` are the indices that its TopK nodes gave."""

    def __init__(self, choices: Sequence[Tensor]) -> None:
        super().__init__()
        self._choices = choices

    def _proposal(self, scores: Tensor, own: Tensor) -> Tensor:
        """Find this call's node as the one whose choices have the highest scores here."""
        alike = [x for x in self._choices if x.shape == own.shape and x.max() < scores.shape[-1]]
        return max(alike, key=lambda x: float(scores.gather(-1, x).sum()), default=own)


class FlipTies(_NearTies):
    """Breaks each near tie the other way: the best of those left out replaces the worst chosen."""

    def _proposal(self, scores: Tensor, own: Tensor) -> Tensor:
        if not scores.is_floating_point():
            return own
        runner_up = scores.scatter(-1, own, -torch.inf).argmax(-1, keepdim=True)
        return own.scatter(-1, scores.gather(-1, own).argmin(-1, keepdim=True), runner_up)
