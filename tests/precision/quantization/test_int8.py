"""`--int8` as users meet it. Seeded weights show that the search works, not what it can reach."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import (
    Function,
    answer,
    assert_refused,
    cli,
    contents,
    exported,
    op_counts,
    ops,
    run,
    snr,
)
from torch import nn

import export_model
from export_model.data import augmentation
from export_model.data.corpus import Split
from export_model.precision.quantization import search_space
from export_model.precision.quantization.allocation import (
    pareto_front,
)
from export_model.precision.quantization.sensitivity.sweeps import error_powers, fewest_runs

ROWS = ({0: torch.export.Dim("batch")},)
VNNI = {"int8": True, "processor": "vnni"}


def mlp():
    return nn.Sequential(
        nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 256)
    )


def export_mlp(module, folder, **options):
    samples = [(torch.randn(64, 256),) for _ in range(3)]
    return exported(module, samples[0], folder, dynamic_shapes=ROWS, samples=samples, **options)


def configs_of(report):
    return {layer.module: layer.form for layer in report.precision.layers}


def fresh_snr(call, module, *shape):
    x = torch.randn(*shape)
    return snr(call(x), module(x).detach())


def test_the_threshold_is_a_dial_and_holds_on_new_inputs(tmp_path):
    module, shares, sizes = mlp(), [], []
    for threshold in (20, 40, 70):
        call = export_mlp(module, tmp_path / str(threshold), min_snr=threshold, **VNNI)
        assert fresh_snr(call, module, 200, 256) > threshold
        shares.append(call.report.precision.int8_share)
        sizes.append(call.report.after.weight_bytes / call.report.before.weight_bytes)
    assert shares[0] == 1 and shares[1] < 1 and shares[2] == 0
    assert sizes[0] < 0.28 and sizes == sorted(sizes) and sizes[2] < 0.55
    assert any("Only 0% of the arithmetic is int8" in note for note in call.report.notes)


def test_the_one_fragile_layer_is_found(tmp_path):
    """Its outputs nearly cancel, so it alone needs more than 8 bits."""

    def forward(self, x):
        first, second = self.fragile(torch.relu(self.early(x))).chunk(2, -1)
        return self.late(100 * (first - second))

    fragile = nn.Linear(512, 1024, bias=False)
    fragile.weight.data[512:] = fragile.weight.data[:512] + 2e-4 * torch.randn(512, 512)
    module = Function(forward, early=nn.Linear(256, 512), fragile=fragile, late=nn.Linear(512, 256))
    call = export_mlp(module, tmp_path / "out", **VNNI)
    found = {name: config.split(",")[0] for name, config in configs_of(call.report).items()}
    assert found == {"early": "int8", "fragile": "fp32", "late": "int8"}
    assert fresh_snr(call, module, 200, 256) > 30


def test_a_layer_that_only_an_unmeasured_sample_needs_is_found(tmp_path, monkeypatch):
    """The sign of the first column picks one of two fragile layers, and one sample is measured."""
    monkeypatch.setattr(search_space, "_FURTHER_SWEEPS", ())

    def forward(self, x):
        hidden = self.early(x)
        pairs = self.up(hidden.relu()).chunk(2, -1), self.down(hidden.tanh()).chunk(2, -1)
        return self.late(100 * torch.where(x[:, :1] > 0, *(a - b for a, b in pairs)))

    fragile = {name: nn.Linear(512, 1024, bias=False) for name in ("up", "down")}
    for layer in fragile.values():
        layer.weight.data[512:] = layer.weight.data[:512] + 2e-4 * torch.randn(512, 512)
    module = Function(forward, early=nn.Linear(256, 512), late=nn.Linear(512, 256), **fragile)
    samples = [(torch.randn(64, 256),) for _ in range(24)]
    for (x,) in samples:
        x[:, 0] = x[:, 0].abs() * x[0, 0].sign()
    call = exported(module, samples[0], tmp_path / "out", samples=samples, **VNNI)
    found = {name: config.split(",")[0] for name, config in configs_of(call.report).items()}
    assert found == {"early": "int8", "up": "fp32", "down": "fp32", "late": "int8"}
    assert not call.report.precision.repairs and fresh_snr(call, module, 64, 256) > 30


def test_a_pinned_layer_keeps_its_very_weights_and_the_export_is_reproducible(tmp_path):
    module = mlp()
    for name in "ab":
        torch.manual_seed(1)
        call = export_mlp(module, tmp_path / name, keep_fp32=["^2$"], **VNNI)
    assert configs_of(call.report)["2"] == "fp32"
    weights = ir.load(tmp_path / "a" / "model.onnx").graph.initializers.values()
    wanted = np.sort(module[2].weight.detach().numpy(), None)
    assert any(np.array_equal(np.sort(x.const_value.numpy(), None), wanted) for x in weights)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_model_without_weights_says_that_nothing_is_int8(tmp_path):
    call = exported(torch.sin, (torch.randn(4, 64),), tmp_path / "out", int8=True)
    assert call.report.passed and not call.report.precision.layers
    assert any("no layers with fp32 weights" in note for note in call.report.notes)


@pytest.mark.parametrize("count", [1, 9])
def test_an_example_of_noise_does_not_leave_smooth_inputs_clipped(tmp_path, count):
    """A blur's result is many times larger on a smooth input than on noise."""
    blur = nn.Conv2d(64, 64, 3, padding=1)
    blur.weight.data.abs_()
    samples = [(torch.randn(1, 64, 24, 24),) for _ in range(count)]
    call = exported(blur, samples[0], tmp_path / "out", samples=samples, **VNNI)
    wave = torch.sin(torch.arange(24) / 3).expand(1, 64, 24, 24).contiguous()
    assert snr(call(wave), blur(wave).detach()) > 30
    assert any("look like random noise" in note for note in call.report.notes)


