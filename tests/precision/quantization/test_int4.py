"""Weights in blocks, their rounding, and tables that are tied to a product."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import feeds, ops, parse, run, snr
from test_int8_forms import PRODUCTS, stored_bytes

from export_model.graph.builder import make_names_unique
from export_model.precision.quantization import config, hessians
from export_model.precision.quantization.allocation import climb, climb_past_long_steps
from export_model.precision.quantization.conversion import ConvertToIntegers, IntegerPlan
from export_model.precision.quantization.gptq import Compensator
from export_model.precision.quantization.layers import find_layers
from export_model.precision.quantization.observers import gather_statistics
from export_model.precision.quantization.weights import WeightStore

TIED = """(int64[n,s] ids, float[n,s,64] x) => (float[n,s,64] rows, float[n,s,640] y) {
    rows = Gather(w, ids)  t = Transpose<perm=[1,0]>(w)  y = MatMul(x, t) }"""


def converted(model, form, folder, sample, compensated=False):
    make_names_unique(model)
    layers = find_layers(model, tying=True)
    folder.mkdir(exist_ok=True)
    store = WeightStore(folder, gather_statistics(model, layers, [sample]))
    for layer, found in hessians.input_moments(model, layers if compensated else [], [sample]):
        seen = store.as_the_product_sees(layer, form, found)
        store.round_with(layer, form, Compensator(seen).rounded)
    copy = model.clone()
    ConvertToIntegers(IntegerPlan(store=store, forms=dict.fromkeys(layers, form)))(copy)
    ir.external_data.load_to_model(copy)
    onnx.checker.check_model(ir.to_proto(copy), full_check=True)
    return copy


@pytest.mark.parametrize(
    ("form", "floor"),
    [(config.BLOCKS_OF_4, 19), (config.ROTATED_BLOCKS_OF_4, 19), (config.BLOCKS_OF_8, 38)],
)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_in_blocks_keeps_its_values(tmp_path, name, form, floor):
    model = parse(PRODUCTS[name][0], **PRODUCTS[name][1])
    small = converted(model, form, tmp_path, feeds(model, n=64), compensated=form.bits == 4)
    assert ops(small).count("MatMulNBits") == 1
    inputs = feeds(model, n=5, h=7, s=9)
    assert snr(run(small, inputs)[0], run(model, inputs)[0]) > floor
    assert run(small, feeds(model, n=0))[0].shape == (0, *run(model, feeds(model))[0].shape[1:])


def test_compensation_wins_on_other_inputs_that_go_together_alike(tmp_path):
    rng = np.random.default_rng(2)
    mixing = rng.standard_normal((128, 128)) * 0.9 ** np.arange(128)[:, None]
    seen, other = ({"x": np.float32(x @ mixing)} for x in rng.standard_normal((2, 1000, 128)))
    model = parse("(float[n,128] x) => (float[n,48] y) { y = MatMul(x, w) }", w=(128, 48))
    nearest, compensated = (
        snr(*(run(x, other)[0] for x in (small, model)))
        for use in (False, True)
        for small in [converted(model, config.BLOCKS_OF_4, tmp_path / str(use), seen, use)]
    )
    assert compensated > nearest + 4


def test_silent_inputs_and_blocks_of_zeros_stay_finite(tmp_path):
    weights = np.random.default_rng(0).standard_normal((64, 24), np.float32)
    weights[:32], weights[:, 3] = 0, 1e-12
    model = parse("(float[n,64] x) => (float[n,24] y) { y = MatMul(x, w) }", w=weights)
    small = converted(model, config.BLOCKS_OF_4, tmp_path, {"x": np.zeros((4, 64), "f")}, True)
    assert snr(run(small, feeds(model))[0], run(model, feeds(model))[0]) > 18


@pytest.mark.parametrize(
    "form", [config.BLOCKS_OF_4, config.ROTATED_BLOCKS_OF_4], ids=lambda x: x.name
)
@pytest.mark.parametrize(("every", "others"), [(1e-4, 1), (1, 1e-4), (0.03, 1), (1, 0.03), (1, 0)])
def test_channels_that_were_silent_in_calibration_may_wake(tmp_path, form, every, others):
    model = parse("(float[n,128] x) => (float[n,48] y) { y = MatMul(x, w) }", w=(128, 48))
    seen, new = np.random.default_rng(0).standard_normal((2, 64, 128), np.float32)
    seen *= np.where(np.arange(128) % 4, others, every)
    small = converted(model, form, tmp_path, {"x": seen}, compensated=True)
    assert snr(*(run(x, {"x": new})[0] for x in (small, model))) > 18


def test_several_small_steps_are_offered_before_one_that_would_overshoot():
    costs = [[10, 14], *[[1, 1.3]] * 5]
    errors = [np.array([[x], [0.0]]) for x in (50, 3, 3, 3, 3, 3)]
    assert climb(costs, errors)[1].choices == (1, 0, 0, 0, 0, 0)
    noises = [rung.noise for rung in climb_past_long_steps(costs, errors)]
    assert noises == [65, 62, 59, 56, 53, 50, 15, 12, 9, 6, 3, 0]


def test_moments_are_the_same_however_many_runs_they_take(monkeypatch):
    text = "(float[n,32] x) => (float[n,32] y) { h = MatMul(x, v)  y = MatMul(h, w) }"
    model = parse(text, v=(32, 32), w=(32, 32))
    make_names_unique(model)
    x = feeds(model, n=10)["x"]
    h = x @ model.graph.initializers["v"].const_value.numpy()
    for room in (1 << 20, 5000):
        monkeypatch.setattr(hessians, "_MOST_BYTES", room)
        found = hessians.input_moments(model, find_layers(model), [{"x": x[:4]}, {"x": x[4:]}])
        assert all(snr(m, e.T @ e) > 100 for (_, m), e in zip(found, (x, h), strict=True))


@pytest.mark.parametrize(
    "form",
    [
        *(config.ROTATED_BLOCKS_OF_4, config.BLOCKS_OF_8, config.BY_ROW, config.ROTATED_BY_ROW),
        *(config.STORED_IN_8, config.STORED_IN_12),
    ],
    ids=lambda form: form.name,
)
def test_a_tied_table_is_stored_once_and_serves_both(tmp_path, form):
    table = np.random.default_rng(3).standard_normal((640, 64), np.float32)
    model = parse(TIED, w=table * np.linspace(0.5, 2, 64, dtype="f"))
    inputs = feeds(model, n=4, s=6) | {"ids": np.arange(24).reshape(4, 6) * 27}
    small = converted(model, form, tmp_path, inputs)
    assert stored_bytes(small) < 1.5 * table.size * (form.bits + form.blocks) / 8
    found = map(snr, run(small, inputs), run(model, inputs))
    assert min(found) > (19 if form.bits == 4 else 34)
