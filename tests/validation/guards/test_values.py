"""On any values, an export gives what PyTorch gives, or both `load` and the file refuse them."""

import math

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from helpers import Function, answer, assert_close, cli, snr
from torch import nn

import export_model
from export_model.runtime.model import Model

Dim = torch.export.Dim


def mlp(inputs=64, outputs=64):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, outputs))


def refusal(folder, *inputs):
    """What `load` says of these inputs, and what the file does."""
    model = export_model.load(folder, "cpu")
    with pytest.raises(export_model.InputError) as caught:
        model({port.name: x for port, x in zip(model.inputs, inputs, strict=True)})
    return caught.value.cause, answer(folder / "model.onnx", *inputs)


def in_real_fp16(folder):
    """ONNX's reference evaluator rounds every fp16 op, as a GPU does."""
    evaluator = onnx.reference.ReferenceEvaluator(onnx.load(folder / "model.onnx"))
    return lambda *x: evaluator.run(
        None, dict(zip(evaluator.input_names, map(np.asarray, x), strict=True))
    )


def test_a_plain_fp32_model_has_no_limit(tmp_path):
    module = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    report = export_model.export(module, (torch.randn(4, 16),), tmp_path / "out")
    limits = report.domain.values.get("input", export_model.report.ValueRange())
    assert (limits.max_rms, limits.min_rms, limits.minimum, limits.zeros) == (
        None,
        None,
        None,
        True,
    )
    assert {"with zeros for input", "with input scaled by 256", "rounded to a few values"} <= set(
        report.domain.probes
    )
    assert report.samples == ["the example"]


def test_what_would_overflow_fp16_is_refused(tmp_path):
    module = Function(lambda s, x: s.linear(x).square().add(1).log(), linear=nn.Linear(64, 32))
    report = export_model.export(module, (torch.randn(8, 64),), tmp_path / "out", fp16=True)
    assert report.precision.fp16_share == 1
    large, spike = torch.randn(8, 64) * 3000, torch.zeros(8, 64)
    spike[0, 0] = 30_000
    for x in (large, spike):
        cause, name = refusal(tmp_path / "out", x)
        assert "would not match" in cause and name.startswith("Requires")
    x = torch.randn(8, 64) * 20
    assert snr(in_real_fp16(tmp_path / "out")(x)[0], module(x).detach()) > 40
    assert "an RMS of at most" in cli("validate", tmp_path / "out").stdout


def test_a_sample_of_large_magnitude_widens_the_range(tmp_path):
    module = Function(lambda s, x: s.linear(x).square().add(1).log(), linear=nn.Linear(64, 32))
    samples = [(torch.randn(8, 64) * scale,) for scale in (1, 3000)]
    export_model.export(module, samples[0], tmp_path / "out", fp16=True, samples=samples)
    x = torch.randn(8, 64) * 5000
    assert snr(Model(tmp_path / "out", emulate=True)(input_0=x)["output"], module(x).detach()) > 40


def wrong_where(test):
    """A translation of negation that is wrong wherever `test(op, x)` holds."""
    from onnxscript import opset20 as op

    def negated(x):
        return op.Where(test(op, x), op.CastLike(7, x), op.Neg(x))

    return {torch.ops.aten.neg.default: negated}


def below(op, x, limit):
    return op.Less(x, op.CastLike(limit, x))


FAULTS = {
    "NaN": (lambda op, x: op.IsNaN(x), torch.randn(2, 64), math.nan, "has no NaN"),
    "infinity": (lambda op, x: op.IsInf(x), torch.randn(2, 64), -math.inf, "has no infinity"),
    "negative": (lambda op, x: below(op, x, 0), torch.rand(2, 64), -1, ">= 0"),
    "large floats": (lambda op, x: op.And(below(op, x, -100), op.Not(op.IsInf(x))), torch.randn(2, 64), -500, "RMS of each item"),
    "large integers": (lambda op, x: op.Not(below(op, x, 2**24 + 1)), torch.randint(99, (2, 64)), 2**30, "<= 1.67772e+07"),
    "constant": (lambda op, x: op.And(op.Equal(op.ReduceMin(x), op.ReduceMax(x)), below(op, x, 0)), torch.randn(2, 64), -1, "not one value"),
}  # fmt: skip