def test_only_noise_is_taken_for_noise():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((2, 3, 32, 32), np.float32)
    arrays = {
        "noise": noise,
        "bytes": rng.integers(256, size=(1, 32, 32, 3), dtype=np.uint8),
        "sound": rng.random((1, 1, 4000), np.float32),
        "walk": noise.cumsum(2),
        "mask": (noise > 0).astype(np.float32),
        "ids": rng.integers(1000, size=(2, 32, 32)),
        "features": noise.reshape(64, -1),
    }
    noisy = augmentation.white_noise_inputs(arrays)
    assert noisy == ["noise", "bytes", "sound"]
    drawn = augmentation.with_sample_images(arrays, noisy, Split.TUNING, 0)
    assert not augmentation.white_noise_inputs(drawn)
    for name, old in arrays.items():
        assert (drawn[name].shape, drawn[name].dtype) == (old.shape, old.dtype)
        assert old.min() <= drawn[name].min() < drawn[name].max() <= old.max()


@pytest.fixture(scope="module")
def convnet(tmp_path_factory):
    """A residual block of a UNet, exported for both targets, and the module."""

    def forward(self, x):
        x = self.first(x)
        return self.out(x + self.block(x))

    torch.manual_seed(0)
    layers = [(nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1)) for _ in range(2)]
    module = Function(
        forward,
        first=nn.Conv2d(3, 64, 3, padding=1),
        block=nn.Sequential(*layers[0], *layers[1]),
        out=nn.Conv2d(64, 64, 3, stride=2),
    )
    folder, auto = tmp_path_factory.mktemp("convnet"), torch.export.Dim.AUTO
    samples = [(torch.randn(2, 3, 16, 16),) for _ in range(3)]
    options = {"samples": samples, "dynamic_shapes": ({0: auto, 2: auto, 3: auto},)} | VNNI
    for target in ("portable", "cpu"):
        exported(module, samples[0], folder / target, optimize_for=target, **options)
    return folder, module


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_convolutions_hold_at_other_sizes(convnet, target):
    folder, module = convnet
    assert op_counts(folder / target)["MatMulInteger"] >= 2
    x = torch.randn(3, 3, 21, 9)
    assert (
        snr(run(folder / target / "model.onnx", {"input_0": x.numpy()})[0], module(x).detach()) > 30
    )
    assert export_model.validate(folder / target).passed


def test_a_portable_graph_has_standard_ops_only(convnet):
    model = ir.load(convnet[0] / "portable" / "model.onnx")
    assert {node.domain for node in model.graph.all_nodes()} == {""}


def test_the_cpu_graph_stays_in_one_layout(convnet):
    assert op_counts(convnet[0] / "cpu")["Transpose"] <= 2


