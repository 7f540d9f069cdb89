"""Small seeded modules, quantized in each of PyTorch's ways."""

import copy
import tempfile
import warnings
from collections import Counter

import onnx
import onnxruntime as ort
import torch
from torch import nn
from torch.ao import quantization as Q
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

AXES = ({0: torch.export.Dim("batch"), 2: torch.export.Dim("h"), 3: torch.export.Dim("w")},)


def images(*shape):
    return torch.randn(*shape or (2, 3, 12, 12))


def two_convolutions():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)
    return nn.Sequential(Q.QuantStub(), *layers, Q.DeQuantStub())


class Residual(nn.Module):
    """A classifier with what torchvision's quantizable models have."""

    FUSED = (["conv", "norm", "relu"], ["depthwise", "depthwise_norm"])

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.quant, self.dequant = Q.QuantStub(), Q.DeQuantStub()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.depthwise, self.depthwise_norm = nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.BatchNorm2d(8)
        self.sum, self.joined = FloatFunctional(), FloatFunctional()
        self.pointwise, self.head = nn.Conv2d(16, 16, 1), nn.Linear(16, 10)
        self.average = nn.AdaptiveAvgPool2d(1)

    def forward(self, x):
        x = self.pool(self.relu(self.norm(self.conv(self.quant(x)))))
        y = self.sum.add_relu(x, self.depthwise_norm(self.depthwise(x)))
        y = self.pointwise(self.joined.cat([x, y], 1))
        return self.dequant(self.head(self.average(y).flatten(1)))


def trained(module, qconfig=None, data=None, observing=False):
    """Prepare for quantization-aware training, and let the observers see some data."""
    module.train().qconfig = qconfig or Q.get_default_qat_qconfig("x86")
    if hasattr(module, "FUSED"):
        module = Q.fuse_modules_qat(module, list(module.FUSED))
    module = Q.prepare_qat(module)
    with torch.no_grad():
        module(images(16, 3, 12, 12) if data is None else data)
    return (module if observing else module.apply(Q.disable_observer)).eval()


def converted(module, qconfig=None, data=None):
    module.eval().qconfig = qconfig or Q.get_default_qconfig("x86")
    if hasattr(module, "FUSED"):
        module = Q.fuse_modules(module, list(module.FUSED))
    module = Q.prepare(module)
    module(images(16, 3, 12, 12) if data is None else data)
    return Q.convert(module)


def with_min_max(reduce_range=True, activations=torch.quint8, weights=torch.per_channel_symmetric):
    """A qconfig for `converted` that calibrates faster than the default's histograms."""
    return Q.QConfig(
        Q.MinMaxObserver.with_args(reduce_range=reduce_range, dtype=activations),
        Q.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=weights),
    )


def with_bits(bits, kind=Q.FakeQuantize):
    """A qconfig for `trained`."""
    half, is_wide = 2 ** (bits - 1), bits > 8
    activations = {"quant_min": 0, "quant_max": 2 * half - 1}
    weights = {"quant_min": -half, "quant_max": half - 1, "qscheme": torch.per_channel_symmetric}
    return Q.QConfig(
        kind.with_args(
            observer=Q.MovingAverageMinMaxObserver,
            dtype=torch.qint32 if is_wide else torch.quint8,
            **activations,
        ),
        kind.with_args(
            observer=Q.MovingAveragePerChannelMinMaxObserver,
            dtype=torch.qint32 if is_wide else torch.qint8,
            **weights,
        ),
    )


def through_fx(module, data, convert=quantize_fx.convert_fx, qconfig=None):
    mapping = Q.get_default_qconfig_mapping("x86")
    mapping = mapping if qconfig is None else Q.QConfigMapping().set_global(qconfig)
    with warnings.catch_warnings(action="ignore"):
        prepared = quantize_fx.prepare_fx(copy.deepcopy(module).eval(), mapping, (data,))
        prepared(data)
        return convert(prepared)


def kernels(path):
    """Count the ops that onnxruntime runs, after its own optimizer."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = f"{folder}/model.onnx", 3
        ort.InferenceSession(path, options)
        graph = onnx.load(f"{folder}/model.onnx", load_external_data=False).graph
    return Counter(node.op_type for node in graph.node)
