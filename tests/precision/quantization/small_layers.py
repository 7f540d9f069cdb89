"""Graphs of one layer, and a way to quantize them without the search."""

import tempfile
from pathlib import Path

import onnx_ir as ir
from helpers import parse, run, snr

from export_model.folder.caches import Cache
from export_model.precision.quantization.backends.onnxruntime.backend import OrtBackend
from export_model.precision.quantization.calibration import calibrate
from export_model.precision.quantization.conversion import QuantizeLayers
from export_model.precision.search import SearchContext
from export_model.targets.lookup import target_named
from export_model.validation.criteria import Criteria

LINEAR_LAYERS = {
    "matmul": (
        "(float[n,s,64] x) => (float[n,s,24] y) { p = MatMul(x, w)  y = Add(p, b) }",
        {"w": (64, 24), "b": (24,)},
    ),
    "gemm": (
        "(float[n,64] x) => (float[n,24] y) { y = Gemm<transB=1>(x, w, b) }",
        {"w": (24, 64), "b": (24,)},
    ),
    "1x1": (
        "(float[n,64,h,s] x) => (float[n,24,h,s] y) { y = Conv(x, w, b) }",
        {"w": (24, 64, 1, 1), "b": (24,)},
    ),
}


def linear(**weights):
    text, shapes = LINEAR_LAYERS["matmul"]
    return parse(text, **shapes | weights)


def conv(before="a = Identity(x)", attributes="pads=[1,1,1,1]", **weights):
    return parse(
        f"(float[n,16,h,s] x) => (float[n,24,u,v] y) {{ {before}  y = Conv<{attributes}>(a, w, b) }}",
        **{"w": (24, 16, 3, 3), "b": (24,)} | weights,
    )


def accuracy(converted, model, inputs):
    return min(map(snr, run(converted, inputs), run(model, inputs)))


def stored_bytes(model):
    return sum(value.const_value.nbytes for value in model.graph.initializers.values())


def candidates(layer):
    return OrtBackend(Path()).candidates(layer)


def integer_configs(layer):
    return [config for config in candidates(layer) if config.integer]


def calibrated(model, layers, samples, folder, for_gptq=(), backend=OrtBackend):
    """A backend that has observed these samples."""
    backend = backend(Path(tempfile.mkdtemp(dir=folder)))
    context = SearchContext(model, target_named("cpu"), folder, {}, Criteria(), samples)
    configs = {layer: for_gptq for layer in layers if layer.can_be_integer}
    calibrate(context, configs, backend.store, Cache(is_enabled=False))
    return backend


def quantized(model, backend, layers, config):
    """A copy of the graph, with these layers in one config and all its weights in memory."""
    copy = model.clone()
    QuantizeLayers(backend, dict.fromkeys(layers, config))(copy)
    ir.external_data.load_to_model(copy)
    return copy
