"""Per-group weights, GPTQ, and embeddings that are tied to a linear layer."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import feeds, ops, parse, run, snr
from small_layers import (
    LINEAR_LAYERS,
    calibrated,
    quantized,
    stored_bytes,
)

from export_model.graph.builder import make_names_unique
from export_model.precision.quantization import config as configs
from export_model.precision.quantization import gptq
from export_model.precision.quantization.allocation import (
    pareto_front,
    pareto_front_with_small_steps,
)
from export_model.precision.quantization.config import WEIGHT_ONLY_INT8, QuantizationConfig
from export_model.precision.quantization.layers import find_layers

TIED = """(int64[n,s] ids, float[n,s,64] x) => (float[n,s,64] rows, float[n,s,640] y) {
    rows = Gather(w, ids)  t = Transpose<perm=[1,0]>(w)  y = MatMul(x, t) }"""


def converted(model, config, folder, sample, with_gptq=False):
    make_names_unique(model)
    layers = find_layers(model, is_decoder=True)
    backend = calibrated(model, layers, [sample], folder, [config] * with_gptq)
    copy = quantized(model, backend, layers, config)
    onnx.checker.check_model(ir.to_proto(copy), full_check=True)
    return copy


@pytest.mark.parametrize(
    ("config", "threshold"),
    [(configs.INT4_GROUPS, 19), (configs.INT4_GROUPS_HADAMARD, 19), (configs.INT8_GROUPS, 38)],
)
@pytest.mark.parametrize("name", LINEAR_LAYERS)
def test_a_per_group_layer_keeps_its_values(tmp_path, name, config, threshold):
    model = parse(LINEAR_LAYERS[name][0], **LINEAR_LAYERS[name][1])
    small = converted(model, config, tmp_path, feeds(model, n=64), with_gptq=config.bits == 4)
    assert ops(small).count("MatMulNBits") == 1
    inputs = feeds(model, n=5, h=7, s=9)
    assert snr(run(small, inputs)[0], run(model, inputs)[0]) > threshold
    assert run(small, feeds(model, n=0))[0].shape == (0, *run(model, feeds(model))[0].shape[1:])


def test_gptq_wins_on_other_inputs_with_the_same_correlations(tmp_path):
    rng = np.random.default_rng(2)
    mixing = rng.standard_normal((128, 128)) * 0.9 ** np.arange(128)[:, None]
    seen, other = ({"x": np.float32(x @ mixing)} for x in rng.standard_normal((2, 1000, 128)))
    model = parse("(float[n,128] x) => (float[n,48] y) { y = MatMul(x, w) }", w=(128, 48))
    nearest, with_gptq = (
        snr(*(run(x, other)[0] for x in (small, model)))
        for use in (False, True)
        for small in [converted(model, configs.INT4_GROUPS, tmp_path, seen, use)]
    )
    assert with_gptq > nearest + 4


def test_inactive_inputs_and_groups_of_zeros_stay_finite(tmp_path):
    weights = np.random.default_rng(0).standard_normal((64, 24), np.float32)
    weights[:32], weights[:, 3] = 0, 1e-12
    model = parse("(float[n,64] x) => (float[n,24] y) { y = MatMul(x, w) }", w=weights)
    small = converted(model, configs.INT4_GROUPS, tmp_path, {"x": np.zeros((4, 64), "f")}, True)
    assert snr(run(small, feeds(model))[0], run(model, feeds(model))[0]) > 18


@pytest.mark.parametrize(
    "config", [configs.INT4_GROUPS, configs.INT4_GROUPS_HADAMARD], ids=lambda x: x.name
)
@pytest.mark.parametrize(("every", "others"), [(1e-4, 1), (1, 1e-4), (0.03, 1), (1, 0.03), (1, 0)])
def test_channels_that_were_inactive_in_calibration_stay_accurate(tmp_path, config, every, others):
    model = parse("(float[n,128] x) => (float[n,48] y) { y = MatMul(x, w) }", w=(128, 48))
    seen, new = np.random.default_rng(0).standard_normal((2, 64, 128), np.float32)
    seen *= np.where(np.arange(128) % 4, others, every)
    small = converted(model, config, tmp_path, {"x": seen}, with_gptq=True)
    assert snr(*(run(x, {"x": new})[0] for x in (small, model))) > 18


def test_several_small_steps_are_offered_before_one_that_would_overshoot():
    costs = [[10, 14], *[[1, 1.3]] * 5]
    errors = [np.array([[x], [0.0]]) for x in (50, 3, 3, 3, 3, 3)]
    assert pareto_front(costs, errors)[1].choices == (1, 0, 0, 0, 0, 0)
    totals = [point.error for point in pareto_front_with_small_steps(costs, errors)]
    assert totals == [65, 62, 59, 56, 53, 50, 15, 12, 9, 6, 3, 0]


def test_gptq_equals_the_papers_algorithm():
    """The oracle updates the later columns through the inverse Hessian, in float64."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 288)) @ (np.eye(288) + 0.1 * rng.standard_normal((288, 288)))
    hessian, weights = x.T @ x, rng.standard_normal((288, 40), np.float32)
    values, scales = gptq.gptq_per_group(hessian.astype("f"))(weights, 4)
    diagonal = hessian.diagonal()
    order = np.lexsort((-diagonal, -diagonal.reshape(-1, 32).sum(1).repeat(32)))
    damped = hessian + np.diag(
        gptq._DAMPING * diagonal + gptq._MEDIAN_DAMPING * np.median(diagonal)
    )
    upper = np.linalg.cholesky(np.linalg.inv(damped[order][:, order]), upper=True)
    rest, expected = weights[order].astype(float), np.empty_like(values)
    for step, index in enumerate(order):
        expected[index] = np.rint(rest[step] / scales[index // 32]).clip(-8, 7)
        error = (rest[step] - expected[index] * scales[index // 32]) / upper[step, step]
        rest[step:] -= np.outer(upper[step, step:], error)
    assert (values == expected).all(0).mean() > 0.9  # a tie that goes the other way changes a row


@pytest.mark.parametrize(
    "config",
    [
        *(
            configs.INT4_GROUPS_HADAMARD,
            configs.INT8_GROUPS,
            configs.PER_TOKEN,
            configs.HADAMARD_PER_TOKEN,
        ),
        *(WEIGHT_ONLY_INT8, QuantizationConfig(12)),
    ],
    ids=lambda config: config.name,
)
def test_a_tied_table_is_stored_once_and_serves_both(tmp_path, config):
    table = np.random.default_rng(3).standard_normal((640, 64), np.float32)
    model = parse(TIED, w=table * np.linspace(0.5, 2, 64, dtype="f"))
    inputs = feeds(model, n=4, s=6) | {"ids": np.arange(24).reshape(4, 6) * 27}
    small = converted(model, config, tmp_path, inputs)
    assert stored_bytes(small) < 1.5 * table.size * config.bits_with_scales / 8
    found = map(snr, run(small, inputs), run(model, inputs))
    assert min(found) > (19 if config.bits == 4 else 34)
