"""An order of plans, from the cheapest to the exact one, each a little more accurate.

The layers' errors add up in power. So each rung changes the one layer that takes most error away
for the cost that it adds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Rung(NamedTuple):
    choices: tuple[int, ...]
    """An option for each layer."""
    noise: float
    """The worst of the sums of their errors."""


def climb(
    costs: Sequence[Sequence[float]],
    errors: Sequence[np.ndarray],
    start: Sequence[int] | None = None,
) -> list[Rung]:
    """For each layer, `costs` is [options] and `errors` is [options, measures].

    The last rung gives each layer its most accurate option.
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
        layer, option = np.unravel_index(rates.argmax(), rates.shape)
        now[layer] = option