@pytest.mark.parametrize(("test", "example", "value", "name"), FAULTS.values(), ids=FAULTS)
def test_values_at_which_a_translation_is_wrong_are_left_out(tmp_path, test, example, value, name):
    export_model.export(
        Function(torch.neg), (example,), tmp_path / "out", translations=wrong_where(test)
    )
    assert name in refusal(tmp_path / "out", torch.full_like(example, value))[1]
    assert_close(answer(tmp_path / "out/model.onnx", example * 2), -2 * example)


def test_a_fault_at_zeros_among_other_values_fails_the_export(tmp_path):
    at_zero = wrong_where(lambda op, x: op.Equal(x, op.CastLike(0, x)))
    with pytest.raises(export_model.ValidationError, match="rounded to a few values"):
        export_model.export(
            Function(torch.neg), (torch.randn(2, 64),), tmp_path / "out", translations=at_zero
        )


@pytest.mark.parametrize(
    "function",
    [lambda x: x.topk(5).indices, lambda x: torch.sin(x * x), lambda x: (x - x.mean()) / x.std()],
    ids=["ties", "angles", "no spread"],
)
def test_a_probe_is_inconclusive_where_pytorch_itself_depends_on_rounding(tmp_path, function):
    export_model.export(Function(function), (torch.randn(4, 300),), tmp_path / "out")
    x = torch.randn(4, 300) * 10
    assert_close(export_model.load(tmp_path / "out")(input_0=x)["output"], function(x), 1e-4)


def test_a_negative_id_is_not_read_from_the_tables_end(tmp_path):
    export_model.export(nn.Embedding(10, 4), (torch.tensor([1, 2]),), tmp_path / "out")
    assert isinstance(answer(tmp_path / "out/model.onnx", torch.tensor([1, -1])), str)


@pytest.mark.parametrize(
    ("lookup", "accepted", "refused"),
    [
        (nn.functional.embedding, [0, 9], [-1, 10]),
        (lambda ids, table: table[ids], [-10, 9], [-11, 10]),
        (lambda ids, table: table[torch.where(ids > 9, 0, ids)], [-10, 99], []),
        (lambda ids, table: torch.embedding(table, ids.masked_fill(ids == -100, 0)), [-100, 9], []),
    ],
    ids=["embedding", "index", "unknown ids replaced", "ignored ids replaced"],
)
def test_load_refuses_an_id_outside_its_table(tmp_path, lookup, accepted, refused):
    """A GPU's Gather does not fail on one, and the graph for it has no assertion on values."""
    table, folder = torch.randn(10, 4), tmp_path / "out"
    module, example = Function(lambda ids: lookup(ids, table)), (torch.tensor([1, 2]),)
    export_model.export(module, example, folder, optimize_for="webgpu", providers=["cpu"])
    ids = torch.tensor(accepted)
    assert_close(export_model.load(folder, "cpu")(input_0=ids)["output"], module(ids))
    for outside in refused:
        assert f"a value of {outside}," in refusal(folder, torch.tensor([1, outside]))[0]


def test_an_input_that_sets_a_size_is_never_made_large(tmp_path):
    def function(count):
        assert type(count.item()) is not int or count.item() < 100, "a probe would fill the memory"
        return torch.ones(count.item()).cumsum(0)

    report = export_model.export(Function(function), (torch.tensor(5),), tmp_path / "out")
    assert report.domain.probes == [] and report.domain.values == {}


