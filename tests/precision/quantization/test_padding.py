"""Rows that a mask hides count neither in calibration nor in sensitivity."""

import numpy as np
import pytest
from helpers import parse
from small_layers import calibrated, integer_configs

from export_model.execution.reference_cpu import evaluate
from export_model.folder.caches import Cache
from export_model.graph.builder import make_names_unique
from export_model.precision.quantization.layers import find_layers
from export_model.precision.quantization.observers import with_observers
from export_model.precision.quantization.sensitivity.sweeps import SensitivityAnalysis
from export_model.precision.search import SearchContext
from export_model.targets.lookup import target_named
from export_model.validation.criteria import Criteria

IS_REAL = np.arange(12) < np.array([[12], [5], [8]])


def masked(mask="attention_mask", axes="n,s", end="(float[n,s,24] y) { y = MatMul(x, w) }"):
    model = parse(f"(float[{axes},64] x, int64[n,s] {mask}) => {end}", w=(64, 24))
    make_names_unique(model)
    return model, find_layers(model, {}, is_decoder=False)


def sample(padding, mask=IS_REAL):
    x = np.random.default_rng(0).standard_normal((3, 12, 64), np.float32)
    x[~IS_REAL] *= padding
    return {"x": x, "attention_mask": mask.astype(np.int64)}


def observed(model, layers, inputs, judges_padding=False):
    """The first layer's statistics, and the rows of its Hessian."""
    graph = with_observers(model, layers, layers, judges_padding)
    (outputs,) = evaluate(graph.model, [graph.padding.inputs(inputs)])
    return outputs[graph.statistics[layers[0]][0]], outputs[graph.rows[layers[0]][0]]


def test_statistics_and_hessians_have_only_the_real_tokens():
    inputs = sample(padding=1000)
    statistics, rows = observed(*masked(), inputs)
    real = inputs["x"][IS_REAL]
    np.testing.assert_array_equal(rows, real)
    expected = [real.max(0), real.min(0), real.mean(0), (real**2).mean(0)]
    np.testing.assert_allclose(statistics, expected, atol=1e-5)


def test_a_padding_mask_applies_to_a_sequence_that_comes_first():
    x = np.ascontiguousarray(sample(padding=1000)["x"].swapaxes(0, 1))
    graph = masked("src_key_padding_mask", "s,n", "(float[s,n,24] y) { y = MatMul(x, w) }")
    _, rows = observed(*graph, {"x": x, "src_key_padding_mask": (~IS_REAL).astype(np.int64)})
    np.testing.assert_array_equal(rows, x[IS_REAL.T])


def test_all_rows_count_if_padding_is_read_or_the_mask_is_not_understood():
    assert len(observed(*masked(), sample(1000), judges_padding=True)[1]) == IS_REAL.size
    assert len(observed(*masked(), sample(1000, ~IS_REAL))[1]) == IS_REAL.size


@pytest.mark.parametrize(
    "end",
    [
        "(float[n,s,24] y) { y = MatMul(x, w) }",
        "(int64[n,s,1] y) { scores = MatMul(x, w)  y = ArgMax<axis=2>(scores) }",
    ],
)
def test_sensitivity_does_not_depend_on_the_padding(tmp_path, end):
    model, layers = masked(end=end)
    configs = {layers[0]: [config for config in integer_configs(layers[0]) if config.per_token]}
    assert len(configs[layers[0]]) > 1

    def errors(inputs):
        backend, criteria = calibrated(model, layers, [inputs], tmp_path), Criteria(35, 30)
        context = SearchContext(model, target_named("cpu"), tmp_path, {}, criteria)
        metric = criteria.for_outputs(model, []).metric
        analysis = SensitivityAnalysis(context, backend, metric, Cache(is_enabled=False))
        return np.array(list(analysis.measure(configs, [(inputs, 1)]).values()))

    quiet, loud = errors(sample(1)), errors(sample(np.arange(64, dtype=np.float32) ** 2))
    assert quiet.min() > 0
    np.testing.assert_allclose(loud, quiet, rtol=1e-3)
