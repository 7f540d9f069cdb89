"""What fp16 can hold, and which ops take it."""

from __future__ import annotations

import functools

import numpy as np
import onnx
import onnx_ir as ir

from export_model.graph import query as q

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
HEADROOM = 4.0
"""How far inside fp16's range a tensor must stay, for the sake of inputs that were not seen."""


def lost_value(tensor: ir.TensorProtocol, as_weight: bool) -> float | None:
    """A value of the constant that fp16 would turn into infinity or lose; None if it fits.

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
    if abs(peak) > LARGEST:
        return peak
    if as_weight:
        return peak if 0 < abs(peak) < SMALLEST_NORMAL else None
    lost = data[np.abs(data.astype(np.float16) - data) > np.abs(data) * 2.0**-11]
    return float(lost.flat[0]) if lost.size else None


@functools.cache
def _signature(
    domain: str, op_type: str, version: int
) -> tuple[list[str | None], list[str | None]]:
    """The type variable of each input and output, or None where it does not admit fp16."""
    if not onnx.defs.has(op_type, version, domain):
        return [None], [None]
    schema = onnx.defs.get_schema(op_type, version, domain)
    inputs, outputs = (
        [each.type_str if "tensor(float16)" in each.types else None for each in formals] or [None]
        for formals in (schema.inputs, schema.outputs)
    )
    return inputs, outputs


def convertible_inputs(node: ir.Node, model: ir.Model) -> list[int]:
    """The fp32 inputs that become fp16 when the node does. Empty if the node cannot."""
    states_its_type = q.kind(node) in ("Cast", "CastLike", "Range") or "dtype" in node.attributes
    values = [value for value in (*q.operands(node), *node.outputs) if value.name]
    plain = all(isinstance(value.type, ir.TensorType) for value in values)
    if states_its_type or not plain or any(q.subgraphs(node)):
        return []
    inputs, outputs = _signature(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))
    variables = {
        index: inputs[min(index, len(inputs) - 1)]
        for index, value in enumerate(node.inputs)
        if value is not None and value.dtype == q.FLOAT
    }
    narrowed = set(variables.values()) - {None}
    for index, value in enumerate(node.outputs):
        if value.dtype == q.FLOAT and outputs[min(index, len(outputs) - 1)] not in narrowed:
            return []
    return [index for index, variable in variables.items() if variable is not None]
