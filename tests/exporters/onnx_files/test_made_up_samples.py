"""The samples that we guess, or derive from the user's, must suit the file."""

import numpy as np
import pytest
from foreign_graphs import graph, noise, optimized

MEAN, STD = np.float32([0, 50, 5e4, 0, 2000]), np.float32([1, 100, 1e4, 0.01, 1])


def listed(numbers):
    return str([float(x) for x in numbers])


@pytest.mark.parametrize(("scheme", "db"), [({"fp16": True}, 40), ({"int8": True}, 28)])
def test_guessed_features_are_on_the_scale_of_scikit_learns_scaler(tmp_path, scheme, db):
    text = f"""(float[b,5] x) => (float[b,8] y) {{
        i = ai.onnx.ml.Imputer<imputed_value_floats={listed(MEAN)}, replaced_value_float=-1.0>(x)
        s = ai.onnx.ml.Scaler<offset={listed(MEAN)}, scale={listed(1 / STD)}>(i)
        h = MatMul(s, w) r = Tanh(h) y = MatMul(r, v) }}"""
    real = {"x": MEAN + STD * noise(50, 5)}
    report = optimized(
        graph(text, w=(5, 64), v=(64, 8)), tmp_path, real, samples=0, db=db, **scheme
    )
    assert not any("could not infer" in note for note in report.notes)


def test_a_file_that_normalizes_its_own_pixels_takes_a_bright_image(tmp_path):
    text = """(float[b,3,32,32] x) => (float[b,16,28,28] y) {
        s = Sub(x, mean) d = Div(s, std) c = Conv(d, w) r = Relu(c) e = Conv(r, v) y = Tanh(e) }"""
    weights = {"w": noise(64, 3, 3, 3) / 5, "v": noise(16, 64, 3, 3) / 24}
    model = graph(text, mean=np.float32(120), std=np.float32(58), **weights)
    bright = {"x": (200 + 20 * noise(1, 3, 32, 32)).clip(100, 255)}
    optimized(model, tmp_path, bright, samples=0, db=35, int8=True)


def test_int8_searches_on_no_sample_whose_lengths_exceed_its_sequence(tmp_path):
    text = """(float[t,b,16] x, int32[b] lengths) => (float[t,1,b,16] y) {
        y = LSTM<hidden_size=16>(x, w, r, bias, lengths) }"""
    model = graph(text, w=noise(1, 64, 16) / 4, r=noise(1, 64, 16, seed=1) / 4, bias=(1, 128))
    feeds = [{"x": noise(t, 2, 16), "lengths": np.int32([t, 2])} for t in (5, 7, 8, 20)]
    optimized(model, tmp_path, *feeds, samples=3, db=28, int8=True)


def test_a_file_that_squeezes_away_a_batch_of_1_gets_a_larger_one(tmp_path):
    text = "(float[b,1,5] x) => (float[b,5] y) { s = Squeeze(x) y = Softmax<axis=1>(s) }"
    optimized(graph(text), tmp_path, {"x": noise(3, 1, 5)}, samples=0)