def test_an_additive_mask_may_hold_any_fill(tmp_path):
    module = Function(lambda x, mask: (x @ x.transpose(1, 2) + mask).softmax(-1) @ x)
    x, mask = torch.randn(2, 6, 16) / 2, torch.zeros(2, 1, 6)
    export_model.export(module, (x, mask), tmp_path / "out", fp16=True)
    for fill in (-1e4, -math.inf):
        mask[1, :, 4:] = fill
        assert (
            snr(
                export_model.load(tmp_path / "out", "cpu")(input_0=x, input_1=mask)["output"],
                module(x, mask),
            )
            > 40
        )


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_an_example_of_zeros_is_not_all_that_is_validated(tmp_path, scheme):
    module, x = mlp(256, 256), torch.randn(64, 256)
    export_model.export(module, (torch.zeros(64, 256),), tmp_path / "out", **{scheme: True})
    assert snr(answer(tmp_path / "out/model.onnx", x), module(x).detach()) > 29


MEAN, SPREAD = torch.tensor([37.7749, -122.4194, 2021, 1013.25]), torch.tensor([0.02, 0.03, 2, 7])


@pytest.mark.parametrize("by_batch_norm", [False, True])
def test_an_input_is_standardized_before_it_is_rounded(tmp_path, by_batch_norm):
    norm = nn.BatchNorm1d(4) if by_batch_norm else Function(lambda x: (x - MEAN) / SPREAD)
    norm.running_mean, norm.running_var = MEAN.clone(), SPREAD**2
    module, x = nn.Sequential(norm, mlp(4, 8)).eval(), torch.randn(8, 4) * SPREAD + MEAN
    export_model.export(module, (torch.randn(8, 4) * 1000,), tmp_path / "out", fp16=True)
    assert snr(in_real_fp16(tmp_path / "out")(x)[0], module(x).detach()) > 45


@pytest.mark.parametrize("beside_others", [False, True])
def test_a_column_that_the_weights_expect_to_be_large_is_probed_so(tmp_path, beside_others):
    module, scale = mlp(256, 256), torch.ones(256)
    scale[0] = 5e4
    module[0].weight.data /= scale
    if beside_others:
        scale, others = scale[:200], torch.randn(64, 56)
        module = Function(lambda s, x: s.net(torch.cat([x, others], -1)), net=module)
    export_model.export(module, (torch.randn(64, len(scale)),), tmp_path / "out", int8=True)
    x = torch.randn(64, len(scale)) * scale
    assert snr(answer(tmp_path / "out/model.onnx", x), module(x).detach()) > 24


def drift(folder, module, start, steps):
    ours, theirs, call = start, start, in_real_fp16(folder)
    for _ in range(steps):
        x = torch.randn(1, 16) / 2
        (expected, theirs), (actual, ours) = module(x, theirs), call(x, ours)
    return snr(actual, expected.detach())


def test_a_running_mean_that_is_fed_back_does_not_drift(tmp_path):
    def step(s, x, level):
        energy = s.first(x).abs()
        level = 0.999 * level + 0.001 * energy
        return s.second(energy / (level + 0.1)), level

    module = Function(step, first=nn.Linear(16, 32), second=nn.Linear(32, 16))
    report = export_model.export(
        module, (torch.randn(1, 16), torch.rand(1, 32)), tmp_path / "out", fp16=True
    )
    assert report.precision.fp16_share == 1
    with torch.no_grad():
        assert drift(tmp_path / "out", module, torch.ones(1, 32), 600) > 45


@pytest.mark.parametrize("scheme", ["fp16", pytest.param("int8", marks=pytest.mark.slow)])
def test_state_that_passes_through_weights_is_checked_over_many_steps(tmp_path, scheme):
    def step(s, x, state):
        state = s.turn(state) + s.first(x)
        return s.second(state), state

    turn = nn.Linear(128, 128, bias=False)
    turn.weight.data = torch.eye(128) * 0.9985 + torch.randn(128, 128) * 2e-5
    module = Function(step, turn=turn, first=nn.Linear(16, 128), second=nn.Linear(128, 8))
    report = export_model.export(
        module, (torch.randn(1, 16), torch.randn(1, 128)), tmp_path / "out", **{scheme: True}
    )
    assert any("steps with input_1 fed back" in label for label in report.domain.probes)
    with torch.no_grad():
        assert drift(tmp_path / "out", module, torch.zeros(1, 128), 600) > 24


