"""Offsets and outlier channels are no signal, and padding is not judged."""

import dataclasses

import numpy as np
import pytest
from helpers import parse

from export_model.validation.criteria import Criteria

FP32, LOWERED = Criteria(), Criteria(min_psnr=35, min_snr=30)
SEEDS = range(5)


def profiled(references, criteria=LOWERED, name="y", dims=None, masks="", inputs=()):
    """The criteria for a graph whose one output has these references."""
    dims = ",".join(map(str, references[0].shape)) if dims is None else dims
    tensor = f"float[{dims}]" if dims else "float"
    model = parse(f"({tensor} x{masks}) => ({tensor} {name}) {{ {name} = Identity(x) }}")
    return criteria.for_outputs(model, [{name: each} for each in references], inputs)


def judged(actuals, references, criteria=LOWERED, name="y"):
    criteria = profiled(references, criteria, name)
    return [criteria.compare(x, y, "", name) for x, y in zip(actuals, references, strict=True)]


def passes(*arguments, **options):
    return all(each.passed for each in judged(*arguments, **options))


def noise(rng, shape, db):
    """Noise that is this far under a signal of 1."""
    return rng.standard_normal(shape) * 10 ** (-db / 20)


@pytest.mark.parametrize("offset", [0, 3, -288, 5000])
def test_snr_is_the_standard_deviation_over_the_error_and_psnr_keeps_the_peak(offset):
    rng = np.random.default_rng(0)
    expected, error = rng.standard_normal((64, 32)) + offset, noise(rng, (64, 32), 20)
    (found,) = judged([expected + error], [expected])
    size = np.sqrt(np.mean(error**2))
    assert found.snr == pytest.approx(20 * np.log10(expected.std() / size), abs=0.01)
    assert found.psnr == pytest.approx(20 * np.log10(abs(expected).max() / size), abs=0.01)
    assert not found.passed


LAYOUTS = {
    "last axis": ((6, 64, 1), -1),
    "axis 1": ((6, 1, 1, 200), 2),
    "axis 2 of 5": ((3, 1, 2, 1, 8, 8), 3),
    "a batch of 1": ((12, 1, 1), -1),
    "no batch": ((12, 1), -1),
}
"""The shape of all samples together, and the axis that gets the channels."""
CHANNELS = {
    "a small majority": ([300] * 4 + [0] * 80, [150] * 4 + [0.2] * 80, slice(4, None)),
    "a small minority": ([300] * 4 + [0.5], [150] * 4 + [0.2], slice(4, None)),
    "an offset for each": (np.linspace(-500, 900, 24), [1] * 24, slice(None)),
    "decades with no gap": ([0] * 49, np.logspace(-3, 2, 49), slice(8)),
    "timestamps": ([1.7e9, 0, 0], [1e6, 1, 1], slice(1, None)),
    "a huge offset beside small values": ([1e5, 0, 0], [10, 1, 1], slice(1)),
}
"""Each channel's mean and standard deviation, and the channels that get an error."""


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", CHANNELS)
def test_each_channel_is_held_to_its_own_scale(layout, channels):
    (shape, axis), (means, scales, harmed) = LAYOUTS[layout], CHANNELS[channels]
    shape = list(shape)
    shape[axis] = len(means)
    along = [size if index == axis % len(shape) else 1 for index, size in enumerate(shape)]
    means, scales, chosen = (
        np.reshape(means, along),
        np.reshape(scales, along),
        np.zeros(len(means)),
    )
    chosen[harmed] = 1
    for rng in map(np.random.default_rng, SEEDS):
        expected = means + scales * rng.standard_normal(shape)
        assert passes(expected + scales * noise(rng, shape, 45), expected)
        wrong = expected + chosen.reshape(along) * scales * noise(rng, shape, 20)
        assert not passes(wrong, expected)
        assert not passes(wrong, expected, FP32)


def test_the_shortfall_names_the_channels_and_their_snr():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((1, 12, 4000)) * np.array([200] * 4 + [0.2] * 8)[:, None]
    (found,) = judged([expected + noise(rng, expected.shape, 34)], [expected])
    assert found.channel_snr == pytest.approx(20, abs=0.3)
    assert "dB in channels 4 to 11 of axis 1, under the threshold of 30 dB" in found.shortfall


