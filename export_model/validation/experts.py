"""What the test cases cannot show of a mixture of experts: the experts that none chooses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.blocks import BlockRunner
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.experts import ExpertLayer
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.shapes.arrays import Arrays
from export_model.validation.source import ExpertCase

_QUIET = 0.25
"""An expert may give almost nothing for some rows. Its error is then compared with this fraction
of the median expert's power on tokens."""


class ExpertResult(NamedTuple):
    snr: float
    module: str
    expert: int


def run_every_expert(
    model: ir.Model,
    emulation: Pass | None,
    cases: Mapping[ExpertLayer, ExpertCase],
    sample: Arrays,
) -> list[ExpertResult]:
    """Run each expert of a saved graph on the CPU, cut off from its router.

    `sample` is the one that the cases came from. The nodes may still read its sizes.
    """
    runs = max(len(case.rows) for case in cases.values())
    progress.stage("Running every expert", runs)
    model, samples = with_known_types(model), [dict(sample) for _ in range(runs)]
    values = {value.name: value for value in q.all_values(model)}
    begin_edit(model)
    model.graph.outputs.clear()
    for layer, case in cases.items():
        model.graph.outputs.append(values[layer.results])
        for name, arrays in ((layer.rows, case.rows), (layer.experts, case.experts)):
            given = _as_input(values[name])
            for index, inputs in enumerate(samples):
                inputs[q.name_of(given)] = arrays[index % len(arrays)]
    end_edit(model)
    model = in_standard_ops(model, emulation)
    with BlockRunner(model, samples, counted=True, as_written=emulation is not None) as runner:
        outputs = list(runner.outputs())
    results = []
    for layer, case in cases.items():
        actual = np.stack([each[layer.results] for each in outputs[: len(case.rows)]])
        snrs = _snr_by_expert(actual, case)
        results += [ExpertResult(snr, layer.module, i) for i, snr in enumerate(snrs.tolist())]
    return results


def _as_input(value: ir.Value) -> ir.Value:
    """Have the value's readers read a new input of the graph."""
    b = Builder.following(value)
    given = ir.val(b.name(), value.dtype, [None] * (q.rank(value) or 0))
    given.shape = value.shape
    b.graph.inputs.append(given)
    value.replace_all_uses_with(given)
    return given


@np.errstate(all="ignore")
def _snr_by_expert(actual: np.ndarray, case: ExpertCase) -> np.ndarray:
    """Return each expert's SNR on its worst group of rows."""
    count = case.groups.max() + 1
    bins = (case.experts * count + case.groups).ravel()

    def power(rows: np.ndarray) -> np.ndarray:
        sums = np.square(rows, dtype=float).sum(-1).ravel()
        return np.asarray(np.bincount(bins, sums) / np.bincount(bins)).reshape(-1, count)

    signal, error = power(case.results), power(actual - case.results)
    snr = 10 * np.log10(np.maximum(signal, _QUIET * np.median(signal[:, 0])) / error)
    snr = np.where(error == 0, np.inf, np.where(np.isnan(snr), -np.inf, snr))
    return np.asarray(snr.min(1))
