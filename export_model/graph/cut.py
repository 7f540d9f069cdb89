"""Choosing a side for each node so that the fewest tensors need converting.

Both layouts and precisions pose this problem: a tensor costs one Transpose, or one Cast, unless its
producer and all its consumers are on the same side. That is a minimum cut of a hypergraph.
Each tensor is a hyperedge, or *net*, whose ends are those nodes.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable, Iterable
from typing import Any


class Side(enum.Enum):
    """Stands in a net for an end whose side is already settled."""

    STAY = enum.auto()
    MOVE = enum.auto()


def cheapest_move(nets: Iterable[Collection[Hashable]]) -> set[Any]:
    """The smallest set of members to move that leaves the fewest nets with ends on both sides.

    It is empty unless moving lowers that number.
    """
    import networkx  # not in the runtime-only install

    nets = [net for net in nets if len(net) > 1 and not (Side.STAY in net and Side.MOVE in net)]
    groups = networkx.utils.UnionFind()
    for net in nets:
        groups.union(*(end for end in net if not isinstance(end, Side)))
    problems: dict[Hashable, list[Collection[Hashable]]] = {}
    for net in nets:
        member = next(end for end in net if not isinstance(end, Side))
        problems.setdefault(groups[member], []).append(net)
    return {member for problem in problems.values() for member in _solve(problem)}


def _solve(nets: list[Collection[Hashable]]) -> set[Any]:
    import networkx

    if not any(Side.MOVE in net for net in nets):
        return set()
    flow = networkx.DiGraph()
    flow.add_nodes_from(Side)
    for index, net in enumerate(nets):
        flow.add_edge((index, "in"), (index, "out"), capacity=1)
        for end in net:
            flow.add_edge(end, (index, "in"))
            flow.add_edge((index, "out"), end)
    _, (_, moved) = networkx.minimum_cut(
        flow, Side.STAY, Side.MOVE, flow_func=networkx.algorithms.flow.boykov_kolmogorov
    )
    return {end for net in nets for end in net if end in moved} - {Side.MOVE}