def test_many_small_channels_show_in_a_single_sample():
    rng = np.random.default_rng(0)
    expected = np.concatenate([rng.uniform(100, 640, (1, 4)), rng.random((1, 80))], 1)
    assert not passes([expected + noise(rng, (1, 84), 20)], [expected])
    assert passes([expected + noise(rng, (1, 84), 45)], [expected])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_scalar_is_judged_by_its_spread_across_samples(shape):
    for rng in map(np.random.default_rng, SEEDS):
        expected = [np.array(288 + 5 * rng.standard_normal(shape)) for _ in range(9)]
        assert not passes([x + 0.5 for x in expected], expected)
        assert passes([x + 0.05 for x in expected], expected)
        large = np.array(256 * expected[0])
        assert profiled(expected).compare(large * 1.01, large, "", "y").passed


@pytest.mark.parametrize("name", ["y", "logits", "embeddings"])
@pytest.mark.parametrize("shape", [(1, 1, 1000), (2, 1, 384), (3, 1, 384), (6, 2, 64), (4, 64, 10)])
def test_channels_that_differ_by_chance_cost_little(name, shape):
    for rng in map(np.random.default_rng, SEEDS):
        expected = rng.standard_normal(shape)
        for found in judged(expected + noise(rng, shape, 40), expected, name=name):
            assert found.channel_snr is None or found.channel_snr > found.snr - 3


def test_repeated_samples_tell_no_more_than_one_does():
    rng = np.random.default_rng(0)
    expected = np.tile(rng.standard_normal((1, 1, 100)), (5, 18, 1))
    assert passes(expected + noise(rng, expected.shape, 40), expected)


@pytest.mark.parametrize("last", ["relu", "sigmoid"])
def test_channels_that_are_rarely_active_are_not_read_one_by_one(last):
    function = {"relu": lambda x: x.clip(0), "sigmoid": lambda x: 1 / (1 + np.exp(-3 * x))}[last]
    for rng in map(np.random.default_rng, SEEDS):
        before = rng.standard_normal((4, 64, 80)) + np.linspace(-4, 0, 80)
        assert passes(function(before + noise(rng, before.shape, 39)), function(before))
        boxes = rng.uniform(0, 640, (4, 64, 4))
        wrong, right = (
            np.concatenate([boxes, function(x)[..., :40]], -1)
            for x in (before + noise(rng, before.shape, 12), before)
        )
        assert not passes(wrong, right)


def test_an_embedding_is_judged_without_its_outlier_channels_and_not_by_its_dead_ones():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((2, 4, 30, 128)) * np.array([1e-6] * 3 + [1] * 125)
    assert passes(expected + noise(rng, expected.shape, 36), expected, name="hidden_state")
    expected[..., 7] += 300
    assert not passes(expected + noise(rng, expected.shape, 20), expected, name="hidden_state")


def test_a_row_of_logits_is_judged_around_its_own_mean():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((8, 1000)) + rng.uniform(-150, -50, (8, 1))
    (found,) = judged([expected + noise(rng, expected.shape, 25)], [expected], name="logits")
    assert found.snr == pytest.approx(25, abs=0.3)
    assert passes([expected + noise(rng, (8, 1), 6)], [expected], name="logits")


def test_an_output_that_is_all_offset_on_one_input_has_its_usual_signal():
    rng = np.random.default_rng(0)
    criteria = profiled(288 + 5 * rng.standard_normal((4, 16, 16)))
    flat = 288 + 1e-3 * rng.standard_normal((16, 16))
    assert criteria.compare(flat + 0.05, flat, "", "y").passed
    assert not criteria.compare(flat + 0.5, flat, "", "y").passed


def test_a_constant_output_is_judged_by_its_size():
    expected = np.full((3, 16, 16), 7.0)
    assert passes(expected * 1.01, expected)
    assert not passes(expected * 1.1, expected)


@pytest.mark.parametrize("criteria", [FP32, LOWERED])
def test_fp32_rounding_is_no_error(criteria):
    rng = np.random.default_rng(0)
    offset = np.float32(1e6 + rng.standard_normal((3, 64, 16)))
    assert passes(np.nextafter(offset, np.float32(0)), offset, criteria)
    tone = np.sin(np.arange(256) * np.pi / 8 + rng.uniform(0, 6, (3, 64, 1)))
    basis = np.cos(np.outer(np.arange(256), np.arange(129)) * np.pi / 128)
    rounded = np.float32(tone) @ np.float32(basis)
    assert passes(rounded, tone @ basis, criteria)


