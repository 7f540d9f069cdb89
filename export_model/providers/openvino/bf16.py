"""Giving OpenVINO's bf16 kernels the nodes whose inputs and result a graph rounds to bf16.

    Convert(fp32) -> MatMul(fp32) -> Convert(bf16)   =>   MatMul(bf16)

OpenVINO picks a kernel by its inputs' types, so all else stays in fp32. With its precision hint at
bf16, it would choose for itself what to round, and no other machine could check that.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from export_model.graph.analysis.bf16 import computes_in_bf16
from export_model.providers.openvino.package import op, openvino
from export_model.report.validation import BF16_KERNELS, NO_BF16

_LAYER_KERNELS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


def has_bf16_instructions() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def how_it_runs(compiled: Any, graph: ir.Graph) -> str:
    """Return `Check.bf16`, by the kernels that OpenVINO chose. It is "" without bf16 layers."""
    if not any(map(computes_in_bf16, graph)):
        return ""
    kernels = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    layers = (x for x in kernels if x["layerType"].astype(str) in _LAYER_KERNELS)
    has_bf16 = any(x["runtimePrecision"].astype(str) == "bf16" for x in layers)
    return BF16_KERNELS if has_bf16 else NO_BF16


def compute_in_bf16(model: Any, graph: ir.Graph) -> None:
    """Edit the model that OpenVINO has made of `graph`, if this processor has bf16."""
    results = {node.outputs[0].name for node in graph if computes_in_bf16(node)}
    if not results or not has_bf16_instructions():
        return
    for node in model.get_ordered_ops():
        if any(name in results for output in node.outputs() for name in output.get_names()):
            _narrow_inputs(node)
    model.validate_nodes_and_infer_types()
    _fold_weights(model)


def _fold_weights(model: Any) -> None:
    """Compute the weights that are rounded at load. OpenVINO prepacks only a constant."""
    constants: set[Any] = set()
    for node in model.get_ordered_ops():
        sources = {value.get_node() for value in node.input_values()}
        if node.get_type_name() in ("Parameter", "RandomUniform") or not sources <= constants:
            continue
        constants.add(node)
        if node.get_type_name() == "Convert" and node.get_element_type() == openvino.Type.bf16:
            constants.add(rounded := _rounded_constant(node))
            node.output(0).replace(rounded.output(0))


def _rounded_constant(convert: Any) -> Any:
    """Fold a Convert in numpy, since OpenVINO's folding does not round to the nearest number."""
    source, folding = (
        openvino.Model([convert.input_value(0)], []).clone(),
        openvino.passes.Manager(),
    )
    folding.register_pass(openvino.passes.ConstantFolding())
    folding.run_passes(source)
    exact = source.get_result().input_value(0).get_node().get_data(dtype=np.float32)
    return op.constant(exact.astype(ml_dtypes.bfloat16).astype(np.float32), openvino.Type.bf16)


def _narrow_inputs(node: Any) -> None:
    """One ONNX node may have become several, such as a Convolution and the Add of its bias."""
    for port in node.inputs():
        if port.get_element_type() != openvino.Type.f32:
            continue
        source = port.get_source_output().get_node()
        if source.get_type_name() == "Convert":
            port.replace_source_output(source.input_value(0))
        elif source.get_type_name() == "Constant":
            port.replace_source_output(op.convert(source, "bf16").output(0))
        else:
            _narrow_inputs(source)
