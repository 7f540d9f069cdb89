"""Near ties in fp32, as between two experts or two codes: PyTorch takes the graph's choices."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import decisions
from export_model.shapes.arrays import Arrays
from export_model.validation.runs import run_with_inner_tensors
from export_model.validation.source import SourceModel

logger = logging.getLogger(__name__)

FOLLOWED = (
    "Two experts, codes or other choices were at times equal up to rounding, and the export chose "
    "differently from the original. Such runs were compared with both making the same choice."
)


def follow_near_ties(model: ir.Model, source: SourceModel, cases: Sequence[Case]) -> int:
    """Compute the cases' references again, with each near tie broken as the saved graph breaks it.

    Returns how many choices that changed. Any other difference in a choice remains a failure.
    """
    progress.stage("Looking for near ties", len(cases))
    changed, samples = 0, [case.sample.inputs for case in cases]
    for case, choices in zip(cases, choices_on(model, samples), strict=True):
        expected, count = source.reference_with_ties(case.sample, choices)
        if count:
            logger.debug("%d near ties went the other way on %s", count, case.sample.label)
            case.expected = expected
        changed += count
        progress.advance()
    return changed


def choices_on(model: ir.Model, samples: Sequence[Arrays]) -> list[list[np.ndarray]]:
    """For each sample, return each decision's result and operands, rounded as in validation."""
    model = in_standard_ops(model)
    results = decisions.with_operands(decisions.choices(model.graph))
    runs = run_with_inner_tensors(model, results, samples)
    return [[outputs[q.name_of(x)] for x in results] if outputs else [] for outputs in runs]
