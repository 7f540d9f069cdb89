"""Dynamic bias correction, for convolutions whose results are averaged over their positions."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import exported, feeds, parse, run, snr
from small_layers import calibrated, candidates, conv, linear, quantized
from torch import nn

from export_model.graph.builder import make_names_unique
from export_model.precision.quantization import config as configs
from export_model.precision.quantization.backends.onnxruntime.backend import OrtBackend
from export_model.precision.quantization.backends.qdq.backend import QdqBackend
from export_model.precision.quantization.layers import find_layers
from export_model.providers.lookup import provider_named
from export_model.providers.sessions import open_session
from export_model.targets.lookup import target_named

PAIRS = [(configs.PLAIN, configs.PLAIN_DYNAMIC_BIAS), (configs.SMOOTH, configs.DYNAMIC_BIAS)]


def pooled(kernel=(3, 3), batch="n", pool="GlobalAveragePool(c)"):
    sizes, ones = ",".join("hst"[: len(kernel)]), ",".join("1" * len(kernel))
    model = parse(
        f"(float[{batch},32,{sizes}] x) => (float[{batch},24,{ones}] y)"
        f" {{ a = Relu(x)  c = Conv(a, w, b)  y = {pool} }}",
        w=(24, 32, *kernel),
        b=(24,),
        axes=np.array([-1, -2]),
    )
    make_names_unique(model)
    return model


def with_channel_means(model, **sizes):
    """Each item has means of its own, which calibration cannot foresee."""
    x = feeds(model, h=24, s=24, t=8, **sizes)["x"]
    means = np.random.default_rng(1).uniform(-4, 8, x.shape[:2]).astype("f")
    return {"x": (x.T + means.T).T}


def converter(model, folder, backend, target):
    layers = find_layers(model)
    backend = calibrated(model, layers, [feeds(model, n=4, h=12, s=12, t=8)], folder, (), backend)

    def convert(config):
        copy = quantized(model, backend, layers, config)
        onnx.checker.check_model(ir.to_proto(copy), full_check=True)
        assert {node.domain for node in copy.graph} == {""}
        for step in target_named(target).passes({}):
            step(copy)
        return copy

    return convert


@pytest.mark.parametrize(
    ("kernel", "batch"), [((3, 3), "n"), ((3, 3), 1), ((1, 1), "n"), ((1, 1), 1), ((3,), "n")]
)
def test_the_means_lose_most_of_their_error(tmp_path, kernel, batch):
    model = pooled(kernel, batch)
    convert, inputs = converter(model, tmp_path, OrtBackend, "cpu"), with_channel_means(model)
    (expected,) = run(model, inputs)
    for pair in PAIRS:
        without, corrected = (snr(run(convert(config), inputs)[0], expected) for config in pair)
        assert corrected > without + 10 > 45


@pytest.mark.openvino
@pytest.mark.parametrize("kernel", [(3, 3), (1, 1)])
def test_so_they_do_on_openvino(tmp_path, kernel):
    model = pooled(kernel)
    convert, inputs = converter(model, tmp_path, QdqBackend, "openvino"), with_channel_means(model)
    (expected,) = run(model, inputs)
    for pair in PAIRS:
        sessions = (open_session(convert(x), provider_named("openvino")) for x in pair)
        without, corrected = (snr(each.run(None, inputs)[0], expected) for each in sessions)
        assert corrected > without + 10 > 45


@pytest.mark.parametrize(("backend", "target"), [(OrtBackend, "cpu"), (QdqBackend, "openvino")])
def test_no_item_depends_on_another_and_zeros_give_the_bias(tmp_path, backend, target):
    model = pooled()
    copy = converter(model, tmp_path, backend, target)(configs.DYNAMIC_BIAS)
    x = (with_channel_means(model, n=4)["x"].T * np.float32([1, 0, 1e6, np.nan])).T
    (together,), (alone,) = run(copy, {"x": x}), run(copy, {"x": x[:1]})
    np.testing.assert_allclose(together[:1], alone, rtol=1e-5)
    np.testing.assert_allclose(together[1], run(model, {"x": x})[0][1], rtol=1e-5)
    assert np.isnan(together[3]).all()
    assert run(copy, {"x": x[:0]})[0].shape == (0, 24, 1, 1)


@pytest.mark.parametrize(
    ("make", "is_offered"),
    [
        (pooled, True),
        (lambda: pooled(pool="ReduceMean(c, axes)"), True),
        (lambda: pooled(pool="GlobalMaxPool(c)"), False),
        (conv, False),
        (linear, False),
    ],
)
def test_it_is_offered_only_before_a_global_average_pool(make, is_offered):
    model = make()
    make_names_unique(model)
    assert (configs.DYNAMIC_BIAS in candidates(*find_layers(model))) == is_offered


def test_an_image_classifier_holds_its_threshold_on_new_images(tmp_path):
    def images():
        return torch.randn(1, 64, 16, 16) + 2 * torch.randn(1, 64, 1, 1)

    layers = [x for _ in range(3) for x in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 32))
    samples = [(images(),) for _ in range(12)]
    options = {"int8": True, "processor": "vnni", "min_snr": 46, "samples": samples}
    call = exported(module, samples[0], tmp_path / "out", **options)
    assert any("dynamic bias" in layer.form for layer in call.report.precision.layers)
    assert min(snr(call(x), module(x).detach()) for x in (images() for _ in range(30))) > 46
