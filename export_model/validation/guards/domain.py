"""Stating the conditions that remain after validation, as plainly as they can be."""

from __future__ import annotations

import copy
from collections.abc import Collection

from export_model.graph.analysis.workload import Workload
from export_model.report import Domain
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.input_checks import AxisRules
from export_model.validation.guards.edge_shapes import SizeChooser

_SCANNED = 1 << 13
BEYOND_PRACTICE = 1 << 29
"""A size at which one tensor has this many values is of no practical use."""


def state(
    conditions: Collection[Expression],
    rules: AxisRules,
    workload: Workload,
    traced: Sizes,
    given: Collection[Expression] = (),
) -> tuple[AxisRules, Domain]:
    """A condition that only bounds one axis becomes that axis's minimum or limit.

    `given` are the original's own. Sizes that break one of those are of no use to any other.
    """
    rules = copy.deepcopy(rules)
    for axis, size in traced.items():
        own = [each for each in conditions if each.axes == {axis}]
        if own and (bounds := _bounds(own, axis, size, rules.get(axis, {}))):
            rules.setdefault(axis, {}).update(bounds)
    chooser, domain = SizeChooser(rules, workload, traced, traced), Domain()
    for condition in conditions:
        if _follows_from(rules, condition):
            continue
        sizes = (crossing.outside for crossing in chooser.crossings(condition))
        others = [] if condition in given else given
        usable = (each for each in sizes if all(other.at(each) for other in others))
        practical = any(workload.largest_tensor(each) < BEYOND_PRACTICE for each in usable)
        (domain.conditions if practical else domain.remote_conditions).append(condition.text)
    return rules, domain


def _bounds(own: list[Expression], axis: str, traced: int, rule: dict[str, int]) -> dict[str, int]:
    """These never let in a size that a condition refuses, since the conditions are kept too."""

    def holds(size: int) -> bool:
        return all(each.at({axis: size}) for each in own)

    step, bounds = rule.get("multiple", 1), {}
    start = max(step, rule.get("minimum", 1))
    least = next(
        (size for size in range(start, traced) if size % step == 0 and holds(size)), traced
    )
    if least > start:
        bounds["minimum"] = least
    end = max(_SCANNED, 4 * traced, *(4 * x for each in own for x in each.constants if x < 1 << 16))
    top = next(size for size in range(end, traced - 1, -1) if size == traced or holds(size))
    if (
        2 * top < end
        and top < rule.get("limit", end)
        and not any(holds(end << n) for n in range(12))
    ):
        bounds["limit"] = top
    return bounds


def _follows_from(rules: AxisRules, condition: Expression) -> bool:
    if len(condition.axes) != 1:
        return False
    (axis,) = condition.axes
    rule = rules.get(axis, {})
    if not 0 < rule.get("limit", 0) <= 1 << 16:
        return False
    sizes = range(rule.get("minimum", 0), rule["limit"] + 1)
    return all(condition.at({axis: n}) for n in sizes if n % rule.get("multiple", 1) == 0)
