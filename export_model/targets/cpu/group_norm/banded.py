"""Work through a large channels-last group norm, and the SiLU after it, a few rows at a time.

Written as whole-tensor ops, it passes through memory seven times. In bands that stay in cache, it
reads the tensor twice and writes it once. Before an integer convolution it writes only the
quantized values. It does not fire on tensors that fit in cache anyway.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.ops import VIEWS
from export_model.passes.base import AlgorithmPass
from export_model.targets.cpu.group_norm.bands import Bands
from export_model.targets.cpu.group_norm.choice import BANDED, norm_algorithm
from export_model.targets.cpu.group_norm.decomposition import NormSource, by_channel


class _Quantizer(NamedTuple):
    """How an integer convolution takes its input."""

    scales: ir.Value | None
    peaks: list[ir.Node]
    """They find each row's largest value, from which the scale follows, and any NaN."""
    quantize: ir.Node


class BandGroupNorms(AlgorithmPass):
    name = "banded-group-norm"

    def rewrite(self, node: ir.Node) -> bool:
        if norm_algorithm(self._algorithms, node) != BANDED:
            return False
        _band(node)
        return True


def _band(node: ir.Node) -> None:
    b, source, silu = Builder(node), NormSource.of(node), q.silu_of(node.outputs[0])
    result = silu or node.outputs[0]
    bands, quantizer = Bands(b, source.raw), _quantizer_of(result)

    def measure(b: Builder, band: ir.Value) -> list[ir.Value]:
        x = source.widened(b, band)
        ends = [b.Concat(b.ReduceMax(x, [-2]), b.ReduceMin(x, [-2]), axis=-2)] if quantizer else []
        return [*source.row_statistics(b, x), *ends]

    def apply(b: Builder, band: ir.Value, scale: ir.Value, shift: ir.Value) -> list[ir.Value]:
        y = b.Add(b.Mul(source.widened(b, band), scale), shift)
        y = y if silu is None else b.Mul(y, b.Sigmoid(y))
        if quantizer is None or quantizer.scales is None:
            return [y]
        return [b.Mul(y, b.Reshape(quantizer.scales, [-1]))]

    means, variances, *ends = bands.run(b, measure, [source.raw])
    factors = source.factors(b, means, variances)
    if quantizer is None:
        replace(result, bands.run(b, apply, [source.raw], factors)[0])
        return
    # SiLU falls and then rises, so a row's largest result comes from one of its two extremes.
    extremes = apply(b, *ends, *factors)[0]
    for peak in quantizer.peaks:
        peak.replace_input_with(0, extremes)

    def quantize(b: Builder, *inputs: ir.Value) -> list[ir.Value]:
        return [b.QuantizeLinear(*apply(b, *inputs[:3]), *inputs[3:], axis=0)]

    b = Builder(quantizer.quantize)
    scale_and_zero = [b.Reshape(x, [-1, 1, 1, 1]) for x in quantizer.quantize.inputs[1:]]
    (quantized,) = bands.run(b, quantize, [source.raw], [*factors, *scale_and_zero])
    replace(quantizer.quantize.outputs[0], quantized)


def _quantizer_of(value: ir.Value) -> _Quantizer | None:
    scales, mul = None, q.only_reader(value, "Mul")
    if mul is not None and (operands := by_channel(mul)):
        data = q.small_weight(q.behind(operands[1], *VIEWS))
        if data is None or (q.dims(operands[1]) or [])[-1:] != [data.size] or (data < 0).any():
            return None
        scales, value = operands[1], mul.outputs[0]
    readers = {q.kind(node): node for node in q.readers(value) if node.graph is value.graph}
    if value.is_graph_output() or len(q.readers(value)) != len(readers):
        return None
    quantize = readers.pop("QuantizeLinear", None)
    if quantize is None or readers.keys() - {"ReduceMean"} != {"ReduceMax"}:
        return None
    by_item = q.dims(q.operand(quantize, 1)) == [] or q.attr(quantize, "axis") == 0
    along_width = all({2, -2} & set(q.integers(q.optional(x, 1)) or ()) for x in readers.values())
    return _Quantizer(scales, list(readers.values()), quantize) if by_item and along_width else None
