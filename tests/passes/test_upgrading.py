"""Each op that has changed since opset 7 gives, after the upgrade, what onnxruntime gave before."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from foreign_graphs import assert_same, graph, noise, optimized
from helpers import ops, run

from export_model.passes.normalizing import normalize

SCAN = """Scan<num_scan_inputs=1, directions=[1], body = b (float[6] s, float[6] v) => (float[6] t, float[6] u) {
    t = Add(s, v) u = Clip<min=0.0>(t) }>"""
CASES = [
    (4, "y = Reshape<shape=[0,-1]>(x)"),
    (7, "y = BatchNormalization<spatial=0>(x, each, each, each, each)"),
    (8, "y = BatchNormalization<spatial=1>(x, three, three, three, three)"),
    (9, "y, m, v, a, b = BatchNormalization(x, three, three, three, three)"),
    (7, 'y = Upsample<scales=[1.0,1.0,1.5,2.0], mode="linear">(x)'),
    (9, "y = Upsample(x, up)"),
    (8, "y = MeanVarianceNormalization(x)"),
    (8, "y = MeanVarianceNormalization<across_channels=1, normalize_variance=0>(x)"),
    (8, f'r = Reshape(x, rows) end, y = {SCAN}("", start, r)'),
    (8, f"r = Reshape(x, rows) end, y = {SCAN}(lengths, start, r)"),
    (8, f"r = Reshape(x, rows) y, all = {SCAN}(lengths, start, r)"),
    (9, "y = Slice<starts=[1,-3], ends=[3,100], axes=[1,3]>(x)"),
    (9, "y, at = TopK<k=2, axis=2>(x)"),
    (9, "y = Affine<alpha=2.0, beta=0.5>(x)"),
    (9, "y = ImageScaler<scale=2.0, bias=[1.0,2.0,3.0]>(x)"),
    (9, "y = Scale<scale=3.0>(x)"),
    (9, "y = Crop<border=[1,2,0,1]>(x)"),
    (9, "y = Crop<border=[1,2,0,0], scale=[2,3]>(x)"),
    (9, "y = DynamicSlice(x, one, two, one)"),
    (9, "y = ParametricSoftplus<alpha=2.0, beta=0.5>(x)"),
    (9, "y = ScaledTanh<alpha=2.0, beta=0.5>(x)"),
    (9, "y = ThresholdedRelu<alpha=0.5>(x)"),
    (9, "a, mask = Dropout(x) y = Add(a, mask)"),
    (10, "a, mask = Dropout<ratio=0.3>(x) y = Neg(a)"),
    (10, "y = Resize(x, up)"),
    (10, "y = Resize(x, mixed)"),
    (10, 'y = Resize<mode="linear">(x, mixed)'),
    (10, "y = Clip<max=0.5>(x)"),
    (10, "d = Cast<to=11>(x) p = Pad<pads=[0,0,1,0,0,0,2,1], value=1.5>(d) y = Cast<to=1>(p)"),
    (10, "f = Flatten<axis=0>(x) y = Scatter<axis=1>(f, places, news)"),
    (
        11,
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, none, mixed)',
    ),
    (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, mixed)'),
    (11, "y = Resize(x, none, none, sizes)"),
    (12, "y = Softmax(x)"),
    (12, "y = Hardmax<axis=2>(x)"),
    (12, "y = LogSoftmax<axis=-1>(x)"),
    (12, "a, y = Split<axis=1, split=[1,2]>(x)"),
    (12, "a = ReduceSum<axes=[1]>(x) b = Squeeze<axes=[1]>(a) y = Unsqueeze<axes=[0,4]>(b)"),
    (13, "a, y = Split<axis=3>(x)"),
    (14, "y = LayerNormalization<axis=-1>(x, six, six)"),
    (14, "y = SimplifiedLayerNormalization<axis=-1>(x, six)"),
    (15, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, one)"),
    (17, "a = ReduceMax<axes=[2], keepdims=0>(x) b = ReduceMean(x) y = Add(a, b)"),
    (17, "c = Unsqueeze(x, last) y = DFT(c)"),
    (19, 'g = Reshape(x, grid) y = GridSample<mode="bicubic">(x, g)'),
]
WEIGHTS = {
    **{"each": 1 + noise(3, 5, 6) ** 2, "three": np.float32([1, 2, 3]), "six": (6,)},
    **{"up": np.float32([1, 1, 1.5, 2.4]), "mixed": np.float32([1, 1, 0.7, 1.5])},
    **{"rows": [2, 15, 6], "start": (2, 6), "lengths": [15, 4], "one": [1], "two": [2]},
    **{"places": [[3, 7]], "news": (1, 2), "none": np.float32([]), "sizes": [2, 3, 7, 4]},
    **{"boxes": np.float32([[1, 1, 4, 3]]), "last": [-1], "grid": [2, 5, 9, 2]},
}


@pytest.mark.parametrize(("opset", "body"), CASES)
def test_an_old_op_keeps_its_values(opset, body):
    old = graph(f"(float[2,3,5,6] x) => (float[] y) {{ {body} }}", opset, **WEIGHTS)
    inputs = {"x": noise(2, 3, 5, 6)}
    expected, model = run(ir.from_proto(old), inputs), ir.from_proto(old)
    normalize(model)
    assert model.opset_imports[""] == 20
    assert_same(run(model, inputs), expected, 110)
    if "Simplified" not in body:
        model.graph.outputs[0].shape = ir.Shape(expected[0].shape)
        onnx.checker.check_model(ir.to_proto(model))


def test_an_upgrade_leaves_no_needless_ops(tmp_path):
    text = "(float[b,n,4] x) => (float[b,n,4] y) { a = Clip<min=0.0>(x) y = Softmax<axis=2>(a) }"
    optimized(graph(text, 9), tmp_path, {"x": noise(2, 3, 4)})
    assert ops(ir.load(tmp_path / "out" / "model.onnx")) == ["Clip", "Softmax"]


def test_a_resize_mode_that_the_standard_dropped(tmp_path):
    text = """(float[b,2,h,w] x) => (float[b,2,?,?] y) { y = Resize<nearest_mode="floor",
        coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, up) }"""
    feeds = [{"x": noise(1, 2, 4, 4)}, {"x": noise(2, 2, 5, 7)}]
    optimized(graph(text, 11, **WEIGHTS), tmp_path, *feeds)


def test_an_op_that_onnxruntime_never_ran_is_upgraded_too():
    text = "(float[2,3] x) => (float[2,3] y) { y = Add<broadcast=1>(x, three) }"
    model = ir.from_proto(graph(text, 6, **WEIGHTS))
    normalize(model)
    assert_same(run(model, {"x": noise(2, 3)}), [noise(2, 3) + WEIGHTS["three"]], 110)
