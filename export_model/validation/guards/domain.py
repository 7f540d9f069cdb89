"""Writing the guards that validation kept in their simplest form."""

from __future__ import annotations

import copy
from collections.abc import Collection

from export_model.report import Domain
from export_model.shapes.expressions import Expression
from export_model.shapes.input_checks import AxisRules
from export_model.validation.guards.edge_shapes import IMPRACTICAL_TENSOR_SIZE, EdgeShapes
from export_model.validation.guards.suite import ValidationSuite

_SIZES_SCANNED = 1 << 13


def simplify_guards(
    guards: Collection[Expression], suite: ValidationSuite
) -> tuple[AxisRules, Domain]:
    """Turn the guards that bound one axis into its minimum or limit, and list the others.

    A guard is remote if no shape that is of practical use, and that the source model itself
    supports, violates it.
    """
    rules = copy.deepcopy(suite.source.axis_rules)
    for axis, size in suite.traced.items():
        on_axis = [guard for guard in guards if guard.axes == {axis}]
        if on_axis and (bounds := _bounds(on_axis, axis, size, rules.get(axis, {}))):
            rules.setdefault(axis, {}).update(bounds)
    shapes, domain = EdgeShapes(rules, suite.workload, suite.traced, suite.traced), Domain()
    for guard in guards:
        if _follows_from(rules, guard):
            continue
        others = [] if guard in suite.inherited_guards else suite.inherited_guards
        is_practical = any(
            all(other.at(boundary.outside) for other in others)
            and suite.workload.largest_tensor(boundary.outside) < IMPRACTICAL_TENSOR_SIZE
            for boundary in shapes.boundaries(guard)
        )
        (domain.conditions if is_practical else domain.remote_conditions).append(guard.text)
    return rules, domain


def _bounds(
    guards: list[Expression], axis: str, traced: int, rule: dict[str, int]
) -> dict[str, int]:
    """Scan for an axis's minimum and limit. A guard that they do not imply is still enforced."""

    def holds(size: int) -> bool:
        return all(guard.at({axis: size}) for guard in guards)

    step, bounds = rule.get("multiple", 1), {}
    start = max(step, rule.get("minimum", 1))
    minimum = next((n for n in range(start, traced) if n % step == 0 and holds(n)), traced)
    if minimum > start:
        bounds["minimum"] = minimum
    constants = (n for guard in guards for n in guard.constants if n < 1 << 16)
    end = max(_SIZES_SCANNED, 4 * max([traced, *constants]))
    limit = next(n for n in range(end, traced - 1, -1) if n == traced or holds(n))
    is_new_limit = 2 * limit < end and limit < rule.get("limit", end)
    if is_new_limit and not any(holds(end << power) for power in range(12)):
        bounds["limit"] = limit
    return bounds


def _follows_from(rules: AxisRules, guard: Expression) -> bool:
    if len(guard.axes) != 1:
        return False
    (axis,) = guard.axes
    rule = rules.get(axis, {})
    if not 0 < rule.get("limit", 0) <= 1 << 16:
        return False
    sizes = range(rule.get("minimum", 0), rule["limit"] + 1)
    return all(guard.at({axis: n}) for n in sizes if n % rule.get("multiple", 1) == 0)
