"""Guard probes: test cases that violate a guard, to learn whether the graph needs it.

The guard `n <= 32` is probed at n=33, and at n=135 too, since both paths of `max(n, 33)` agree at
the boundary. The user's own code is traced again at n=33, since it may hold a nested branch, such
as `n == 100`. Any shape that violates the nested guard is one more probe of the outer one.
"""

from __future__ import annotations

import itertools
import logging

from export_model import progress
from export_model.data.cases import Case
from export_model.shapes.expressions import Expression, Sizes
from export_model.validation.guards.edge_shapes import IMPRACTICAL_TENSOR_SIZE, Boundary, EdgeShapes
from export_model.validation.guards.suite import ValidationSuite

logger = logging.getLogger(__name__)

_FEWEST_RETRACES, _MOST_RETRACES = 2, 12
_RETRACED_NODES = 3000
"""The budget of all further traces together, since tracing is slow."""
_MOST_CORNER_AXES = 3
_MOST_DROPPED_BRANCHES = 4
"""It is small because they are probed in every combination."""


class GuardProbes:
    """Adds the guard probes to a suite, and remembers which guard each one tests."""

    def __init__(self, suite: ValidationSuite) -> None:
        self._suite, self._shapes = suite, suite.shapes
        self._is_users_code = suite.source.is_users_code
        self.by_guard: dict[Expression, list[Case]] = {}
        """A guard that could not be probed in full is absent, and so cannot be dropped."""

    def add(self) -> None:
        probes = []
        for guard in progress.track(self._suite.guards, "Running the reference, on guard probes"):
            probes += self._probe(guard)
        probes += self._probe_combinations()
        if self._is_users_code:
            self._follow_nested_branches(list(dict.fromkeys(probes)))

    def is_harmless(self, branch: Expression) -> bool:
        """Tell whether its other path was seen to run the traced ops, and never any others."""
        results = {case.runs_traced_ops for case in self.by_guard.get(branch, [])}
        return True in results and False not in results

    def _probe(self, guard: Expression) -> list[Case]:
        """Add the probes of one guard, and return those that are right at its boundaries."""
        suite, boundaries = self._suite, self._shapes.boundaries(guard, self._suite.guards)
        if not boundaries:
            case = suite.case_at_first(x for x in self._smallest_sizes(guard) if not guard.at(x))
            if case is not None:
                self.by_guard[guard] = [case]
            elif self._is_users_code:
                self._probe_corner(guard)
        nearest, farther = [], []
        for boundary in boundaries:
            if not self._shapes.is_affordable(boundary.outside):
                continue
            case = suite.case_at(boundary.outside)
            if case is None:
                if boundary.outside in suite.refused:
                    continue
                return []  # the suite is full
            nearest.append(case)
            if self._is_users_code and self._shapes.is_cheap(boundary.inside):
                suite.case_at(boundary.inside)
            if self._is_users_code or {"<", ">"} & set(guard.text):
                farther.append(self._probe_beyond(guard, boundary))
        if nearest:
            self.by_guard[guard] = [*nearest, *filter(None, farther)]
        return nearest

    def _smallest_sizes(self, guard: Expression) -> list[Sizes]:
        """Return the shapes to try for a guard that has no boundary along any one axis."""
        suite = self._suite
        if self._is_users_code:  # only an empty tensor may violate it
            return [{**suite.traced, axis: 0} for axis in sorted(guard.axes)]
        # Several axes together may, as in `past + sequence != 1`.
        known = [suite.traced, *(case.sizes for case in suite.cases if case.required)]
        return [{**suite.traced, **{axis: min(x[axis] for x in known) for axis in guard.axes}}]

    def _probe_corner(self, guard: Expression) -> None:
        """Probe with all its axes at 0 or 1, as `past + time != 1` needs for a stream's first step.

        A case with an empty output is run too, but does not count as a probe.
        """
        suite, axes = self._suite, sorted(guard.axes)
        rows = itertools.product((0, 1), repeat=len(axes)) if len(axes) <= _MOST_CORNER_AXES else ()
        corners = ({**suite.traced, **dict(zip(axes, row, strict=True))} for row in rows)
        cases = filter(None, (suite.case_at(sizes) for sizes in corners if not guard.at(sizes)))
        probes = [case for case in cases if all(array.size for array in case.expected.values())]
        if probes:
            self.by_guard[guard] = probes

    def _probe_beyond(self, guard: Expression, boundary: Boundary) -> Case | None:
        """Probe far past a boundary, violating no further guard that a failure could be due to."""
        holding = [other for other in self._suite.guards if other.at(boundary.outside)]
        candidates = (
            sizes
            for sizes in self._shapes.beyond(boundary)
            if not guard.at(sizes) and all(other.at(sizes) for other in holding)
        )
        cheap = filter(self._shapes.is_cheap, candidates)
        return self._suite.case_at_first(itertools.islice(cheap, 4))

    def _probe_combinations(self) -> list[Case]:
        """Violate harmless branches together, since one may set a flag that another reads."""
        suite = self._suite
        harmless = list(filter(self.is_harmless, suite.branches))
        while len(harmless) > _MOST_DROPPED_BRANCHES:
            del self.by_guard[harmless.pop()]
        if len(harmless) < 2:
            return []
        seen, probes = {tuple(suite.violated_branches(case.sizes)) for case in suite.cases}, []
        probed = [case.sizes for branch in harmless for case in self.by_guard[branch]]
        for sizes in self._shapes.combinations(probed):
            violated = tuple(suite.violated_branches(sizes))
            if len(violated) < 2 or violated in seen or not set(violated) <= set(harmless):
                continue
            case = suite.case_at(sizes) if self._shapes.is_affordable(sizes) else None
            if case is not None:
                probes.append(case)
                for branch in self.by_guard.keys() & violated:
                    self.by_guard[branch].append(case)
            elif sizes in suite.refused:
                continue
            else:
                self.by_guard.pop(violated[-1], None)
            seen.add(violated)
        return probes

    def _follow_nested_branches(self, probes: list[Case]) -> None:
        """Trace again at each probe, depth first, for as long as the budget lasts."""
        suite = self._suite
        known = {guard.text for guard in suite.guards}
        probes.sort(key=lambda case: not suite.violated_branches(case.sizes))
        pending = [case for case in reversed(probes) if case.runs_traced_ops is not False]
        affordable = _RETRACED_NODES // (len(suite.model.graph) + 1)
        for _ in range(max(_FEWEST_RETRACES, min(_MOST_RETRACES, affordable))):
            if pending:
                pending += self._probe_nested_guards(pending.pop(), known)
        for case in pending:
            if case not in probes or suite.violated_branches(case.sizes):
                self._keep_guards_violated_at(case.sizes)

    def _probe_nested_guards(self, outer: Case, known: set[str]) -> list[Case]:
        """Probe the new guards that a trace on `outer` records. Returns the cases to trace next."""
        suite, texts = self._suite, self._suite.source.guards_at(outer.sample)
        if texts is None:
            self._keep_guards_violated_at(outer.sizes)
            return []
        shapes = EdgeShapes(suite.source.axis_rules, suite.workload, outer.sizes, outer.sizes)
        guards = map(Expression, texts)
        nested = [x for x in guards if x.text not in known and x.axes <= outer.sizes.keys()]
        known.update(guard.text for guard in nested)
        to_trace = []
        for sizes in (edge.outside for guard in nested for edge in shapes.boundaries(guard)):
            enclosing = [x for x in self.by_guard if not x.at(sizes) and not x.at(outer.sizes)]
            if not enclosing or suite.workload.largest_tensor(sizes) >= IMPRACTICAL_TENSOR_SIZE:
                continue
            is_new = all(case.sizes != sizes for case in suite.cases)
            probe = suite.case_at(sizes) if self._shapes.is_affordable(sizes) else None
            if probe is not None:
                for guard in enclosing:
                    self.by_guard[guard].append(probe)
                if is_new and probe.runs_traced_ops is not False:
                    to_trace.append(probe)
            elif sizes not in suite.refused:
                self._keep_guards_violated_at(sizes)
        return to_trace

    def _keep_guards_violated_at(self, sizes: Sizes) -> None:
        logger.debug("A nested branch at %s could not be followed", sizes)
        self.by_guard = {guard: cases for guard, cases in self.by_guard.items() if guard.at(sizes)}
