"""Finding the first tensor of an fp16 graph that overflows."""

from __future__ import annotations

import onnx_ir as ir

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import observers
from export_model.precision.calibration import measure
from export_model.precision.mixed import limits
from export_model.precision.mixed.emulation import EmulateFp16
from export_model.providers.kernels import Kernels
from export_model.report import Diagnosis
from export_model.shapes.arrays import Arrays
from export_model.validation.divergence import blame

_ROUNDS_TO_INFINITY = 65520.0
"""Halfway from the largest fp16 number to the next step. Anything smaller rounds down."""


def first_overflow(model: ir.Model, inputs: Arrays, kernels: Kernels) -> Diagnosis | None:
    emulation = EmulateFp16(kernels)
    emulated = in_standard_ops(model, emulation)
    statistics: dict[str, tuple[str, ...]] = dict.fromkeys(
        emulation.unrounded, (observers.LARGEST_FINITE,)
    )
    statistics |= dict.fromkeys(
        emulation.from_kernel, (observers.LARGEST_FINITE, observers.NOT_FINITE)
    )
    found = measure(emulated, lambda value: statistics.get(q.name_of(value), ()), [inputs])
    for (name, statistic), largest in found.items():
        if statistic == observers.NOT_FINITE and largest > 0:
            fault = "is not finite, since a sum or a quotient inside its kernel overflows fp16"
            return blame(model, "precision", emulation.unrounded[name], fault)
        if largest >= _ROUNDS_TO_INFINITY:
            fault = (
                f"overflows fp16: it reaches {largest:,.6g}, and the limit is {limits.LARGEST:,.0f}"
            )
            return blame(model, "precision", emulation.unrounded[name], fault)
    return None
