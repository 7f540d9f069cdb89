"""Finding the tensors whose rounding causes the most error at the outputs.

One fp32 graph gets a switch on each tensor that the plan would round. A run with only a span of the
switches on measures those tensors' error, and the worst span is halved until the runs are spent.
"""

from __future__ import annotations

import abc
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.isolation import IsolatedSession
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, redirect
from export_model.precision.calibration import PART_OF, with_attention_decomposed
from export_model.precision.plan import PrecisionPlan
from export_model.providers.kernels import in_tf32
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.forced_decisions import forced_graph_and_inputs

logger = logging.getLogger(__name__)

_MOST_SPLITS = 24


class Rounding(abc.ABC):
    """How a scheme rounds single tensors, simulated in fp32."""

    @abc.abstractmethod
    def rounded_tensors(self, model: ir.Model, plan: PrecisionPlan) -> list[str]:
        """Name the tensors of the fp32 graph that the plan rounds, in graph order."""

    @abc.abstractmethod
    def round(self, b: Builder, value: ir.Value) -> ir.Value:
        """Emit an fp32 tensor that has the error which this scheme would give `value`."""

    def emulate_kernel(self, b: Builder, node: ir.Node) -> ir.Value:
        """Emit an fp32 node's output, with any error that arises inside its kernel."""
        return node.outputs[0]


class _Span(NamedTuple):
    error_ratio: float
    """At the outputs, when only these tensors are rounded."""
    indices: range


def most_sensitive_tensors(
    model: ir.Model,
    scheme: Rounding,
    plan: PrecisionPlan,
    inputs: Arrays,
    criteria: Criteria,
    allowed: float,
    failed_ratio: float = 0,
) -> list[str]:
    """Name enough tensors, the most sensitive first, to bring the error ratio down to `allowed`.

    `failed_ratio` is that of a failed validation, where a provider may round more than here.
    With one, at least one tensor is named.
    """
    names = scheme.rounded_tensors(model, plan)
    if not names:
        return []
    model, inputs = forced_graph_and_inputs(model, inputs)
    progress.stage("Measuring each tensor's sensitivity", 1 + 2 * _MOST_SPLITS)
    switched, switches = _with_switches(model, scheme, plan, names)
    with IsolatedSession(switched, as_written=True) as session:
        exact = session.run(inputs | {switches: np.zeros(len(names), bool)})

        def measure(indices: range) -> _Span:
            actual = session.run(inputs | {switches: np.isin(np.arange(len(names)), indices)})
            ratio = criteria.error_ratio(criteria.compare_all(actual, exact, "", inputs))
            logger.debug("Rounding the tensors in %s gives an error ratio of %.3g", indices, ratio)
            progress.advance()
            return _Span(ratio, indices)

        whole = measure(range(len(names)))
        if whole.error_ratio < failed_ratio < math.inf:
            allowed *= whole.error_ratio / failed_ratio
        if not failed_ratio and whole.error_ratio <= allowed:
            return []
        spans = _bisect(whole, measure, allowed)
    spans.sort(key=lambda span: (-span.error_ratio / len(span.indices), span.indices.start))
    chosen: list[str] = []
    while spans and (not chosen or sum(span.error_ratio for span in spans) > allowed):
        chosen += [names[index] for index in spans.pop(0).indices]
    return chosen


def error_of_tf32(model: ir.Model, inputs: Arrays, criteria: Criteria) -> float:
    """Return the error ratio of an fp32 graph in TF32. No plan that allows TF32 does better."""
    model, inputs = forced_graph_and_inputs(model, inputs)
    copy = with_attention_decomposed(model)
    begin_edit(copy)
    switch = ir.val(Builder.at_start(copy.graph, "switch").name(), q.BOOL, [])
    copy.graph.inputs.append(switch)
    for node in list(copy.graph.all_nodes()):
        if q.kind(node) in ops.LINEAR_OPS and node.outputs[0].dtype == q.FLOAT:
            b = Builder(node)
            for index, value in enumerate(q.operands(node)[:2]):
                node.replace_input_with(index, b.Where(switch, in_tf32(b, value), value))
    with IsolatedSession(copy, as_written=True) as session:
        exact, actual = (
            session.run(inputs | {q.name_of(switch): np.array(x)}) for x in (False, True)
        )
    return criteria.error_ratio(criteria.compare_all(actual, exact, "", inputs))


def _bisect(whole: _Span, measure: Callable[[range], _Span], allowed: float) -> list[_Span]:
    spans = [whole]
    for _ in range(_MOST_SPLITS):
        divisible = [span for span in spans if len(span.indices) > 1]
        if sum(span.error_ratio for span in divisible) <= allowed:
            break
        worst = max(divisible, key=lambda span: span.error_ratio)
        middle = len(worst.indices) // 2
        spans.remove(worst)
        spans += [measure(worst.indices[:middle]), measure(worst.indices[middle:])]
    return spans


def _with_switches(
    model: ir.Model, scheme: Rounding, plan: PrecisionPlan, names: list[str]
) -> tuple[ir.Model, str]:
    """Return the graph, and its input of switches. An attention's nodes all share one switch."""
    positions = {name: position for position, name in enumerate(names)}
    converted = (node for node in model.graph.all_nodes() if node.name not in plan.fp32_nodes)
    outputs = {node.name: q.name_of(node.outputs[0]) for node in converted}
    copy = with_attention_decomposed(model)
    begin_edit(copy)
    switches = ir.val(Builder.at_start(copy.graph, "switch").name(), q.BOOL, [len(names)])
    copy.graph.inputs.append(switches)
    for value in list(q.all_values(copy)):
        node = value.producer()
        attention = node.metadata_props.get(PART_OF, "") if node else ""
        position = positions.get(q.name_of(value), positions.get(outputs.get(attention, "")))
        if position is None or not q.is_tensor(value, q.FLOAT):
            continue
        uses = list(value.uses())
        is_converted = node is not None and (attention or node.name) in outputs
        for group in [[use] for use in uses] if value.is_initializer() else [uses]:
            b = Builder(group[0][0]) if value.is_initializer() else Builder.following(value)
            computed = value
            if node is not None and is_converted and value is node.outputs[0]:
                computed = scheme.emulate_kernel(b, node)
            gated = b.Where(b.Gather(switches, b.const(position)), scheme.round(b, computed), value)
            redirect(value, gated, group)
            if value.graph is copy.graph and node is not None and value.is_graph_output():
                copy.graph.outputs[copy.graph.outputs.index(value)] = gated
    return copy, q.name_of(switches)