def test_the_threshold_on_channels_follows_the_users():
    def threshold(criteria, min_snr):
        return criteria.overridden(None, min_snr).min_channel_snr

    assert [threshold(FP32, 70), threshold(FP32, 50), threshold(FP32, 20)] == [30, 30, 20]
    assert [threshold(LOWERED, 40), threshold(LOWERED, 20)] == [40, 20]
    assert LOWERED.with_margin(2).min_channel_snr == 32


def test_the_last_error_vector_follows_the_rows_that_amplify_errors():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((1, 50, 256), "f")

    def rounded():
        noise = 1e-3 * rng.standard_normal(expected.shape, "f")
        noise[0, 17] *= 100
        return expected + noise

    whole, rows = Criteria(35, 30).metric.error_vectors(expected, "y", {}, rounded())(rounded())
    assert -10 * np.log10(whole @ whole) == pytest.approx(20 + 10 * np.log10(50), abs=1)
    assert -10 * np.log10(rows @ rows) == pytest.approx(20 + 12, abs=1)


def test_error_vectors_add_up_to_the_figures():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((64, 12)) * np.array([200] * 4 + [0.2] * 8) + 50
    actual, criteria = expected + noise(rng, expected.shape, 34), profiled([expected])
    whole, *groups = (
        -10 * np.log10(x @ x) for x in criteria.metric.error_vectors(expected, "y", {})(actual)
    )
    found = criteria.compare(actual, expected, "", "y")
    assert (whole, min(groups)) == pytest.approx((found.snr, found.channel_snr), abs=0.01)


KEPT = np.arange(10) < np.array([[10], [6], [3]])


def with_wrong_padding(mask_name, mask, dims="b,s,32", criteria=LOWERED, name="y", fill=99):
    """How an output fares that is right but for its padded positions, which are large."""
    expected = np.random.default_rng(0).standard_normal((3, 10, 32))
    expected[~KEPT] *= 100
    actual = np.where(KEPT[..., None], expected + 0.01, fill)
    if dims.startswith("s"):
        actual, expected = actual.swapaxes(0, 1), expected.swapaxes(0, 1)
    inputs, declared = {mask_name: mask}, f", float[b,s] {mask_name}"
    criteria = profiled([expected], criteria, name, dims, declared, [inputs])
    return criteria.compare(actual, expected, "", name, inputs)


@pytest.mark.parametrize("name", ["y", "logits", "last_hidden_state"])
@pytest.mark.parametrize(
    ("mask_name", "mask", "dims"),
    [
        ("attention_mask", KEPT.astype(int), "b,s,32"),
        ("src_key_padding_mask", ~KEPT, "s,b,32"),
        ("padding_mask", np.where(KEPT, 0, -np.inf), "b,s,32"),
    ],
)
def test_padding_is_neither_signal_nor_error(mask_name, mask, dims, name):
    found = with_wrong_padding(mask_name, mask, dims, name=name)
    assert (found.passed, found.max_error) == (True, 0.01)
    assert found.snr == pytest.approx(40, abs=0.5)
    assert found.compared == (KEPT.sum() if name == "logits" else None)
    assert with_wrong_padding(mask_name, mask, dims, fill=np.nan).problem == "has NaN"


@pytest.mark.parametrize(
    "arguments",
    [
        ("attention_mask", KEPT, "b,t,32"),
        ("attention_mask", np.where(KEPT, 0, -1e4)),
        ("memory_key_padding_mask", ~KEPT),
        ("mask", KEPT),
        ("attention_mask", KEPT, "b,s,32", dataclasses.replace(LOWERED, judges_padding=True)),
    ],
    ids=["another axis", "additive", "another sequence", "unknown name", "read"],
)
def test_every_position_is_judged_where_padding_is_not_certain(arguments):
    assert not with_wrong_padding(*arguments).passed


def test_an_inverted_mask_does_not_hide_the_real_positions():
    expected, inputs = np.random.default_rng(0).standard_normal((3, 10, 32)), {"padding_mask": KEPT}
    criteria = profiled([expected], dims="b,s,32", masks=", bool[b,s] padding_mask")
    assert not criteria.compare(expected + KEPT[..., None], expected, "", "y", inputs).passed
