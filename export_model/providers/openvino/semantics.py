"""Making a model that OpenVINO has read compute what ONNX defines, or else fail.

Where it can, an op is made exact. Otherwise the model gets a further output, which marks the
elements that OpenVINO would get wrong: it checks no index, and has no exact large integers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from export_model.providers.openvino.package import op

LARGEST_INTEGER = 1 << 24
"""Integers have 32 bits in OpenVINO, and many of its kernels compute on them in fp32."""
INDEX_FAULT = "an index is out of range"
INTEGER_FAULT = f"an integer overflows its type or exceeds {LARGEST_INTEGER:,}, so it is not exact"

_Node = Any
_Output = Any
_ALONG_AXIS = {"Gather": 2, "ScatterElementsUpdate": 3, "ScatterUpdate": 3}
"""For each op, which input has the axis."""
_MAY_WRAP = {"Add": op.add, "Subtract": op.subtract, "Multiply": op.multiply}
_MAY_GROW = ("CumSum", "Einsum", "MatMul", "Power", "ReduceProd", "ReduceSum", "BitwiseLeftShift")
_NEUTRAL = {"ReduceMax": -np.inf, "ReduceMin": np.inf}


def make_exact(model: Any) -> list[str]:
    """Edit the model, and return the fault that each added output stands for."""
    faults, from_values = [], set(model.get_parameters())
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind != "ShapeOf" and any(x.get_node() in from_values for x in node.input_values()):
            from_values.add(node)
        if kind == "Divide":  # or it multiplies by the reciprocal, and a Floor may be off by one
            node.get_rt_info()["nonconvertable_divide_0"] = ""
        elif kind == "TopK":
            node.set_attribute("stable", True)
        elif kind in _NEUTRAL and node.get_output_element_type(0).is_real():
            _keep_infinity(node)
        for fault, marks in _checks(node, node in from_values):
            model.add_results([op.result(marks)])
            faults.append(fault)
    return faults


def _checks(node: _Node, is_from_values: bool) -> Iterator[tuple[str, _Node]]:
    if (sizes := _indexed_sizes(node)) is not None:
        indices = op.convert(node.input_value(1), "i64")
        # Clamped too, since a read outside a tensor can end the process.
        last = op.subtract(sizes, np.int64(1))
        clamped = op.maximum(op.minimum(indices, last), op.negative(sizes))
        node.input(1).replace_source_output(clamped.output(0))
        yield INDEX_FAULT, op.not_equal(indices, clamped)
    elif is_from_values and (result := _integer_result_in_fp32(node)) is not None:
        limits = np.iinfo(node.get_output_element_type(0).to_dtype())
        least = np.float32(max(limits.min, -LARGEST_INTEGER))
        most = np.float32(min(limits.max, LARGEST_INTEGER))
        yield INTEGER_FAULT, op.logical_or(op.less(result, least), op.greater(result, most))


def _indexed_sizes(node: _Node) -> _Node | None:
    """Emit the sizes of the axes that a node's computed indices point into."""
    kind = node.get_type_name()
    if not kind.startswith(("Gather", "Scatter")) or _is_constant(node.input_value(1)):
        return None
    attributes, shape = node.get_attributes(), op.shape_of(node.input_value(0))
    if kind in _ALONG_AXIS:
        axes = op.squeeze(node.input_value(_ALONG_AXIS[kind]), np.array([], np.int64))
    elif kind == "GatherElements":
        axes = np.int64(attributes["axis"])
    else:  # the last axis of the indices has a coordinate for each
        count = node.get_input_partial_shape(1)[-1].get_length()
        axes = attributes.get("batch_dims", 0) + np.arange(count)
    return op.gather(shape, axes, np.int64(0))


def _is_constant(value: _Output) -> bool:
    return bool(value.get_node().get_type_name() == "Constant")


def _integer_result_in_fp32(node: _Node) -> _Node | None:
    """Emit what an integer op that may leave the exact range should give, approximately."""
    kind = node.get_type_name()
    is_arithmetic = kind in (*_MAY_WRAP, *_MAY_GROW, "Convert", "Negative")
    if not is_arithmetic or not node.get_output_element_type(0).is_integral_number():
        return None
    first, *others = node.input_values()
    if kind in _MAY_WRAP:
        return _MAY_WRAP[kind](op.convert(first, "f32"), op.convert(others[0], "f32"))
    if kind == "Negative":
        return op.negative(op.convert(first, "f32"))
    if kind == "Convert":  # a float is truncated first
        if first.get_node().get_type_name() == "FakeQuantize":  # QuantizeLinear, which saturates
            return None
        real = op.convert(first, "f32")
        return op.multiply(op.sign(real), op.floor(op.absolute(real)))
    return op.convert(node, "f32")


def _keep_infinity(node: _Node) -> None:
    """Let the maximum of only -inf be -inf, and not the lowest finite number. So too a minimum."""
    readers = node.output(0).get_target_inputs()
    if all(map(_takes_maximum, readers)):  # as in each int8 layer, where it would cost time
        return
    neutral = op.constant(_NEUTRAL[node.get_type_name()], node.get_output_element_type(0))
    others = op.not_equal(node.input_value(0), neutral)
    has_other = op.reduce_logical_or(others, node.input_value(1), node.get_keep_dims())
    exact = op.select(has_other, node, neutral)
    for reader in readers:
        reader.replace_source_output(exact.output(0))


def _takes_maximum(reader: Any) -> bool:
    node = reader.get_node()
    if node.get_type_name() == "Negative":
        return all(map(_takes_maximum, node.output(0).get_target_inputs()))
    return bool(node.get_type_name() == "Maximum")
