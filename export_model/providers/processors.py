"""The kinds of CPU that quantization plans for, with their throughput, and probes of this one.

Only ratios matter, and only for speed: an integer graph that was planned for one kind runs on the
others. MatMulNBits loses a few decibels more on ARM, where a row of the input shares one scale.
"""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime as ort

from export_model import catalog


@dataclass(frozen=True)
class Processor:
    """A kind of CPU, with its throughput per second on two cores. Bandwidths are in bytes."""

    name: str
    fp32_mac_rate: float
    int8_mac_rate: float
    elementwise_rate: float
    """Elements through one elementwise op."""
    weight_bandwidth: float = 40e9
    nbits_mac_rates: tuple[float, float] = (77e9, 54e9)
    """For MatMulNBits with 4-bit weights, and with 8-bit ones."""
    memory_bandwidth: float = 25e9
    """For weights that no cache holds, as when a decoder reads them all for one token."""


AVX2 = Processor("avx2", 60e9, 110e9, 3.3e9)
"""It has no 8-bit dot product. Measured on Zen 3."""
VNNI = Processor("vnni", 88e9, 290e9, 3.3e9, weight_bandwidth=25e9, nbits_mac_rates=(80e9, 100e9))
"""Measured on Ice Lake, except the rates of MatMulNBits, which are estimates."""
ARM = replace(VNNI, name=catalog.ARM)
"""Never timed. Most have an 8-bit dot product, so Ice Lake's rates are used."""

_SUM_OF_TWO = """
    <ir_version: 10, opset_import: ["" : 20]>
    probe (uint8[2,2] x) => (int32[2,1] y) <int8[2,1] w = {127, 127}> { y = MatMulInteger(x, w) }
"""
_LONG_SUMS = """
    <ir_version: 10, opset_import: ["" : 20]>
    probe (float16[1,1,1,4096] x) => (float16[1,1,1,1] y, float16[1,1,1,1] z) {
        y = Conv(x, x)
        column = Transpose<perm=[0,1,3,2]>(x)
        z = MatMul(x, column)
    }
"""


def processor_named(name: str | None = None) -> Processor:
    """Return the kind of CPU with this name, or else this machine's kind."""
    if name is not None:
        return {kind.name: kind for kind in (AVX2, VNNI, ARM)}[name]
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ARM
    return AVX2 if kernels_saturate() else VNNI


@functools.cache
def kernels_saturate() -> bool:
    """Tell whether int8 MatMuls saturate at 16 bits here, as they do on CPUs without VNNI."""
    (total,) = _run(_SUM_OF_TWO, np.full((2, 2), 255, np.uint8))
    return bool(total[0, 0] != 2 * 255 * 127)


@functools.cache
def sums_in_fp16() -> bool:
    """Tell whether onnxruntime accumulates an fp16 convolution or MatMul in fp16 here."""
    x = np.full((1, 1, 1, 4096), 0.1, np.float16)
    exact = np.square(x, dtype=np.float32).sum()
    return not np.allclose(_run(_LONG_SUMS, x), exact, rtol=2.0**-10)


def _run(text: str, x: np.ndarray) -> list[np.ndarray]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    graph = onnx.parser.parse_model(text).SerializeToString()
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x})
