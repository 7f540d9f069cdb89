"""Layers inside If, Loop and Scan."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import assert_close, feeds, parse, run, snr
from small_layers import accuracy, calibrated, quantized

import export_model
from export_model.graph import query as q
from export_model.graph.builder import make_names_unique
from export_model.precision.quantization import config as configs
from export_model.precision.quantization.layers import find_layers
from export_model.precision.quantization.layers.reach import count_runs

RNG = np.random.default_rng(0)


def weight(*shape):
    return (RNG.standard_normal(shape) / shape[0] ** 0.5).astype("f")


def branches(other="w", width=256):
    """Both branches read `w`, unless the second is given a weight of its own."""
    return parse(
        f"""(float[n,{width}] x, bool[1] c) => (float[n,{width}] y) {{ y = If(c) <
            then_branch = t () => (float[n,{width}] p) {{ [first] p = MatMul(x, w) }},
            else_branch = e () => (float[n,{width}] r) {{
                a = Relu(x)  [second] r = MatMul(a, {other}) }}> }}""",
        **{name: weight(width, width) for name in dict.fromkeys(["w", other])},
    )


def loop(width=256):
    """Each turn but the first runs the layer."""
    state = f"float[n,{width}]"
    return parse(
        f"""({state} x, int64 turns) => ({state} y) {{ y = Loop(turns, "", x) <
            body = b (int64 i, bool go, {state} h) => (bool on, {state} out) {{
                on = Identity(go)  later = Cast<to=9>(i)  out = If(later) <
                then_branch = t () => ({state} p) {{ [layer] m = MatMul(h, w)  p = Tanh(m) }},
                else_branch = e () => ({state} r) {{ r = Identity(h) }}> }}> }}""",
        w=weight(width, width),
    )


def optimized(model, samples, folder, **options):
    ir.save(model, folder / "in.onnx")
    samples = [tuple(sample.values()) for sample in samples]
    options |= {"int8": True, "processor": "vnni"}
    export_model.optimize(folder / "in.onnx", folder / "out", samples=samples, **options)
    report = export_model.read_report(folder / "out")
    assert report.passed
    return folder / "out" / "model.onnx", report


def sample(**others):
    return {"x": RNG.standard_normal((128, 256), "f")} | {k: np.array(v) for k, v in others.items()}


def forms(report):
    return {layer.node: layer.form.split(",")[0] for layer in report.precision.layers}


def test_statistics_cover_each_turn_that_reaches_the_layer_and_no_other(tmp_path):
    model = loop(32)
    make_names_unique(model)
    (layer,), x = find_layers(model), RNG.standard_normal((5, 32), "f")
    samples = [{"x": x, "turns": np.array(turns)} for turns in (0, 1, 3)]
    assert count_runs(model, [layer], samples) == [{"layer": 0}, {"layer": 0}, {"layer": 2}]
    seen = np.vstack([x, np.tanh(x @ model.graph.initializers["w"].const_value.numpy())])
    found = calibrated(model, [layer], samples, tmp_path).store.statistics[layer]
    expected = seen.max(0), seen.min(0), seen.mean(0), np.square(seen).mean(0)
    assert_close(np.array(found), np.array(expected)[:, None], 1e-5)


@pytest.mark.parametrize(
    "config", [configs.OUTLIERS_PER_TOKEN, configs.WEIGHT_ONLY_INT8, configs.INT8_GROUPS]
)
def test_weights_that_two_branches_share_are_stored_once(tmp_path, config):
    model = branches(width=64)
    make_names_unique(model)
    layers, inputs = find_layers(model), feeds(model, n=40)
    samples = [inputs | {"c": np.array([side])} for side in (True, False)]
    converted = quantized(model, calibrated(model, layers, samples, tmp_path), layers, config)
    stored = [x for x in map(q.stored, q.all_values(converted)) if x and x.size >= 64 * 64]
    assert [tensor.dtype.bitwidth for tensor in stored] == [8]
    assert min(accuracy(converted, model, each) for each in samples) > 35


def test_a_layer_in_a_scan_is_quantized(tmp_path):
    model = parse(
        """(float[s,n,64] x) => (float[n,s,24] y) { y = Scan(x) <num_scan_inputs=1,
            scan_output_axes=[1], body = b (float[n,64] e) => (float[n,24] o) {
                o = MatMul(e, w) }> }""",
        w=(64, 24),
    )
    make_names_unique(model)
    layers, inputs = find_layers(model), feeds(model, n=8, s=5)
    backend = calibrated(model, layers, [inputs], tmp_path)
    converted = quantized(model, backend, layers, configs.PER_TOKEN)
    assert "MatMulInteger" in {node.op_type for node in converted.graph.all_nodes()}
    assert accuracy(converted, model, feeds(model, n=2, s=7)) > 35


def test_each_branch_is_measured_on_a_sample_that_takes_it(tmp_path):
    model = branches("v")
    samples = [sample(c=[side]) for side in (True, False)]
    path, report = optimized(model, samples, tmp_path)
    assert forms(report) == {"first": "int8", "second": "int8"}
    for layer, side in zip(report.precision.layers, (True, False), strict=True):
        inputs = sample(c=[side])
        assert layer.snr == pytest.approx(snr(run(path, inputs)[0], run(model, inputs)[0]), abs=4)
    assert not any("branch" in note for note in report.notes)


@pytest.mark.parametrize(
    ("other", "expected", "size", "least"),
    [("v", ["int8", "fp32"], 0.66, 120), ("w", ["fp32", "fp32"], 0.52, 85)],
)
def test_a_branch_that_no_sample_takes_stays_accurate(tmp_path, other, expected, size, least):
    model = branches(other)
    path, report = optimized(model, [sample(c=[True])], tmp_path)
    assert list(forms(report).values()) == expected
    assert report.after.weight_bytes < size * report.before.weight_bytes
    inputs = sample(c=[False])
    assert snr(run(path, inputs)[0], run(model, inputs)[0]) > least
    assert any("several samples for each branch" in note for note in report.notes)
    assert not any("--min-snr" in note for note in report.notes)


def test_a_branch_that_no_held_out_sample_takes_stays_in_fp32(tmp_path):
    """The third sample is held out. Calibration and tuning both have the second branch."""
    samples = [sample(c=[side]) for side in (False, False, True, True)]
    _, report = optimized(branches("v"), samples, tmp_path)
    assert forms(report) == {"first": "int8", "second": "fp32"}
    assert any("several samples for each branch" in note for note in report.notes)


def test_the_error_of_a_loop_is_that_of_all_its_turns(tmp_path):
    model = loop()
    path, report = optimized(model, [sample(turns=5)], tmp_path, min_snr=25)
    inputs, (layer,) = sample(turns=5), report.precision.layers
    assert forms(report) == {"layer": "int8"} and report.precision.int8_share > 0.5
    assert layer.snr == pytest.approx(snr(run(path, inputs)[0], run(model, inputs)[0]), abs=4)
    assert not any("Only" in note for note in report.notes)


@pytest.mark.slow
def test_a_branch_that_gives_only_a_label_is_judged_by_it(tmp_path):
    model = parse(
        """(float[n,256] x, bool[1] c) => (int64[n,1] y) { y = If(c) <
            then_branch = t () => (int64[n,1] p) { a = MatMul(x, w)  p = ArgMax<axis=1>(a) },
            else_branch = e () => (int64[n,1] r) { r = ArgMax<axis=1>(x) }> }""",
        w=weight(256, 256),
    )
    path, report = optimized(model, [sample(c=[True])], tmp_path)
    inputs = sample(c=[True])
    assert (run(path, inputs)[0] == run(model, inputs)[0]).mean() > 0.9
    assert report.after.weight_bytes < 0.55 * report.before.weight_bytes


@pytest.mark.slow
def test_openvino_gets_smaller_weights_in_branches(tmp_path):
    pytest.importorskip("openvino")
    samples = [sample(c=[side]) for side in (True, False)]
    _, report = optimized(branches(), samples, tmp_path, optimize_for="openvino")
    assert report.precision.shortfall == {"no kernel": 1}
    assert report.after.weight_bytes < 0.4 * report.before.weight_bytes
