"""Finding the tensors whose rounding costs the outputs most.

One fp32 graph gets a switch on each tensor that the plan would round. Runs with only some switches
on measure what those tensors cost, and the costliest stretch is halved until the runs are spent.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.execution.isolation import IsolatedSession
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, redirect
from export_model.precision.calibration import INSIDE, with_attention_written_out
from export_model.precision.plan import PrecisionPlan
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria

_RUNS = 48
_MARGIN_DB = 3


class Rounding(abc.ABC):
    """What a scheme does to single tensors."""

    @abc.abstractmethod
    def rounded_tensors(self, model: ir.Model, plan: PrecisionPlan) -> list[str]:
        """The tensors of the fp32 graph that the plan rounds, in graph order."""

    @abc.abstractmethod
    def round(self, b: Builder, value: ir.Value) -> ir.Value:
        """An fp32 tensor with the error that this scheme would give it."""

    def computed(self, b: Builder, node: ir.Node) -> ir.Value:
        """An fp32 node's result, with any error that arises inside it under this scheme."""
        return node.outputs[0]


class _Stretch(NamedTuple):
    noise: float
    """The error's power at the outputs, when only these tensors are rounded."""
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def costliest(
    model: ir.Model,
    scheme: Rounding,
    plan: PrecisionPlan,
    inputs: Arrays,
    criteria: Criteria,
    attempt: int,
    observed: float,
) -> list[str]:
    """The tensors to promote: enough to meet the criteria, with a margin that grows by `attempt`.

    The first attempt, number 1, takes few: an estimate that asks for many is often too cautious.

    `observed` is the noise that validation found. A provider may round more than the switches do.
    """
    names = scheme.rounded_tensors(model, plan)
    if not names:
        return []
    most = max(16, len(names) // 8) if attempt == 1 else len(names)
    allowed = 10 ** (-attempt * _MARGIN_DB / 10)
    switched, switch = _with_switches(model, scheme, plan, names)
    with IsolatedSession(switched, as_written=True) as session:
        return _search(
            names,
            lambda on: session.run(inputs | {switch: on}),
            lambda actual, exact: criteria.noise(criteria.compare_all(actual, exact, "", inputs)),
            allowed,
            observed,
        )[:most]


def _search(
    names: list[str],
    run: Callable[[np.ndarray], Arrays],
    noise: Callable[[Arrays, Arrays], float],
    allowed: float,
    observed: float,
) -> list[str]:
    def outputs(start: int, stop: int) -> Arrays:
        on = np.zeros(len(names), bool)
        on[start:stop] = True
        return run(on)

    exact = outputs(0, 0)

    def measured(start: int, stop: int) -> _Stretch:
        return _Stretch(noise(outputs(start, stop), exact), start, stop)

    stretches = [measured(0, len(names))]
    if stretches[0].noise < observed < math.inf:
        allowed *= stretches[0].noise / observed
    for _ in range(_RUNS // 2):
        divisible = [each for each in stretches if each.length > 1]
        if sum(each.noise for each in divisible) <= allowed:
            break
        worst = max(divisible, key=lambda each: each.noise)
        middle = worst.start + worst.length // 2
        stretches.remove(worst)
        stretches += [measured(worst.start, middle), measured(middle, worst.stop)]
    stretches.sort(key=lambda each: (-each.noise / each.length, each.start))
    chosen: list[str] = []
    while stretches and (not chosen or sum(each.noise for each in stretches) > allowed):
        worst = stretches.pop(0)
        chosen += names[worst.start : worst.stop]
    return chosen


def _with_switches(
    model: ir.Model, scheme: Rounding, plan: PrecisionPlan, names: list[str]
) -> tuple[ir.Model, str]:
    """What is inside attention shares the switch of its output."""
    index = {name: position for position, name in enumerate(names)}
    results = {
        n.name: q.name_of(n.outputs[0])
        for n in model.graph.all_nodes()
        if n.name not in plan.fp32_nodes
    }
    copy = with_attention_written_out(model)
    begin_edit(copy)
    switch = ir.val(Builder.at_start(copy.graph, "switch").name(), q.BOOL, [len(names)])
    copy.graph.inputs.append(switch)

    def is_lowered(node: ir.Node) -> bool:
        return node.metadata_props.get(INSIDE, node.name) in results

    for value in list(q.all_values(copy)):
        producer = value.producer()
        owner = results.get(producer.metadata_props.get(INSIDE, "")) if producer else None
        position = index.get(q.name_of(value), index.get(owner or ""))
        if position is None or not q.is_tensor(value, q.FLOAT):
            continue
        uses = list(value.uses())
        for group in [[use] for use in uses] if value.is_initializer() else [uses]:
            b = Builder(group[0][0]) if value.is_initializer() else Builder.following(value)
            computed = value
            if producer is not None and is_lowered(producer) and value is producer.outputs[0]:
                computed = scheme.computed(b, producer)
            gated = b.Where(b.Gather(switch, b.const(position)), scheme.round(b, computed), value)
            redirect(value, gated, group)
            if value.graph is copy.graph and producer is not None and value.is_graph_output():
                copy.graph.outputs[copy.graph.outputs.index(value)] = gated
    return copy, q.name_of(switch)
