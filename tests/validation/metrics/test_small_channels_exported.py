"""Search and repair keep small channels accurate, and leave ordinary models in low precision."""

import numpy as np
import pytest
import torch
from helpers import Function, snr
from torch import nn

import export_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_int8_keeps_scores_beside_boxes_and_still_uses_integers(tmp_path):
    """The scores' first layer has one large input, which hides the others in plain int8."""
    magnitudes = torch.tensor([300.0] + [1] * 255)
    scores = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1))
    scores[0].weight /= magnitudes
    boxes = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 4))
    module = Function(
        lambda m, x: torch.cat([640 * m.boxes(x / magnitudes), m.scores(x).sigmoid()], -1),
        boxes=boxes,
        scores=scores,
    )
    *samples, (x,) = [(torch.randn(64, 256) * magnitudes,) for _ in range(10)]
    report = export_model.export(module, samples[0], tmp_path / "out", int8=True, samples=samples)
    actual = export_model.load(tmp_path / "out", "cpu")(input_0=x)["output"][:, 4]
    expected = module(x).numpy()[:, 4]
    assert snr(actual - expected.mean(), expected - expected.mean()) > 26
    assert report.precision.int8_share > 0.8


def test_fp16_promotes_the_offset_and_not_the_layer(tmp_path):
    layer, offsets, x = nn.Linear(32, 16), 1000 * torch.randn(16), torch.randn(64, 32)
    module = Function(lambda m, x: m.layer(x).tanh() + offsets, layer=layer)
    report = export_model.export(module, (x,), tmp_path / "out", fp16=True)
    assert (report.precision.fp16_share, len(report.precision.repairs)) == (1, 1)
    actual = export_model.load(tmp_path / "out", "cpu")(input_0=x)["output"]
    assert snr(actual - offsets.numpy(), layer(x).tanh().numpy()) > 40


def test_a_classifier_stays_in_int8_though_noise_hardly_moves_its_scores(tmp_path):
    convolutions = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
    net = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    x = torch.randn(8, 3, 32, 32)
    report = export_model.export(net, (x,), tmp_path / "out", int8=True)
    assert report.precision.int8_share > 0.9
    actual = export_model.load(tmp_path / "out", "cpu")(input=x)["output"]
    np.testing.assert_array_equal(actual.argmax(1), net(x).argmax(1))
