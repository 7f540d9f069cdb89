"""What onnxruntime's own optimizer makes of a graph."""

from collections import Counter

import onnx
import onnx_ir as ir
import onnxruntime as ort


def as_onnxruntime_runs_it(model, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node)
