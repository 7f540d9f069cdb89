"""What passes and what fails. Most tests give a right export a reference that is wrong in one way."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Function, assert_refused, cli, export_json, ops, parse, run
from torch import nn

import export_model
from export_model.execution.isolation import IsolatedSession
from export_model.validation.metrics.measures import with_rms_error

RNG = np.random.default_rng(0)


@pytest.fixture
def judge(tmp_path):
    """Validates an export that gives `actual` against the reference `expected`, at fp16's thresholds."""

    def validate(actual, expected, name="output", *flags):
        actual, folder = np.float32(actual), tmp_path / "out"
        sizes = ",".join(map(str, actual.shape))
        text = f"(float[{sizes}] x) => (float[{sizes}] {name}) {{ {name} = Identity(x) }}"
        ir.save(parse(text), tmp_path / "in.onnx")
        export_model.optimize(tmp_path / "in.onnx", folder, samples=[{"x": actual}])
        np.savez(folder / "reference" / "outputs_0.npz", **{name: np.float32(expected)})
        saved = json.loads((folder / "report.json").read_bytes())
        saved |= {"floor_db": 35, "min_snr": 30, "checksums": {}}
        (folder / "report.json").write_text(json.dumps(saved))
        return cli("validate", folder, "--provider", "cpu", *flags)

    return validate


def noisy(x, part):
    return x + part * RNG.standard_normal(x.shape)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_fill_is_no_signal_and_must_be_in_place(judge, fill):
    logits, masked = RNG.standard_normal((4, 100)), np.arange(100) == 7
    expected = np.where(masked, fill, logits)
    assert judge(np.where(masked, fill, noisy(logits, 1e-3)), expected).exit_code == 0
    assert_refused(
        judge(np.where(masked, fill, -logits), expected), "under the threshold", status=1
    )
    assert judge(np.where(np.roll(masked, 1), fill, logits), expected).exit_code == 1


def test_one_large_value_does_not_excuse_a_large_error(judge):
    states = RNG.standard_normal((1, 128, 768))
    states[0, 0, 0] = 40
    actual = noisy(states, 0.37)
    assert_refused(
        judge(actual, states), "an SNR of 8.7 dB, under the threshold of 30 dB", status=1
    )
    assert judge(actual, states, "output", "--min-psnr", 35).exit_code == 0
    assert judge(actual, states, "output", "--min-snr", 5).exit_code == 0


def test_one_wrong_row_fails(judge):
    expected = RNG.standard_normal((8, 4096, 32))
    actual = expected.copy()
    actual[3, 77] *= -1
    assert_refused(judge(actual, expected), "a row with an SNR of -6.0 dB", status=1)


def test_a_wrong_top_class_is_reported_and_a_tie_is_forgiven(judge):
    expected = RNG.standard_normal((4, 50_000))
    expected[:, :2] = 6, 5
    actual = expected.copy()
    actual[0, :2] = 5, 6
    result = judge(actual, expected, "logits")
    assert (result.exit_code, "same label on 3 of 4" in result.stdout) == (1, True)
    expected[0, :2], actual[0, :2] = (6, 5.999), (5.999, 6)
    result = judge(actual, expected, "logits")
    assert (result.exit_code, "same label on 3 of 4" in result.stdout) == (0, True)


def test_an_offset_that_softmax_ignores_does_not_hide_an_error(judge):
    expected = RNG.standard_normal((8, 1000)) - 100
    assert_refused(judge(noisy(expected, 0.5), expected, "logits"), "an SNR of 6.", status=1)
    expected[:, 500:] -= 100  # classes that are ruled out widen the spread, and hide nothing either
    assert_refused(judge(noisy(expected, 0.5), expected, "logits"), "KL divergence", status=1)


def test_a_small_embedding_must_still_point_the_right_way(judge):
    expected = RNG.standard_normal((16, 64))
    expected[5] *= 0.01
    actual = expected.copy()
    actual[5] *= -1
    assert_refused(judge(actual, expected, "text_embeds"), "a cosine of -1", status=1)


def test_tiny_values_are_still_judged(judge):
    expected = 1e-9 * RNG.standard_normal((4, 100))
    assert judge(0 * expected, expected).exit_code == 1


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(
    "function", [lambda x: (x - 20).sigmoid(), lambda x: x.log()], ids=["tiny sigmoid", "NaN"]
)
def test_right_results_that_look_wrong_pass(tmp_path, function, fp16):
    x = torch.randn(4, 50)
    export_model.export(Function(function), (x,), tmp_path / "out", fp16=fp16)
    (actual,) = run(tmp_path / "out" / "model.onnx", {"input_0": x.numpy()})
    np.testing.assert_allclose(actual, function(x), rtol=0.02, atol=2e-3 if fp16 else 1e-6)


def test_a_tiny_output_that_is_near_zero_by_chance_passes_without_repair(tmp_path):
    layer, samples = nn.Linear(64, 1), [torch.randn(1, 64) for _ in range(5)]
    with torch.no_grad():
        layer.bias -= layer(samples[0])[0] - 1e-4
    report = export_model.export(
        layer, samples[:1], tmp_path / "out", fp16=True, samples=[(x,) for x in samples]
    )
    assert (report.precision.repairs, report.validation.held_out) == ([], 1)


