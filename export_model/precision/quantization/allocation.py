"""An order of plans, from the cheapest to the exact one, each a little more accurate.

The layers' errors add up in power. So each rung changes the one layer that takes most error away
for the cost that it adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LONG_STEP = 0.03


class Rung(NamedTuple):
    choices: tuple[int, ...]
    """An option for each layer."""
    noise: float
    """The worst of the sums of their errors."""


def climb(
    costs: Sequence[Sequence[float]],
    errors: Sequence[np.ndarray],
    start: Sequence[int] | None = None,
    longest_step: float = math.inf,
) -> list[Rung]:
    """For each layer, `costs` is [options] and `errors` is [options, measures].

    The last rung gives each layer its most accurate option. A step that adds more cost than
    `longest_step` waits until no other is left.
    """
    layers, most = np.arange(len(costs)), max(map(len, costs))
    is_padding = np.arange(most) >= np.array([[len(each)] for each in costs])
    cost = np.array([np.pad(each, (0, most - len(each)), "edge") for each in costs])
    error = np.array([np.pad(each, ((0, most - len(each)), (0, 0)), "edge") for each in errors])
    sums = error.sum(-1)
    now = np.lexsort((sums, cost))[:, 0] if start is None else np.array(start)
    rungs = []
    while True:
        totals = error[layers, now].sum(0)
        rungs.append(Rung(tuple(now.tolist()), float(totals.max())))
        gains = (error[layers, now][:, None] - error) @ (totals / (totals.max() or 1))
        rates = gains / np.maximum(cost - cost[layers, now][:, None], 1e-12)
        rates[is_padding | (gains <= 0) | (sums >= sums[layers, now][:, None])] = 0
        if not rates.any():
            return rungs
        if (short := rates * (cost - cost[layers, now][:, None] <= longest_step)).any():
            rates = short
        layer, option = np.unravel_index(rates.argmax(), rates.shape)
        now[layer] = option


def climb_past_long_steps(
    costs: Sequence[Sequence[float]],
    errors: Sequence[np.ndarray],
    start: Sequence[int] | None = None,
) -> list[Rung]:
    """For a model with one very large layer, such as a decoder's head.

    Changing that one may gain far more accuracy than is needed, where a few small ones would do.
    So this has the best rungs of two ladders, one of which leaves it for last.
    """

    def cost(rung: Rung) -> float:
        return sum(each[choice] for each, choice in zip(costs, rung.choices, strict=True))

    plain = climb(costs, errors, start)
    patient = climb(costs, errors, start, _LONG_STEP * cost(plain[0]))
    rungs = plain[:1]
    for rung in sorted(plain + patient, key=lambda rung: (cost(rung), rung.noise)):
        rungs += [rung] if rung.noise < rungs[-1].noise else []
    return rungs