def test_an_offset_too_large_for_fp16_is_refused_until_a_sample_has_it(tmp_path):
    module, x = nn.Sequential(nn.LayerNorm(64), mlp()), torch.randn(2, 64) / 2 + 1013
    export_model.export(module, (torch.randn(2, 64),), tmp_path / "out", fp16=True)
    cause, name = refusal(tmp_path / "out", x)
    assert "an offset" in cause and name.startswith("Requires: some value")
    large = torch.randn(2, 64) * 200
    assert snr(in_real_fp16(tmp_path / "out")(large)[0], module(large).detach()) > 40
    export_model.export(module, (torch.randn(2, 64) / 2 + 1013,), tmp_path / "out", fp16=True)
    assert snr(in_real_fp16(tmp_path / "out")(x)[0], module(x).detach()) > 40


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True),
        lambda x: torch.fft.rfft(x.view(1, -1, 400) * torch.hann_window(400)),
    ],
    ids=["stft", "rfft"],
)
def test_a_tones_weak_frequencies_survive_at_a_length_that_is_no_power_of_two(tmp_path, transform):
    module = Function(lambda x: (transform(x).abs() + 1e-3).log())
    export_model.export(module, (torch.randn(1, 4000),), tmp_path / "out")
    tone = torch.sin(torch.arange(4000) * 0.173)[None]
    assert snr(answer(tmp_path / "out/model.onnx", tone), module(tone)) > 65


def test_a_step_at_zero_is_not_taken_for_rounding(tmp_path):
    from onnxscript import opset20 as op

    def sign(x):
        return op.Where(op.Less(x, 0.0), -1.0, 1.0)

    module, translations = Function(lambda x: x.sum(1).sign()), {torch.ops.aten.sign.default: sign}
    export_model.export(module, (torch.randn(64, 99),), tmp_path / "out", translations=translations)
    assert "all zeros" in refusal(tmp_path / "out", torch.zeros(64, 99))[1]


def test_ties_in_one_output_excuse_no_fault_in_another(tmp_path):
    at_zero = wrong_where(lambda op, x: op.Equal(x, op.CastLike(0, x)))
    module = Function(lambda x: (-x, x.topk(5).indices))
    with pytest.raises(export_model.ValidationError, match="rounded to a few values"):
        export_model.export(module, (torch.randn(4, 300),), tmp_path / "out", translations=at_zero)


def test_a_denoisers_sample_is_no_state(tmp_path):
    module = Function(lambda s, x, t: s.net(x) + t, net=mlp())
    arguments = (torch.randn(2, 64), torch.rand(2, 1))
    report = export_model.export(module, arguments, tmp_path / "out", fp16=True)
    assert not any("fed back" in label for label in report.domain.probes)


def test_bags_of_embeddings_take_any_number_of_ids_and_bags(tmp_path):
    bags, example = nn.EmbeddingBag(50, 8), (torch.randint(50, (7,)), torch.tensor([0, 3]))
    axes = ({0: Dim("ids")}, {0: Dim("bags")})
    export_model.export(bags, example, tmp_path / "out", dynamic_shapes=axes)
    given = (torch.randint(50, (30,)), torch.tensor([0, 3, 3, 11, 29]))
    assert_close(answer(tmp_path / "out/model.onnx", *given), bags(*given).detach())


def test_integers_stand_for_floats_only_if_the_model_takes_them_alike(tmp_path):
    counts = torch.randint(256, (4, 8))
    export_model.export(Function(lambda x: x / 255), (torch.rand(4, 8),), tmp_path / "alike")
    assert_close(export_model.load(tmp_path / "alike")(input_0=counts)["output"], counts / 255)
    module = Function(lambda x: x * 1 if x.is_floating_point() else x / 255)
    export_model.export(module, (torch.rand(4, 8),), tmp_path / "unlike")
    with pytest.raises(export_model.InputError, match="treats otherwise"):
        export_model.load(tmp_path / "unlike")(input_0=counts)
