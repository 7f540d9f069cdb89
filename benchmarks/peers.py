"""What other tools make of the stock graph. OpenVINO and NNCF come with the `bench` extra."""

from __future__ import annotations

import copy
import math
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxslim
from onnxruntime import quantization
from workloads import WORK, Workload

from export_model.shapes.arrays import Arrays

os.environ |= {"CI": "true", "NNCF_CI": "1"}  # these turn OpenVINO's and NNCF's telemetry off
Run = Callable[[Arrays], Sequence[np.ndarray]]


def slimmed(workload: Workload) -> Path:
    path = WORK / f"{workload.name}-onnxslim" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        stock = workload.stock()
        if stock.with_suffix(".onnx.data").stat().st_size < 1 << 31:
            onnx.save(
                onnxslim.slim(str(stock)),
                path,
                save_as_external_data=True,
                location="model.onnx.data",
            )
        else:
            _slim_without_weights(stock, path)
    return path


def _slim_without_weights(stock: Path, path: Path) -> None:
    """onnxslim stops at protobuf's 2 GB, so it gets the large weights as inputs."""
    model = onnx.load(stock, load_external_data=False)
    graph, inputs = model.graph, len(model.graph.input)
    large = [
        copy.deepcopy(tensor) for tensor in graph.initializer if math.prod(tensor.dims) > 1 << 16
    ]
    for tensor in large:
        graph.initializer.remove(tensor)
        graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    onnx.load_external_data_for_model(model, str(stock.parent))
    model = onnxslim.slim(model)
    del model.graph.input[inputs:]
    model.graph.initializer.extend(large)
    shutil.copy(stock.with_suffix(".onnx.data"), path.parent)
    path.write_bytes(model.SerializeToString())


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Arrays]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Arrays | None:
        return next(self._samples, None)


def quantized(workload: Workload, samples: Sequence[Arrays]) -> Path:
    """By onnxruntime's quantizer, per channel: dynamic for transformers, and else static."""
    path = WORK / f"{workload.name}-quantizer" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        options = {"per_channel": True, "use_external_data_format": True}
        # Its shape inference trips over the shapes that torch recorded for weights.
        stock = onnx.load(workload.stock(), load_external_data=False)
        del stock.graph.value_info[:]
        source = workload.stock().with_name("without-shapes.onnx")
        source.write_bytes(stock.SerializeToString())
        if workload.kind == "transformers" and "height" not in workload.shape:
            kinds = ["MatMul", "Gemm", "Gather"]
            quantization.quantize_dynamic(source, path, op_types_to_quantize=kinds, **options)
        else:
            quantization.quantize_static(
                source,
                path,
                _Reader(samples),
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "MatMul", "Gemm"],
                **options,
            )
    return path


def has_bf16() -> bool:
    """Without the instructions, OpenVINO would only emulate it."""
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def by_nncf(workload: Workload, samples: Sequence[Arrays]) -> Path:
    """NNCF's int8 model for OpenVINO, with its preset for transformers."""
    import nncf
    import openvino

    path = WORK / f"{workload.name}-nncf" / "model.xml"
    if not path.exists():
        model = nncf.quantize(
            openvino.Core().read_model(workload.stock()),
            nncf.Dataset(list(samples)),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(samples),
        )
        openvino.save_model(model, path, compress_to_fp16=False)
    return path


def on_openvino(path: Path, precision: str = "f32") -> Run:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs).to_tuple()
