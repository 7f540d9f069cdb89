"""GPTQ (Frantar et al., 2022): the columns not yet quantized make up for each column's error.

Correlated inputs can replace each other, so it minimizes the error of the layer's output, and not
that of its weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import as_input_types, in_standard_ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.calibration import counted
from export_model.precision.quantization import rounding
from export_model.precision.quantization.config import GROUP_SIZE
from export_model.precision.quantization.layers import Layer
from export_model.precision.quantization.observers import are_inactive
from export_model.shapes.arrays import Arrays

_DAMPING, _MEDIAN_DAMPING = 0.1, 0.01
"""Fractions of each diagonal entry, and of their median, that are added to it.

Calibration sees few samples, so each input is taken to be partly independent, and never zero.
"""
_COLUMNS_AT_ONCE = 64
_MOST_HESSIAN_BYTES = 1 << 29
"""Held in memory at one time. The graph runs again for each further batch of layers."""


def gptq_quantizer(hessian: np.ndarray) -> rounding.GroupQuantizer:
    """Factorize a layer's Hessian, and return a function that quantizes the layer's weights."""
    diagonal = hessian.diagonal().astype(np.float32)
    order = np.argsort(-diagonal, kind="stable")  # act-order: the largest inputs go first
    median = np.median(diagonal[diagonal > 0]) if diagonal.any() else 1
    # An inactive input would need huge weights to make up for another, so it is decoupled.
    active = ~are_inactive(diagonal)
    coupled = np.outer(active, active) | np.eye(len(diagonal), dtype=bool)
    damped = hessian.astype(np.float64) * coupled
    damped += np.diag(_DAMPING * diagonal + _MEDIAN_DAMPING * median)
    factor = np.linalg.cholesky(np.linalg.inv(damped[order][:, order]), upper=True)
    # How much of each column's error every later column takes on.
    updates = (factor / factor.diagonal()[:, None]).astype(np.float32)

    def quantize(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
        scales = rounding.group_scales(rows, bits, diagonal)
        by_group = np.ascontiguousarray(scales.T, np.float32)
        columns, quantized = rows.T[order], np.empty(rows.shape[::-1], np.int8)
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            end = min(start + _COLUMNS_AT_ONCE, len(columns))
            errors = np.zeros_like(columns[start:end])
            for done, position in enumerate(range(start, end)):
                index, scale = order[position], by_group[order[position] // GROUP_SIZE]
                column = columns[position] - updates[start:position, position] @ errors[:done]
                quantized[index] = rounding.round_and_clip(column / scale, bits)
                errors[done] = column - quantized[index] * scale
            columns[end:] -= updates[start:end, end:].T @ errors
        return quantized.T, scales

    return quantize


def collect_hessians(
    model: ir.Model, layers: Sequence[Layer], samples: Sequence[Arrays]
) -> Iterator[tuple[Layer, np.ndarray]]:
    """Yield each linear layer's Hessian: X.T @ X, over all the rows X of its input."""
    batches: list[list[Layer]] = []
    room = 0
    for layer in layers:
        size = 4 * layer.inputs**2
        if size > room:
            batches.append([])
            room = _MOST_HESSIAN_BYTES
        batches[-1].append(layer)
        room -= size
    progress.stage("Running GPTQ", len(batches) * len(samples) + len(layers))
    for batch in batches:
        totals = [np.zeros((), np.float32)] * len(batch)
        with IsolatedSession(_with_hessian_outputs(model, batch), as_written=True) as session:
            for inputs in counted(samples):
                outputs = session.run(as_input_types(inputs, model)).values()
                totals = [total + output for total, output in zip(totals, outputs, strict=True)]
        yield from counted(zip(batch, totals, strict=True))


def _with_hessian_outputs(model: ir.Model, layers: Sequence[Layer]) -> ir.Model:
    copy = model.clone()
    begin_edit(copy)
    copies = {node.name: node for node in copy.graph}
    copy.graph.outputs.clear()
    for layer in layers:
        by_input = {}
        for member in layer.computing:
            b, x = Builder(copies[member.name]), q.operand(copies[member.name], 0)
            if x not in by_input:
                channels_last = (0, *range(2, q.rank(x) or 0), 1)
                rows = b.Transpose(x, perm=channels_last) if member.is_conv else x
                rows = b.Reshape(rows, [-1, member.weight.inputs])
                by_input[x] = b.Gemm(rows, rows, transA=1)
        copy.graph.outputs.append(Builder.at_end(copy.graph, "hessian").Sum(*by_input.values()))
    end_edit(copy)
    return in_standard_ops(copy)