def test_the_report_gives_each_layers_config_and_plots_the_choice(convnet):
    folder = convnet[0] / "portable"
    report, page = export_model.read_report(folder), (folder / "report.html").read_text()
    assert list(configs_of(report)) == ["first", "block.2", "block.5", "out"]
    assert "Speed against accuracy" in page and "block.5" in page and "vnni" in page
    (chosen,) = [plan for plan in report.precision.tradeoffs if plan.chosen]
    assert chosen.measured and chosen.snr > 30 and chosen.speed > 1
    facts = json.loads(cli("inspect", folder, "--json").stdout)
    assert facts["macs"]["total"] == report.before.macs["total"] and facts["int8_share"] > 0.5


def test_optimize_quantizes_a_file_from_another_exporter(tmp_path):
    module, x = mlp().eval(), torch.randn(64, 256)
    torch.onnx.export(module, (x,), tmp_path / "stock.onnx", input_names=["x"], verbose=False)
    result = cli("optimize", tmp_path / "stock.onnx", "--int8", "-o", tmp_path / "out")
    assert result.exit_code == 0 and "of the arithmetic is int8" in result.output
    assert "MatMulInteger" in ops(ir.load(tmp_path / "out" / "model.onnx"))
    assert snr(run(tmp_path / "out" / "model.onnx", {"x": x.numpy()})[0], module(x).detach()) > 30


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--int8", "--optimize-for", "cuda"], "--int8 is not for the CUDA provider"),
        (["--int8", "--optimize-for", "coreml"], "--int8 is not for the CoreML provider"),
        (["--int8", "--optimize-for", "webgpu"], "--int8 is not for the WebGPU provider"),
        (["--int8", "--fp16"], "cannot be combined"),
        (["--int8", "--fp16-io"], "applies to fp16 exports only"),
        (["--processor", "vnni"], "Use it with --int8"),
        (["--tune"], "Add --optimize-for cpu"),
    ],
)
def test_what_cannot_work_is_refused_before_any_model_is_loaded(tmp_path, options, phrase):
    result = cli("diffusers-unet", "--model", tmp_path / "absent", "-o", tmp_path / "out", *options)
    assert_refused(result, phrase)


def test_each_point_of_the_pareto_front_is_the_best_plan_for_its_cost():
    rng = np.random.default_rng(0)
    costs, errors = np.sort(rng.random((4, 3))), -np.sort(-rng.random((4, 3)))
    errors[:, -1] = 0
    plans = list(np.ndindex(3, 3, 3, 3))

    def total(table, plan):
        return table[np.arange(4), list(plan)].sum()

    front = pareto_front(costs.tolist(), list(errors[..., None]))
    assert front[0].choices == (0, 0, 0, 0) and front[-1].error == 0
    for point in front:
        cheaper = [x for x in plans if total(costs, x) <= total(costs, point.choices)]
        assert point.error == pytest.approx(min(total(errors, x) for x in cheaper))


def test_a_layer_with_few_options_gets_only_its_own():
    rng = np.random.default_rng(0)
    counts = rng.integers(2, 11, 200)
    costs = [np.sort(rng.random(count)).tolist() for count in counts]
    errors = [-np.sort(-rng.random((count, 37)), 0) for count in counts]
    assert all((point.choices < counts).all() for point in pareto_front(costs, errors))


def test_few_runs_tell_many_layers_apart_and_never_call_one_harmless():
    rng, count = np.random.default_rng(0), 100
    true = rng.uniform(1, 10, count)
    true[17] = 200
    for values, most_off in ((50_000, 1.5), (100, 60)):
        vectors = rng.standard_normal((count, values)) * np.sqrt(true / values)[:, None]
        found = error_powers(
            [0, 1] * 50, fewest_runs(count), lambda runs, x=vectors: [[x[on].sum(0)] for on in runs]
        )[:, 0]
        assert found.argmax() == 17
        assert (found > true / most_off).mean() > 0.95 and (found < true * most_off).mean() > 0.95
    assert fewest_runs(count) < 20


@pytest.mark.slow
def test_a_model_that_was_calibrated_on_noise_takes_the_constant_frames_of_silence(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv1d(48, 96, 5, padding=2), nn.GELU(), nn.Conv1d(96, 96, 3, dilation=2)
    module = nn.Sequential(*layers, nn.GELU(), nn.Conv1d(96, 48, 1))
    report = export_model.export(module, (torch.randn(1, 48, 150),), tmp_path / "out", int8=True)
    silence = torch.full((1, 48, 150), -4.0)
    assert report.after.weight_bytes < 0.6 * report.before.weight_bytes
    assert snr(answer(tmp_path / "out" / "model.onnx", silence), module(silence).detach()) > 24
