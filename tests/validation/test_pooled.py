"""A quantized sentence model is judged by its pooled embedding, and says so of its other outputs."""

import re

import numpy as np
import pytest
from helpers import cli, parse, run, snr

import export_model
from export_model.graph.files import serialize
from export_model.report import validation_wording
from export_model.validation.criteria import Criteria

TOKENS, POOLED = "last_hidden_state", "sentence_embedding"
INT8 = Criteria(min_psnr=35, min_snr=30, allowances_db={TOKENS: 10})


def with_noise(array, decibels):
    noise = np.random.default_rng(1).standard_normal(array.shape)
    return array + noise * 10 ** (-decibels / 20)


@pytest.mark.parametrize(
    ("output", "decibels", "passes"),
    [(TOKENS, 22, True), (TOKENS, 18, False), (POOLED, 22, False), (POOLED, 32, True)],
)
def test_only_the_named_output_has_lower_thresholds(output, decibels, passes):
    expected = np.random.default_rng(0).standard_normal((2, 9, 64))
    result = INT8.compare(with_noise(expected, decibels), expected, output=output)
    assert result.passed == passes == (INT8.error_ratio([result]) <= 1)


def test_sensitivity_weighs_each_output_against_its_own_threshold():
    expected = np.random.default_rng(0).standard_normal((2, 9, 64))
    for output, threshold in ((TOKENS, 20), (POOLED, 30)):
        (vector,) = INT8.metric.error_vectors(expected, output, {})(with_noise(expected, threshold))
        assert vector @ vector == pytest.approx(INT8.metric.limit, rel=0.15)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Two nearly equal products cancel in each token, so int8 gives it about 27 dB.

    The pooling takes the mean of another layer, and is far more accurate.
    """
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("pooled") / "source.onnx"
    first, change = rng.standard_normal((2, 128, 128), np.float32)
    model = parse(
        f"""(float[batch,sequence,128] x)
        => (float[batch,sequence,128] {TOKENS}, float[batch,128] {POOLED}) {{
            a = MatMul(x, first)  negated = Neg(x)  b = MatMul(negated, second)
            {TOKENS} = Add(a, b)
            {POOLED} = ReduceMean<keepdims=0>(a, axes)
        }}""",
        first=first,
        second=first + 0.22 * change,
        axes=[1],
    )
    path.write_bytes(serialize(model))
    return path, [{"x": x} for x in rng.standard_normal((9, 2, 48, 128), np.float32) + 0.1]


def quantize(source, folder, **options):
    path, samples = source
    report = export_model.optimize(path, folder, samples=samples, int8=True, **options)
    x = np.random.default_rng(5).standard_normal((2, 48, 128), np.float32)
    actual, expected = (run(file, {"x": x}) for file in (folder / "model.onnx", path))
    return report, dict(zip((TOKENS, POOLED), map(snr, actual, expected), strict=True))


def test_the_verdict_states_the_lower_threshold_and_validate_keeps_it(source, tmp_path):
    report, figures = quantize(source, tmp_path / "out")
    assert 24 < figures[TOKENS] < 30 < figures[POOLED]
    assert report.validation.snr >= report.min_snr == 30
    assert f"The thresholds for '{TOKENS}' are 6 dB lower" in " ".join(report.notes)
    for text in (validation_wording.verdict(report), cli("validate", tmp_path / "out").stdout):
        assert "Passed" in text
        lower = r"lowest PSNR \S+ dB, threshold 29 dB, and lowest SNR 2\S+ dB, threshold 24 dB"
        assert re.search(f"but in {TOKENS}, {lower}", " ".join(text.split()))
    for threshold in ({"min_snr": 20}, {"min_psnr": 20}):
        again = export_model.validate(tmp_path / "out", **threshold)
        assert not again.allowances_db and "but in" not in validation_wording.verdict(again)
        assert f"Your threshold holds for '{TOKENS}' too" in " ".join(again.notes)
    with pytest.raises(export_model.ValidationError, match=TOKENS):
        export_model.validate(tmp_path / "out", min_snr=30)


def test_the_users_threshold_holds_for_every_output(source, tmp_path):
    report, figures = quantize(source, tmp_path / "out", min_snr=30)
    assert min(figures.values()) > 30
    assert "but in" not in validation_wording.verdict(report)


def test_fp16_has_one_threshold(source, tmp_path):
    report = export_model.optimize(source[0], tmp_path / "out", fp16=True)
    assert not report.allowances_db
    assert not report.validation.with_allowance
