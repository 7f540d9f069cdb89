"""Making a model that OpenVINO has read compute what ONNX defines, or else fail.

Where it can, an op is made exact. Otherwise the model gets a further output, which marks the
elements that OpenVINO would get wrong: it checks no index, and has no exact large integers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from export_model.providers.openvino import integers, quantized
from export_model.providers.openvino.package import NodeFactory, op

INDEX_FAULT = "an index is out of range"
FLOAT64_FAULT = "a float64 number has too many digits for fp32, so it is not exact"

_Node = Any
_Output = Any
_Marks = list[tuple[str, _Output]]
"""Faults, each with a tensor that is true somewhere if that fault occurred."""
_ALONG_AXIS = {"Gather": 2, "ScatterElementsUpdate": 3, "ScatterUpdate": 3}
"""For each op, which input has the axis."""
_NEUTRAL = {"ReduceMax": -np.inf, "ReduceMin": np.inf}


def make_exact(model: Any, float64_limits: Mapping[str, float]) -> list[str]:
    """Edit the model, and return the fault that each added output stands for.

    `float64_limits` has, by the name of a node's result, the magnitude below which it is exact.
    """
    marks = _correct(model, float64_limits)
    model.add_results([op.result(mark) for _, mark in marks])
    return [fault for fault, _ in marks]


def _correct(model: Any, float64_limits: Mapping[str, float]) -> _Marks:
    """Correct the main graph or a subgraph, with all that is nested in it."""
    nodes = model.get_ordered_ops()
    marks = [(INDEX_FAULT, mark) for node in nodes for mark in _clamp_indices(node)]
    marks += [(integers.FAULT, mark) for mark in integers.marks(model, nodes)]
    quantized.keep_exact(nodes)
    for node in nodes:
        kind = node.get_type_name()
        marks += [(FLOAT64_FAULT, mark) for mark in _beyond_limit(node, float64_limits)]
        if kind == "Divide" and node.get_element_type().bitwidth == 8:
            _divide_in_32_bits(node)
        elif kind == "Divide":  # or it multiplies by the reciprocal, and a Floor may be off by one
            node.get_rt_info()["nonconvertable_divide_0"] = ""
        elif kind == "TopK":
            node.set_attribute("sort", "value")  # which `sorted=0` allows, and "stable" needs
            node.set_attribute("stable", True)
        elif kind in _NEUTRAL and node.get_output_element_type(0).is_real():
            _keep_infinity(node)
        elif kind == "If":
            marks += _correct_branches(node, float64_limits)
        elif kind in ("Loop", "TensorIterator"):
            marks += _correct_loop(node, float64_limits)
    return marks


def _correct_branches(node: _Node, float64_limits: Mapping[str, float]) -> _Marks:
    """Give an If one more output for each fault of either branch."""
    branches = [(x, _correct(x, float64_limits)) for x in map(node.get_function, (0, 1))]
    faults = sorted({fault for _, marks in branches for fault, _ in marks})
    outputs = [
        node.set_output(*(_add_flag(body, marks, fault, _no_fault()) for body, marks in branches))
        for fault in faults
    ]
    return list(zip(faults, outputs, strict=True))


def _correct_loop(node: _Node, float64_limits: Mapping[str, float]) -> _Marks:
    """Give a Loop or Scan one more loop-carried value for each fault of its body."""
    body, outputs = node.get_function(), []
    marks = _correct(body, float64_limits)
    for fault in sorted({fault for fault, _ in marks}):
        earlier = op.parameter([1], np.bool_)
        body.add_parameters([earlier])
        flag = _add_flag(body, marks, fault, earlier).output(0)
        node.set_merged_input(earlier, _no_fault().output(0), flag)
        outputs.append((fault, node.get_iter_value(flag, -1)))
    return outputs


def _no_fault() -> _Node:
    return op.constant(np.array([False]))


def _add_flag(body: Any, marks: _Marks, fault: str, earlier: _Node) -> _Node:
    """Add a result to a subgraph, which tells whether the fault occurred there or `earlier`."""
    flat = (op.reshape(mark, np.array([-1]), False) for kind, mark in marks if kind == fault)
    result = op.result(op.reduce_logical_or(op.concat([earlier, *flat], 0), np.array([0]), True))
    body.add_results([result])
    return result


def _beyond_limit(node: _Node, limits: Mapping[str, float]) -> Iterator[_Node]:
    names = {name for output in node.outputs() for name in output.get_names()} if limits else ()
    for limit in {limits[name] for name in names if name in limits}:
        for value in (*node.input_values(), node):
            yield op.greater_equal(op.absolute(op.convert(value, "f32")), np.float32(limit))


def _clamp_indices(node: _Node) -> Iterator[_Node]:
    """Clamp indices, since a read outside a tensor can end the process. Mark those."""
    if (sizes := _indexed_sizes(node)) is not None:
        indices = op.convert(node.input_value(1), "i64")
        last = op.subtract(sizes, np.int64(1))
        clamped = op.maximum(op.minimum(indices, last), op.negative(sizes))
        node.input(1).replace_source_output(clamped.output(0))
        yield op.not_equal(indices, clamped)


def _indexed_sizes(node: _Node) -> _Node | None:
    """Emit the sizes of the axes that a node's indices point into, if they need a check."""
    kind = node.get_type_name()
    if not kind.startswith(("Gather", "Scatter")) or _is_always_in_range(node):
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


def _is_always_in_range(node: _Node) -> bool:
    """Tell whether any run shows it: the indices are constant, and so are the indexed sizes."""
    if not _is_constant(node.input_value(1)):
        return False
    shape, axis_input = node.get_input_partial_shape(0), _ALONG_AXIS.get(node.get_type_name())
    if axis_input is None or shape.rank.is_dynamic:
        return bool(shape.is_static)
    axis = node.input_value(axis_input)
    return _is_constant(axis) and bool(shape[int(axis.get_node().data.item())].is_static)


def _is_constant(value: _Output) -> bool:
    return bool(value.get_node().get_type_name() == "Constant")


def _divide_in_32_bits(node: _Node) -> None:
    """Its 8-bit kernels round the quotient to nearest."""
    wide = [op.convert(value, "i32").output(0) for value in node.input_values()]
    quotient = NodeFactory().create("Divide", wide, node.get_attributes())
    quotient.get_rt_info()["nonconvertable_divide_0"] = ""
    node.output(0).replace(op.convert(quotient, node.get_element_type()).output(0))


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
