"""Finding the first tensor of an fp16 graph that overflows."""

from __future__ import annotations

import onnx_ir as ir

from export_model.analysis import probes
from export_model.precision.calibration import measure
from export_model.precision.fp16 import limits
from export_model.precision.fp16.emulation import EmulateFp16
from export_model.report import Diagnosis
from export_model.samples.arrays import Arrays
from export_model.sessions.reference_cpu import in_standard_ops
from export_model.validation.divergence import blame

_ROUNDS_TO_INFINITY = 65520.0
"""Halfway from the largest fp16 number to the next step. Anything smaller rounds down."""


def first_overflow(model: ir.Model, inputs: Arrays) -> Diagnosis | None:
    emulation = EmulateFp16()
    emulated = in_standard_ops(model, emulation)
    found = measure(
        emulated,
        lambda v: [probes.LARGEST_FINITE] if v.name in emulation.unrounded else [],
        [inputs],
    )
    for (name, _), largest in found.items():
        if largest >= _ROUNDS_TO_INFINITY:
            fault = (
                f"overflows fp16: it reaches {largest:,.6g}, and the limit is {limits.LARGEST:,.0f}"
            )
            return blame(model, "precision", emulation.unrounded[name], fault)
    return None
