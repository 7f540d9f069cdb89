"""Near ties, where rounding alone decides which experts a token gets, or which code a vector.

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
"""Scores are tied if they differ by at most this fraction of their size, or of the usual size."""
_FEW = 4
_SHARE_OF_STEPS, _SHARE_OF_EXTREMES = 1e-3, 0.05
"""More than a few changes in one call, and more than this share, are no accident of rounding."""
_SMALLEST_FILL = 9e3
_EXTREMES = ("argmax", "argmin", "max", "min")
_ROUNDINGS = ("ceil", "floor", "round", "sign", "byte", "int", "long", "to")
_STEPS = (*_ROUNDINGS, "ge", "gt", "le", "lt", "__ge__", "__gt__", "__le__", "__lt__")
"""Functions that are steps in each value of their first argument, or can be."""


def _tolerance(values: Tensor, rows: Tensor) -> Tensor:
    """Return how near a tie with each value is. One near 0 has the errors of the rest of its row.

    The row's largest value is no measure: beside it, all but one class of a softmax would be tied.
    """
    sizes = rows.abs().double()
    usual = sizes.where(sizes < _SMALLEST_FILL, torch.nan).nanmedian(-1, keepdim=True).values
    return _TOLERANCE * values.nan_to_num(0, 0, 0).abs().double().fmax(usual)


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
        chosen, ascending = scores.gather(-1, other), other.sort().values
        tolerance = _tolerance(values, scores)

        def are_tied(first: Tensor, second: Tensor) -> Tensor:
            return ((first == second) | ((first - second).abs() <= tolerance)).all(-1)

        is_tied = are_tied(*(x.sort(descending=True).values for x in (chosen, values)))
        is_other_set = (ascending != own.sort().values).any(-1)
        # PyTorch leaves the order of equal scores open, and NMS keeps the first of two such boxes.
        is_other_order = (other != own).any(-1) & are_tied(chosen, values)
        is_changed = ((is_tied & is_other_set) | is_other_order) & ascending.diff().ne(0).all(-1)
        self.changed += int(is_changed.sum())
        indices = torch.where(is_changed[..., None], other, own)
        return type(result)((scores.gather(-1, indices), indices))


class FollowTies(_NearTies):
    """Breaks each near tie as a graph did. `choices` are its decisions' results and operands.

    An exact tie has a rule, such as rounding half to even. The graph may leave that rule only where
    its own operand was not tied.
    """

    def __init__(self, choices: Sequence[Tensor]) -> None:
        super().__init__()
        self._choices = choices

    def _proposal(self, scores: Tensor, own: Tensor) -> Tensor:
        """Find this call's node as the one whose choices have the highest scores here."""
        alike = [x for x in self._indices(own, scores.shape[-1]) if x.shape == own.shape]
        return max(alike, key=lambda x: float(scores.gather(-1, x).sum()), default=own)

    def _indices(self, own: Tensor, size: int) -> list[Tensor]:
        alike = (x for x in self._choices if x.dtype == own.dtype and x.numel() == own.numel())
        return [x for x in alike if x.min() >= 0 and x.max() < size]

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result: Any = super().__torch_function__(func, types, args, kwargs)
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("sort", "argsort") and not kwargs.pop("stable", False):
            return self._stable(func, result, *args, **kwargs)
        if name not in (*_EXTREMES, *_STEPS) or not args or not isinstance(args[0], Tensor):
            return result
        x, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
        if not (x.is_floating_point() and x.ndim and x.numel()):
            return result
        if name == "to" and result.is_floating_point():
            return result
        if name in _EXTREMES and not isinstance(dim, int):
            return result
        by_rule = func(*map(self._as_in_graph, args), **kwargs)
        if name in _STEPS:
            return self._step(x, result, by_rule, lambda y: func(y, *args[1:], **kwargs))
        assert isinstance(dim, int)
        if isinstance(result, Tensor):
            return self._extreme(x, dim, result, by_rule)
        return type(result)((result.values, self._extreme(x, dim, result.indices, by_rule.indices)))

    def _stable(self, sort: Callable[..., Any], own: Any, /, *args: Any, **kwargs: Any) -> object:
        """Sort equal values as a graph does. PyTorch leaves their order open, unless asked."""
        options = dict(zip(("dim", "descending"), args[1:], strict=False)) | kwargs
        other = sort(*args[:1], stable=True, **options)
        first, second = (x if isinstance(x, Tensor) else x.indices for x in (own, other))
        self.changed += int((first != second).sum())
        return other

    def _as_in_graph(self, x: object) -> object:
        """Return the graph's operand that is most like this argument, if it has one."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        alike = (y for y in self._choices if y.dtype == x.dtype and y.numel() == x.numel())
        tolerance = _TOLERANCE * _usual_size(x)
        near = (y.reshape(x.shape) for y in alike)
        near = (y for y in near if y.isclose(x, _TOLERANCE, tolerance).float().mean() > 0.5)
        return min(near, key=lambda y: float((y - x).abs().nansum()), default=x)

    def _extreme(self, scores: Tensor, dim: int, own: Tensor, by_rule: Tensor) -> Tensor:
        """Follow an ArgMin or ArgMax. The least distance may be far smaller than its error."""
        rows = scores.movedim(dim, -1).reshape(own.numel(), -1)

        def at(indices: Tensor) -> Tensor:
            return rows.gather(1, indices.reshape(-1, 1))

        other = _most_alike(own, self._indices(own, rows.shape[1]))
        gap = (at(other) - at(own)).abs().reshape(own.shape)
        is_near = gap <= _tolerance(at(own), rows).reshape(own.shape)
        is_tied = is_near & ((gap > 0) | (other == by_rule))
        return self._follow(own, other, is_tied, _SHARE_OF_EXTREMES)

    def _step(
        self, x: Tensor, own: Tensor, by_rule: Tensor, function: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Follow a rounding or a comparison, where a value as near as a tie gives the same."""
        others = [y for y in self._choices if y.shape == own.shape and y.dtype == own.dtype]
        if not others:
            return own
        other, tolerance = _most_alike(own, others), _TOLERANCE * _usual_size(x)
        is_near = (other == function(x - tolerance)) | (other == function(x + tolerance))
        below, above = (x.nextafter(torch.full_like(x, end)) for end in (-torch.inf, torch.inf))
        is_exact = function(below) != function(above)
        return self._follow(own, other, is_near & (~is_exact | (other == by_rule)), _SHARE_OF_STEPS)

    def _follow(self, own: Tensor, other: Tensor, is_tied: Tensor, most_share: float) -> Tensor:
        is_changed = (other != own) & is_tied
        count = int(is_changed.sum())
        if count > max(_FEW, most_share * own.numel()):
            return own
        self.changed += count
        return torch.where(is_changed, other, own)


def _usual_size(x: Tensor) -> float:
    return float(x.abs().where(x.abs() < _SMALLEST_FILL, torch.nan).nanmean().nan_to_num())


def _most_alike(own: Tensor, choices: Sequence[Tensor]) -> Tensor:
    """Find a call's node as the one whose result differs least."""
    shaped = (choice.reshape(own.shape) for choice in choices)
    return min(shaped, key=lambda x: int((x != own).sum()), default=own)


class FlipTies(_NearTies):
    """Breaks each near tie the other way: the best of those left out replaces the worst chosen."""

    def _proposal(self, scores: Tensor, own: Tensor) -> Tensor:
        if not scores.is_floating_point():
            return own
        runner_up = scores.scatter(-1, own, -torch.inf).argmax(-1, keepdim=True)
        return own.scatter(-1, scores.gather(-1, own).argmin(-1, keepdim=True), runner_up)
