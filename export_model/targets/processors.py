"""The two kinds of processor that integer arithmetic is planned for, and their rates.

Only ratios matter. A graph that was planned for one kind is just as right on the other.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort


@dataclass(frozen=True)
class Processor:
    """Each rate is for each second, on two cores."""

    name: str
    fp32_macs: float
    int8_product_macs: float
    int8_convolution_macs: float
    values: float
    """Through one elementwise op."""
    weight_bytes: float = 40e9
    block_macs: tuple[float, float] = (46e9, 26e9)
    """With weights in blocks of 4 bits, and of 8."""
    memory_bytes: float = 17e9
    """Of weights that no cache holds, as when a decoder reads them all for one token."""


AVX2 = Processor("avx2", 60e9, 110e9, 128e9, values=3.3e9)
"""It has no 8-bit dot product. Measured on Zen 3."""
VNNI = Processor(
    "vnni", 88e9, 290e9, 416e9, values=3.3e9, weight_bytes=25e9, block_macs=(80e9, 100e9)
)
"""Measured on Ice Lake, but for the blocks, whose rates are estimates."""

_SUM_OF_TWO = """
    <ir_version: 10, opset_import: ["" : 20]>
    probe (uint8[2,2] x) => (int32[2,1] y) <int8[2,1] w = {127, 127}> { y = MatMulInteger(x, w) }
"""


def processor_named(name: str | None = None) -> Processor:
    """Without a name, the kind that this machine has."""
    if name is None:
        return AVX2 if kernels_saturate() else VNNI
    return {each.name: each for each in (AVX2, VNNI)}[name]


@functools.cache
def kernels_saturate() -> bool:
    """Whether onnxruntime adds 8-bit products in 16 bits here, for want of a dot product."""
    graph = onnx.parser.parse_model(_SUM_OF_TWO).SerializeToString()
    session = ort.InferenceSession(graph, providers=["CPUExecutionProvider"])
    (total,) = session.run(None, {"x": np.full((2, 2), 255, np.uint8)})
    return bool(total[0, 0] != 2 * 255 * 127)
