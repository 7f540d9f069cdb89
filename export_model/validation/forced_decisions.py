"""Near ties that the export settles by following the fp32 graph, as in a detector.

A run that differs from the reference is repeated with teacher forcing: each decision of the export,
such as a score filter or NMS, gets the operands that it had in the fp32 graph. Then every output
must match, and so must the operands that the export computed itself. A wrong threshold still fails,
since the export's own nodes decide.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from export_model.data.cases import Case
from export_model.execution.blocks import BlockRunner
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import decisions, detectors
from export_model.report import Comparison
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.measures import NOT_FINITE


def run_with_operands(
    model: ir.Model, keys: Collection[str], samples: Sequence[Arrays]
) -> Iterator[tuple[Arrays, Arrays]]:
    """Run an fp32 graph, and yield each sample's outputs and the operands with these keys.

    Both are empty for a sample on which the graph stops.
    """
    runnable = in_standard_ops(decisions.observing(model, keys))
    with BlockRunner(runnable, samples, keep_going=True) as runner:
        for index, run in enumerate(runner.outputs()):
            operands = {key: run.pop(key) for key in keys if key in run}
            yield ({}, {}) if index in runner.errors else (run, operands)


def forced_graph_and_inputs(model: ir.Model, inputs: Arrays) -> tuple[ir.Model, Arrays]:
    """Fix an fp32 detector's decisions on one sample, so that its outputs follow errors smoothly.

    Any other graph is returned as it is.
    """
    keys = detectors.detector_keys(model.graph)
    if not keys:
        return model, inputs
    ((_, operands),) = run_with_operands(model, keys, [inputs])
    return decisions.forced(model, operands), decisions.forced_inputs(inputs, operands)


def forced_case(case: Case, forced_model: ir.Model) -> Case:
    """Return the case for `decisions.forced`. Its operands are both inputs and expected outputs."""
    names = {value.name for value in forced_model.graph.outputs}
    operands = {key: x for key, x in (case.decision_operands or {}).items() if key in names}
    inputs = decisions.forced_inputs(case.sample.inputs, operands)
    sample = dataclasses.replace(case.sample, inputs=inputs)
    return dataclasses.replace(
        case, sample=sample, expected=case.expected | operands, decision_operands=None
    )


def forces_quantizers(model: ir.Model, keys: Collection[str]) -> bool:
    return any(key in keys for key in decisions.quantizer_keys(model.graph))


def forced_graph_and_criteria(
    model: ir.Model, keys: Collection[str], criteria: Criteria
) -> tuple[ir.Model, Criteria]:
    """Force these operands. With quantizers forced, errors do not add up, so each must be tiny."""
    if forces_quantizers(model, keys):
        criteria = criteria.with_margin(max(0, Criteria().min_psnr - criteria.min_psnr))
    return decisions.forced(model, keys), criteria


def may_be_ties(results: Sequence[Comparison]) -> bool:
    is_finite = not any(result.problem in NOT_FINITE for result in results)
    return is_finite and not all(result.passed for result in results)


def with_forced_run(
    own: Sequence[Comparison], forced: list[Comparison], criteria: Criteria
) -> list[Comparison]:
    """Judge by the forced run, and by how many detections the ties changed in the export's own."""
    forced = [dataclasses.replace(x, detections=None, unpaired=None) for x in forced]
    return [*forced, *(criteria.judge_count(x) for x in own if x.detections is not None)]


def add_operands(model: ir.Model, keys: Collection[str], cases: Sequence[Case]) -> None:
    """Give each case the operands with these keys, from its run in the fp32 graph `model`."""
    runs = run_with_operands(model, keys, [case.sample.inputs for case in cases])
    for case, (_, operands) in zip(cases, runs, strict=True):
        case.decision_operands = operands


def ranking_keys(graph: ir.Graph) -> list[str]:
    """Name the operands of the ArgMin, ArgMax and TopK after layers, such as a codebook's."""
    deciding = filter(None, (value.producer() for value in decisions.choices(graph)))
    ranking = [node for node in deciding if q.kind(node) in ("ArgMax", "ArgMin", "TopK")]
    return decisions.operand_keys(graph, ranking)
