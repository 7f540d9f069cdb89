"""Keeping OpenVINO from the optimizations that change a quantized module's results.

- A convolution that is fused with a residual sum does not round in its first fused step.
- An average is moved onto the integers, where padding is not the zero point.
- A reduction that drops an axis, and is fused with its quantizer, is wrong for a batch.

The first two are prevented by a PReLU of slope 1, which changes no value and is not removed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from export_model.providers.openvino.package import NodeFactory, op

_Node = Any
_AVERAGES = ("AvgPool", "ReduceMean")
_DEQUANTIZING = ("Convert", "Maximum", "Minimum", "Multiply", "Subtract")
"""What the end of a QuantizeLinear, a Clip of its integers, and a DequantizeLinear are read as."""


def keep_exact(nodes: Iterable[_Node]) -> None:
    for node in [node for node in nodes if node.get_type_name() == "FakeQuantize"]:
        readers = _readers_of_pair(node)
        if _follows_convolution(node) and any(x.get_type_name() == "Add" for x in readers):
            _separate(node)
        for average in (x for x in readers if x.get_type_name() in _AVERAGES):
            _separate(average)
        _drop_axes_apart(node)


def _readers_of_pair(node: _Node) -> list[_Node]:
    readers = (reader.get_node() for reader in node.output(0).get_target_inputs())
    return [
        last
        for x in readers
        for last in (_readers_of_pair(x) if x.get_type_name() in _DEQUANTIZING else [x])
    ]


def _follows_convolution(node: _Node) -> bool:
    source = node.input_value(0).get_node()
    if source.get_type_name() == "Add":  # its bias
        source = source.input_value(0).get_node()
    return "Convolution" in source.get_type_name()


def _separate(node: _Node) -> None:
    same = op.prelu(node.input_value(0), op.constant([1], node.get_input_element_type(0)))
    node.input(0).replace_source_output(same.output(0))


def _drop_axes_apart(quantizer: _Node) -> None:
    source = quantizer.input_value(0).get_node()
    kind, inputs = source.get_type_name(), source.input_values()
    if kind.startswith("Reduce") and not source.get_attributes()["keep_dims"]:
        kept = NodeFactory().create(kind, inputs, {"keep_dims": True})
        quantizer.input(0).replace_source_output(op.squeeze(kept, inputs[1]).output(0))
