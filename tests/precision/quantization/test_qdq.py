"""The QDQ backend's configs, on onnxruntime as they are written and on OpenVINO's own kernels."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import feeds, ops, parse, run, snr
from small_layers import LINEAR_LAYERS, calibrated, conv, linear, quantized, stored_bytes

import export_model
from export_model.graph.builder import make_names_unique
from export_model.precision.quantization import config as configs
from export_model.precision.quantization.backends.qdq.backend import QdqBackend
from export_model.precision.quantization.layers import find_layers
from export_model.providers.lookup import provider_named
from export_model.providers.sessions import open_session
from export_model.targets.lookup import target_named

pytestmark = pytest.mark.openvino


def converted(model, config, folder, sample=None, is_decoder=False):
    """A copy of a graph with every layer in one config, after the target's passes."""
    make_names_unique(model)
    layers = find_layers(model, is_decoder=is_decoder)
    samples = [sample or feeds(model, n=16, h=12, s=12)]
    backend = calibrated(model, layers, samples, folder, backend=QdqBackend)
    copy = quantized(model, backend, layers, config)
    for step in target_named("openvino").passes({}):
        step(copy)
    onnx.checker.check_model(ir.to_proto(copy), full_check=True)
    assert {node.domain for node in copy.graph} == {""}
    return copy


def on_openvino(model):
    return open_session(model, provider_named("openvino"))


def integer_kernels(session):
    """How many layers OpenVINO itself says that it computes on 8 bits."""
    kernels = (op.get_rt_info() for op in session.compiled.get_runtime_model().get_ops())
    found = ((x["layerType"].astype(str), x["runtimePrecision"].astype(str)) for x in kernels)
    layers = ("Convolution", "FullyConnected")
    return sum(kind in layers and precision in ("u8", "i8") for kind, precision in found)


def assert_right(copy, model, inputs, least=35):
    """Both runtimes are near fp32, and far nearer to each other."""
    session, (expected,), (as_written,) = on_openvino(copy), run(model, inputs), run(copy, inputs)
    (actual,) = session.run(None, inputs)
    assert snr(as_written, expected) > least and snr(actual, expected) > least
    assert snr(actual, as_written) > least + 20
    return session


@pytest.mark.parametrize("name", LINEAR_LAYERS)
def test_each_config_of_a_linear_layer_keeps_its_values(tmp_path, name):
    model = parse(LINEAR_LAYERS[name][0], **LINEAR_LAYERS[name][1])
    make_names_unique(model)
    candidates = QdqBackend(Path()).candidates(*find_layers(model))
    assert sum(config.integer for config in candidates) == 3
    for config in candidates:
        copy = converted(model, config, tmp_path)
        session = assert_right(copy, model, feeds(model, n=5, h=7, s=9))
        assert integer_kernels(session) == ops(copy).count("QuantizeLinear") == config.integer
        empty = feeds(model, n=0)
        assert run(copy, empty)[0].shape == run(model, empty)[0].shape


@pytest.mark.parametrize(
    ("before", "attributes"),
    [
        ("a = Identity(x)", "pads=[1,1,1,1]"),
        ("a = Relu(x)", "strides=[2,2]"),
        ("a = Identity(x)", "dilations=[2,1], pads=[0,1,2,0]"),
        ("a = Identity(x)", 'auto_pad="SAME_LOWER", strides=[3,4]'),
    ],
)
def test_a_convolution_runs_on_integers_and_keeps_its_values(tmp_path, before, attributes):
    model = conv(before, attributes)
    copy = converted(model, configs.SMOOTH, tmp_path)
    assert integer_kernels(assert_right(copy, model, feeds(model, n=2, h=9, s=14))) == 1
    assert stored_bytes(copy) < 0.35 * stored_bytes(model)


@pytest.mark.parametrize(("make", "config"), [(linear, configs.PER_TOKEN), (conv, configs.SMOOTH)])
def test_each_item_has_its_own_range_so_nothing_is_clipped_or_lost(tmp_path, make, config):
    model = make(b=np.zeros(24, "f"))
    session, x = on_openvino(converted(model, config, tmp_path)), feeds(model, h=9, s=9)["x"]
    inputs = {"x": (x.T * np.float32([1e-4, 1, 1e6])).T}
    assert min(map(snr, session.run(None, inputs)[0], run(model, inputs)[0])) > 35
    assert not session.run(None, {"x": 0 * x})[0].any()


@pytest.mark.parametrize("shape", [(24, 16, 3, 3), (64, 24)])
def test_the_largest_sums_do_not_saturate(tmp_path, shape):
    """Without VNNI, pairs of products are added in 16 bits."""
    model = (conv if len(shape) == 4 else linear)(w=np.full(shape, 0.37, "f"))
    config = configs.PLAIN if len(shape) == 4 else configs.PER_TOKEN
    inputs = {"x": np.ones_like(feeds(model, h=9, s=9)["x"])}
    assert_right(converted(model, config, tmp_path), model, inputs, least=30)


def test_a_tied_embedding_reads_the_integer_weights(tmp_path):
    model = parse(
        """(int64[n,s] ids) => (float[n,s,40] y) {
            x = Gather(w, ids)
            y0 = Transpose<perm=[1,0]>(w)
            y = MatMul(x, y0)
        }""",
        w=(40, 64),
    )
    inputs = {"ids": np.arange(40).reshape(4, 10)}
    copy = converted(model, configs.HADAMARD_PER_TOKEN, tmp_path, inputs, is_decoder=True)
    assert_right(copy, model, inputs)
    assert sum(x.const_value.size == 40 * 64 for x in copy.graph.initializers.values()) == 1


def test_an_export_is_mostly_int8_and_matches_pytorch_at_another_size(tmp_path):
    nn = torch.nn
    module = nn.Sequential(
        *(nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU()),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.Flatten(2), nn.Linear(256, 512)),
    ).eval()
    batch = ({0: torch.export.Dim("batch")},)
    options = {
        "dynamic_shapes": batch,
        "int8": True,
        "optimize_for": "openvino",
        "processor": "avx2",
    }
    report = export_model.export(module, (torch.randn(2, 32, 16, 16),), tmp_path / "o", **options)
    model, x = export_model.load(tmp_path / "o"), torch.randn(5, 32, 16, 16)
    assert report.precision.int8_share > 0.9 and integer_kernels(model.session) == 3
    assert len(model.session.compiled.outputs) == 1  # no check of integers slows it down
    assert snr(*model(input=x.numpy()).values(), module(x).detach()) > 30
