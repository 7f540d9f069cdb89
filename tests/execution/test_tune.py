"""`--tune`. Real timings depend on the machine, so most tests set them."""

import pytest
import torch
from helpers import Function, assert_close, contents, exported, op_counts, snr
from torch import nn

from export_model.execution import layer_timing

X = torch.randn(1, 128, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_timings_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def module():
    def forward(self, x):
        tokens = (
            self.linear(self.conv(x).flatten(2).mT[:, :64]).unflatten(2, (2, 64)).transpose(1, 2)
        )
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)

    return Function(forward, conv=nn.Conv2d(128, 128, 3, padding=1), linear=nn.Linear(128, 128))


def tuned(module, folder, **options):
    return exported(module, (X,), folder, optimize_for="cpu", tune=True, **options)


def rig(monkeypatch, *winners):
    def medians(graphs):
        return {name: 1e-4 if name in winners else 1e-3 for name in graphs}

    monkeypatch.setattr(layer_timing, "_medians", medians)


def test_layers_are_timed_once_and_the_plan_is_recorded(module, tmp_path, monkeypatch):
    call = tuned(module, tmp_path / "first")
    assert_close(call(X), module(X).detach(), 1e-4)
    assert call.report.tuned_on == layer_timing.processor_name()
    assert [each.subject for each in call.report.decisions] == ["3x3 convolutions", "attentions"]
    assert "timed" in call.report.decisions[1].reason
    monkeypatch.setattr(layer_timing, "_medians", None)
    tuned(module, tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def test_a_damaged_timing_is_taken_again(module, tmp_path, monkeypatch):
    rig(monkeypatch, "Conv")
    tuned(module, tmp_path / "first")
    files = list((tmp_path / "cache").glob("**/timings/*"))
    for path, text in zip(files, ["{", '{"other": 1}'], strict=True):
        path.write_text(text)
    tuned(module, tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


@pytest.mark.parametrize(
    ("winners", "convs", "fused"), [(("Conv", "plain"), 1, 0), (("Winograd F(2x2)", "fused"), 0, 1)]
)
def test_the_fastest_algorithm_is_taken(module, tmp_path, monkeypatch, winners, convs, fused):
    rig(monkeypatch, *winners)
    call, found = tuned(module, tmp_path / "out"), op_counts(tmp_path / "out")
    assert (found["Conv"], found["MultiHeadAttention"]) == (convs, fused)
    assert call.report.decisions[0].form == ("standard ops" if convs else winners[0])
    assert_close(call(X), module(X).detach(), 1e-4)


@pytest.mark.parametrize(("winner", "integers"), [("int8, SmoothQuant", 2), ("fp32", 0)])
def test_a_layer_is_int8_only_where_that_was_faster(
    module, tmp_path, monkeypatch, winner, integers
):
    rig(monkeypatch, winner)
    tuned(module, tmp_path / "out", int8=True, min_snr=20)
    found = op_counts(tmp_path / "out")
    assert found["MatMulInteger"] == integers


def test_every_int8_config_can_be_timed(module, tmp_path):
    call = tuned(module, tmp_path / "out", int8=True)
    assert snr(call(X), module(X).detach()) > 30
    assert call.report.precision.processor is None


@pytest.mark.parametrize("winner", ["Conv", "MatMul", None])
def test_a_gated_feed_forward_block_is_timed_whole(tmp_path, monkeypatch, winner):
    def forward(self, x):
        value, gate = self.up(x[:, :4, 0]).chunk(2, -1)
        return self.down(value * nn.functional.gelu(gate))

    module = Function(forward, up=nn.Linear(32, 256), down=nn.Linear(128, 32))
    if winner:
        rig(monkeypatch, winner)
    call = tuned(module, tmp_path / "out")
    (decision,) = call.report.decisions
    assert op_counts(tmp_path / "out")["Conv"] == 3 * decision.applied
    assert winner is None or decision.applied == (winner == "Conv")
    assert_close(call(X), module(X).detach(), 1e-5)
