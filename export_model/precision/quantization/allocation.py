"""Greedy bit allocation: the Pareto front of cost against error, from the cheapest plan up.

The powers of the layers' errors add up. So each step changes the one layer that removes the most
error for the cost that it adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LARGE_STEP = 0.03
"""As a fraction of the cheapest plan's cost."""


class Allocation(NamedTuple):
    choices: tuple[int, ...]
    """For each layer, the index of one of its candidates."""
    cost: float
    error: float
    """The sum of the layers' errors, in the measure where that is largest."""


def pareto_front(
    costs: Sequence[Sequence[float]],
    errors: Sequence[np.ndarray],
    start: Sequence[int] | None = None,
    largest_step: float = math.inf,
) -> list[Allocation]:
    """Return ever more accurate allocations, up to each layer's most accurate candidate.

    For each layer, `costs` is [candidates] and `errors` is [candidates, measures]. A step that
    adds more cost than `largest_step` waits until no other is left.
    """
    layers, most = np.arange(len(costs)), max(map(len, costs))
    is_padding = np.arange(most) >= np.array([[len(row)] for row in costs])
    cost = np.array([np.pad(row, (0, most - len(row)), "edge") for row in costs])
    error = np.array([np.pad(rows, ((0, most - len(rows)), (0, 0)), "edge") for rows in errors])
    sums = error.sum(-1)
    choices = np.lexsort((sums, cost))[:, 0] if start is None else np.array(start)
    front = []
    while True:
        totals, total_cost = error[layers, choices].sum(0), sum(cost[layers, choices].tolist())
        front.append(Allocation(tuple(choices.tolist()), total_cost, float(totals.max())))
        gains = (error[layers, choices][:, None] - error) @ (totals / (totals.max() or 1))
        added_cost = cost - cost[layers, choices][:, None]
        rates = gains / np.maximum(added_cost, 1e-12)
        rates[is_padding | (gains <= 0) | (sums >= sums[layers, choices][:, None])] = 0
        if not rates.any():
            return front
        small_steps = rates * (added_cost <= largest_step)
        best = (small_steps if small_steps.any() else rates).argmax()
        layer, candidate = np.unravel_index(best, rates.shape)
        choices[layer] = candidate


def pareto_front_with_small_steps(
    costs: Sequence[Sequence[float]],
    errors: Sequence[np.ndarray],
    start: Sequence[int] | None = None,
) -> list[Allocation]:
    """Merge the greedy front with one that leaves large steps for last.

    This is for a model with one very large layer, such as a decoder's head. Changing that layer
    may gain far more accuracy than is needed, where a few small ones would do.
    """
    greedy = pareto_front(costs, errors, start)
    small_first = pareto_front(costs, errors, start, _LARGE_STEP * greedy[0].cost)
    front = greedy[:1]
    for allocation in sorted(greedy + small_first, key=lambda each: (each.cost, each.error)):
        if allocation.error < front[-1].error:
            front.append(allocation)
    return front
