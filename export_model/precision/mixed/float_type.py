"""Which values a small float type can hold, and which ops take it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from export_model.graph import query as q

_HEADROOM = 4.0
"""How far inside the range a tensor must stay, for the sake of inputs that were not seen."""


@dataclass(frozen=True)
class FloatType:
    name: str
    dtype: ir.DataType
    largest: float
    smallest_normal: float
    relative_error: float
    """The most that rounding changes a normal number by."""

    def may_overflow(self, magnitude: float) -> bool:
        return magnitude * _HEADROOM > self.largest

    def may_underflow(self, magnitude: float) -> bool:
        return magnitude < self.smallest_normal * _HEADROOM

    def lost_value(self, tensor: ir.TensorProtocol, is_weight: bool) -> float | None:
        """Return a value of the constant that would overflow or underflow, or None if it fits.

        A weight may hold some tiny values, since they are summed with larger ones.
        """
        data = q.read(tensor)
        if not data.size:
            return None
        extremes = np.array([data.min(), data.max()])
        if not np.isfinite(extremes).all():
            data = data[np.isfinite(data)]
            extremes = np.array([data.min(initial=0), data.max(initial=0)])
        peak = float(extremes[np.abs(extremes).argmax()])
        if abs(peak) > self.largest:
            return peak
        if is_weight:
            return peak if 0 < abs(peak) < self.smallest_normal else None
        error = np.abs(data.astype(self.dtype.numpy()) - data)
        lost = data[error > np.abs(data) * self.relative_error]
        return float(lost.flat[0]) if lost.size else None

    def convertible_inputs(self, node: ir.Node, model: ir.Model) -> list[int]:
        """Return the fp32 inputs that take this type when the node does, or none if it cannot."""
        names_type = q.kind(node) in ("Cast", "CastLike", "Range") or "dtype" in node.attributes
        values = [value for value in (*q.operands(node), *node.outputs) if value.name]
        are_tensors = all(isinstance(value.type, ir.TensorType) for value in values)
        if names_type or not are_tensors or any(q.subgraphs(node)):
            return []
        version = model.opset_imports.get(node.domain, 1)
        inputs, outputs = _type_variables(node.domain, node.op_type, version, self.dtype)
        variables = {
            index: inputs[min(index, len(inputs) - 1)]
            for index, value in enumerate(node.inputs)
            if value is not None and value.dtype == q.FLOAT
        }
        converted = set(variables.values()) - {None}
        for index, value in enumerate(node.outputs):
            if value.dtype == q.FLOAT and outputs[min(index, len(outputs) - 1)] not in converted:
                return []
        return [index for index, variable in variables.items() if variable is not None]


FP16 = FloatType("fp16", q.FLOAT16, 65504.0, 2.0**-14, 2.0**-11)
BF16 = FloatType("bf16", ir.DataType.BFLOAT16, 2.0**128 - 2.0**120, 2.0**-126, 2.0**-8)


@functools.cache
def _type_variables(
    domain: str, op_type: str, version: int, dtype: ir.DataType
) -> tuple[list[str | None], list[str | None]]:
    """Return each input's and output's type variable, or None where it does not admit `dtype`."""
    if not onnx.defs.has(op_type, version, domain):
        return [None], [None]
    schema, wanted = onnx.defs.get_schema(op_type, version, domain), f"tensor({dtype.name.lower()})"
    inputs, outputs = (
        [formal.type_str if wanted in formal.types else None for formal in formals] or [None]
        for formals in (schema.inputs, schema.outputs)
    )
    return inputs, outputs
