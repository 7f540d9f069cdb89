"""Comparing a quantized model with a reference that breaks its rounding ties as the graph does.

The graph runs once more with its quantized tensors as outputs, and the source model is given those.
`exporters/quantized/ties.py` says when it takes one. The saved file is then held to fp32's
thresholds, against that reference.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model.data.cases import Case
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import decisions
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.providers.lookup import provider_named
from export_model.providers.provider import Provider
from export_model.report import Check
from export_model.shapes.arrays import Arrays
from export_model.validation.reference import RoundingReference
from export_model.validation.runs import run_with_inner_tensors


def round_as_in(
    check: Check, path: Path, reference: RoundingReference, cases: Sequence[Case]
) -> None:
    """Give the cases the references for one check of the file at `path`."""
    provider, model = provider_named(check.provider), load_graph(path)
    model = in_standard_ops(model) if check.emulated or check.expanded else model
    for case, expected in references_with_ties(model, reference, cases, provider, check.emulated):
        case.expected = expected


def references_with_ties(
    model: ir.Model,
    reference: RoundingReference,
    cases: Sequence[Case],
    provider: Provider | None = None,
    as_written: bool = False,
) -> Iterator[tuple[Case, Arrays]]:
    """Yield each case that the graph can run, with the outputs that it is to give."""
    model = with_known_types(model)
    nodes = [node for node in model.graph if _is_rounded_activation(node)]
    nodes = list({_integers_and_zero_point(node): node for node in nodes}.values())
    choices = decisions.choices(model.graph)
    parts = (
        x for node in nodes for x in _integers_and_zero_point(node) if x and q.stored(x) is None
    )
    samples = [case.sample.inputs for case in cases]
    runs = run_with_inner_tensors(model, [*parts, *choices], samples, provider, as_written)
    for case, arrays in zip(cases, runs, strict=True):
        if not arrays:
            continue
        quantized = [_without_zero_point(node, arrays) for node in nodes]
        expected = reference(case.sample, quantized, [arrays[q.name_of(x)] for x in choices])
        if expected.keys() >= case.expected.keys():
            yield case, {name: expected[name] for name in case.expected}


def _is_rounded_activation(node: ir.Node) -> bool:
    """Take both ends of a pair, as a ReLU that became its Clip may be on either side in PyTorch.

    A quantizer of more than 8 bits is written with Round.
    """
    kinds = ("QuantizeLinear", "DequantizeLinear", "Round")
    return q.kind(node) in kinds and q.stored(node.inputs[0]) is None


def _integers_and_zero_point(node: ir.Node) -> tuple[ir.Value, ir.Value | None]:
    is_reader = q.kind(node) == "DequantizeLinear"
    return q.operand(node, 0) if is_reader else node.outputs[0], q.optional(node, 2)


def _without_zero_point(node: ir.Node, arrays: Arrays) -> np.ndarray:
    integers, zero_point = _integers_and_zero_point(node)
    values = arrays[q.name_of(integers)].astype(np.float32)
    if zero_point is None:
        return values
    offset = arrays.get(q.name_of(zero_point), q.small_weight(zero_point))
    assert offset is not None
    if offset.ndim:
        trailing = values.ndim - 1 - q.attr(node, "axis", 1) % max(values.ndim, 1)
        offset = offset.reshape(-1, *[1] * trailing)
    return np.asarray(values - offset)