@pytest.mark.parametrize(
    "last",
    [lambda y: y.argmax(1), lambda y: y > 0, lambda y: (y.sigmoid() * 255).to(torch.uint8)],
    ids=["labels", "bools", "image"],
)
def test_integers_from_floats_may_differ_a_little(tmp_path, last):
    net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 40, 3, padding=1))
    module, x = Function(lambda m, x: last(m.net(x)), net=net), torch.randn(2, 3, 64, 64)
    report = export_model.export(module, (x,), tmp_path / "out", fp16=True)
    assert (report.precision.fp16_share, report.precision.repairs) == (1, [])
    found = report.validation.checks[0].comparisons[0]
    actual = export_model.load(tmp_path / "out", "cpu")(input_0=x)["output"]
    assert found.agreeing == (actual == module(x).numpy()).sum()
    assert report.validation.checks[1].comparisons[0].agreeing < found.compared
    reference = tmp_path / "out" / "reference" / "outputs_0.npz"
    np.savez(reference, output=np.roll(module(x).numpy(), 1, -1))
    assert_refused(cli("validate", tmp_path / "out"), "'output' ", " under ", status=1)


def test_integers_that_involve_no_float_must_be_exact(tmp_path):
    ids = torch.arange(4096)
    export_model.export(Function(lambda x: x * 3), (ids,), tmp_path / "out", fp16=True)
    np.savez(tmp_path / "out" / "reference" / "outputs_0.npz", output=3 * ids + (ids == 9))
    assert_refused(cli("validate", tmp_path / "out"), "differs in 1 of 4096", status=1)


def test_the_thresholds_and_their_flags(small_export, tmp_path):
    def thresholds(*flags):
        found = export_json("optimize", small_export, "-o", tmp_path / "x", *flags)
        again = export_json("validate", tmp_path / "x")
        assert (again["floor_db"], again["min_snr"]) == (found["floor_db"], found["min_snr"])
        return found["floor_db"], found["min_snr"]

    assert [thresholds(), thresholds("--fp16")] == [(80, 60), (35, 30)]
    assert thresholds("--fp16", "--min-snr", 45) == (35, 45)
    assert thresholds("--fp16", "--min-snr", 10) == (15, 10)
    assert thresholds("--fp16", "--min-psnr", 20) == (20, None)
    with pytest.raises(export_model.ValidationError, match=r"an SNR of .* threshold of 200 dB"):
        export_model.validate(tmp_path / "x", min_snr=200)


def test_the_verdict_says_when_no_sample_was_held_out(tmp_path):
    layer, samples = nn.Linear(8, 80), [(torch.randn(2, 8),) for _ in range(6)]
    report = export_model.export(layer, samples[0], tmp_path / "out", fp16=True)
    assert (report.validation.held_out, "No sample was held out" in report.notes[0]) == (0, True)
    assert "no sample was held out" in (tmp_path / "out" / "report.html").read_text()
    report = export_model.export(layer, samples[0], tmp_path / "out", fp16=True, samples=samples)
    (note,) = report.notes
    assert report.validation.held_out == 2 and note.startswith("Your samples can be recovered")


def test_a_held_out_sample_is_kept_from_calibration_until_it_fails(tmp_path):
    samples = [(scale * torch.randn(9, 9),) for scale in (1, 1, 1000)]
    report = export_model.export(
        Function(lambda x: x @ x), samples[0], tmp_path / "out", fp16=True, samples=samples
    )
    assert report.precision.repairs == [
        "At a non-finite result, calibrated on the sample that failed"
    ]
    assert report.validation.held_out == 0


def test_a_sample_that_repair_used_is_drawn_again_for_the_verdict(tmp_path):
    text = "(float[4,32] x) => (float[4,32] y) { a = MatMul(x, w) b = Add(a, big) y = Sub(b, big) }"
    ir.save(parse(text, w=(32, 32), big=np.float32(8000)), tmp_path / "in.onnx")
    report = export_model.optimize(tmp_path / "in.onnx", tmp_path / "out", fp16=True)
    assert (len(report.precision.repairs), report.validation.held_out) == (1, 2)
    assert report.samples[2].endswith("drawn again")
    drawn = [np.load(path)["x"].tobytes() for path in (tmp_path / "out").glob("reference/inputs*")]
    assert len(set(drawn)) == 3


def test_a_small_foreground_counts(tmp_path):
    x = torch.zeros(100, 100)
    x[:5, :5] = 1
    export_model.export(Function(lambda x: x > 0.5), (x,), tmp_path / "out", fp16=True)
    np.savez(tmp_path / "out" / "reference" / "outputs_0.npz", output=x.roll(5, 0).numpy() > 0.5)
    assert_refused(cli("validate", tmp_path / "out"), "agrees in 0 of the 50 values", status=1)


def test_a_near_miss_that_only_the_provider_shows_is_repaired(tmp_path, monkeypatch):
    real = IsolatedSession.run

    def run_coarsely(session, *args):
        """Like a provider whose fp16 MatMuls are worse than the emulation's."""
        plain = not session._as_written and "Cast" in ops(ir.load(session._source))
        return {
            name: x * np.float32(1.05 if plain else 1) for name, x in real(session, *args).items()
        }

    monkeypatch.setattr(IsolatedSession, "run", run_coarsely)
    report = export_model.export(nn.Linear(8, 8), (torch.randn(9, 8),), tmp_path / "out", fp16=True)
    assert (bool(report.precision.repairs), report.precision.fp16_share) == (True, 0)


def test_several_draws_give_each_elements_rms_error():
    expected = np.array([10, 10, -np.inf, 10])
    draws = [np.array([11, 9, -np.inf, 10]), np.array([3, 17, -np.inf, np.nan])]
    np.testing.assert_array_equal(with_rms_error(draws, expected), [15, 5, -np.inf, np.nan])
