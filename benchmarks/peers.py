"""What other tools make of the stock graph. OpenVINO and NNCF come with the `bench` extra."""

from __future__ import annotations

import copy
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxslim
import real_inputs
from onnxruntime import quantization
from storage import kept
from workloads import Workload

from export_model.data.corpus import Split
from export_model.providers.processors import kernels_saturate
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics.snr import USUAL_SNR

os.environ |= {"CI": "true", "NNCF_CI": "1"}  # these turn OpenVINO's and NNCF's telemetry off
Run = Callable[[Arrays], Sequence[np.ndarray]]
_RANKING_SAMPLES = 2


def slimmed(workload: Workload) -> Path:
    def build(folder: Path) -> None:
        stock, path = workload.stock(), folder / "model.onnx"
        if stock.with_suffix(".onnx.data").stat().st_size < 1 << 31:
            onnx.save(
                onnxslim.slim(str(stock)),
                path,
                save_as_external_data=True,
                location="model.onnx.data",
            )
        else:
            _slim_without_weights(stock, path)

    return kept(f"{workload.name}-onnxslim", build) / "model.onnx"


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


class SampleReader(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Arrays]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Arrays | None:
        return next(self._samples, None)


def quantized(workload: Workload, static: bool = True) -> Path:
    """By onnxruntime's quantizer, per channel: dynamic for transformers, and else static.

    Without VNNI its weights get 7 bits, as its manual advises.
    """

    def build(folder: Path) -> None:
        options = {"per_channel": True, "use_external_data_format": True}
        options["reduce_range"] = kernels_saturate()
        # Its shape inference trips over the shapes that torch recorded for weights.
        stock, path = workload.stock(static), folder / "model.onnx"
        model = onnx.load(stock, load_external_data=False)
        del model.graph.value_info[:]
        source = stock.with_name("without-shapes.onnx")
        source.write_bytes(model.SerializeToString())
        if workload.kind == "transformers" and "height" not in workload.shape:
            kinds = ["MatMul", "Gemm", "Gather"]
            quantization.quantize_dynamic(source, path, op_types_to_quantize=kinds, **options)
        else:
            quantization.quantize_static(
                source,
                path,
                SampleReader(real_inputs.samples(workload)[Split.CALIBRATION]),
                activation_type=quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "MatMul", "Gemm"],
                **options,
            )

    return kept(f"{workload.name}-quantizer{'' if static else '-dynamic'}", build) / "model.onnx"


def has_bf16() -> bool:
    """Without the instructions, OpenVINO would only emulate it."""
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _nncf_settings(stock: Path, **advanced: Any) -> dict[str, Any]:
    """As NNCF's manual advises: its preset for transformers, and 7-bit weights without VNNI."""
    import nncf

    kinds = {node.op_type for node in onnx.load(stock, load_external_data=False).graph.node}
    if kernels_saturate():
        advanced["overflow_fix"] = nncf.OverflowFix.ENABLE
    return {
        "model_type": nncf.ModelType.TRANSFORMER if "Softmax" in kinds else None,
        "advanced": nncf.AdvancedQuantizationParameters(**advanced),
    }


def by_nncf(workload: Workload) -> Path:
    """NNCF's int8 model for OpenVINO."""

    def build(folder: Path) -> None:
        import nncf
        import openvino

        samples = real_inputs.samples(workload)[Split.CALIBRATION]
        settings = _nncf_settings(workload.stock())
        model = nncf.quantize(
            openvino.Core().read_model(workload.stock()),
            nncf.Dataset(samples),
            model_type=settings["model_type"],
            subset_size=len(samples),
            advanced_parameters=settings["advanced"],
        )
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    return kept(f"{workload.name}-nncf", build) / "model.xml"


def by_nncf_with_accuracy_control(workload: Workload, minutes: float) -> tuple[Path, str]:
    """Let NNCF put layers back in float until it meets our threshold, and say how that ended."""

    def build(folder: Path) -> None:
        import nncf
        import openvino

        samples, stock = real_inputs.samples(workload), workload.stock()
        tuning = samples[Split.TUNING]
        items = list(zip(tuning, map(on_openvino(stock), tuning), strict=True))
        metric = _WorstError(time.monotonic() + 60 * minutes)
        # NNCF 3.4 gives a layer its original weights back, but leaves SmoothQuant's factors on its
        # input. So with SmoothQuant, each layer that goes back to float is wrong.
        no_smoothing = nncf.AdvancedSmoothQuantParameters(matmul=-1)
        settings = _nncf_settings(stock, smooth_quant_alphas=no_smoothing)
        model = nncf.quantize_with_accuracy_control(
            openvino.Core().read_model(stock),
            nncf.Dataset(samples[Split.CALIBRATION]),
            nncf.Dataset(items, lambda item: item[0]),
            metric,
            max_drop=10 ** (-USUAL_SNR / 20),
            model_type=settings["model_type"],
            subset_size=len(samples[Split.CALIBRATION]),
            advanced_quantization_parameters=settings["advanced"],
            advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
                ranking_subset_size=_RANKING_SAMPLES, num_ranking_workers=1
            ),
        )
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
        run = on_openvino(folder / "model.xml")
        snr = min(real_inputs.snr(run(inputs), expected) for inputs, expected in items)
        ending = f"was stopped after {minutes:g} minutes" if metric.was_stopped else "finished"
        (folder / "outcome.txt").write_text(f"{ending}, at {snr:.1f} dB on its tuning samples")

    folder = kept(f"{workload.name}-nncf-accuracy-control-{minutes:g}", build)
    return folder / "model.xml", (folder / "outcome.txt").read_text()


class _WorstError:
    """The metric for NNCF to raise: minus the relative error on the worst sample.

    NNCF has no time limit. So after the deadline this reports no error, which makes NNCF return
    its present model once it has gone through the layers that it is ranking.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self.was_stopped = False

    def __call__(
        self, compiled: Any, items: Iterable[tuple[Arrays, Sequence[np.ndarray]]]
    ) -> tuple[float, list[float]]:
        if time.monotonic() > self._deadline:
            self.was_stopped = True
            return 0.0, [0.0 for _ in items]
        snrs = (real_inputs.snr(compiled(x).to_tuple(), expected) for x, expected in items)
        scores = [-(10 ** (-snr / 20)) for snr in snrs]
        return min(scores), scores


def on_openvino(path: Path, precision: str = "f32") -> Run:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs).to_tuple()
