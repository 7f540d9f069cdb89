"""Our own shapes never break a file, and never cost it sizes at which it is right."""

import numpy as np
import pytest
from foreign_graphs import declare, graph, noise, optimized
from onnx_shape_inference import registry

from export_model.graph.inference import shape_rules


def test_a_feature_pyramid_keeps_the_sizes_at_which_it_broadcasts(tmp_path):
    text = """(float[b,4,h,w] x) => (float[b,4,?,?] y) {
        half = Conv<pads=[1,1,1,1], strides=[2,2]>(x, k)
        quarter = Conv<pads=[1,1,1,1], strides=[2,2]>(half, k)
        up = Resize(quarter, , twice) side = Conv(half, j) mean = GlobalAveragePool(side)
        gated = Mul(side, mean) own = Add(side, gated) both = Add(own, up) y = Conv(both, j) }"""
    model = graph(text, k=(4, 4, 3, 3), j=(4, 4, 1, 1), twice=np.float32([1, 1, 2, 2]))
    declare(model.graph.input[0], "p2o.Dim.0", 4, "p2o.Dim.1", "p2o.Dim.2")
    feeds = ({"x": noise(*shape)} for shape in ((1, 4, 16, 32), (2, 4, 1, 1), (1, 4, 2, 8)))
    assert not optimized(model, tmp_path, *feeds).axis_rules


@pytest.mark.parametrize(
    "joined", ["Add(x, z)", "Where(yes, x, z)", "Expand(x, other)", "MatMul(x, z)"]
)
def test_either_of_two_dynamic_axes_may_be_the_one_that_is_broadcast(tmp_path, joined):
    text = f"""(float[a,2,2] x, float[b,2,2] z) => (float[?,2,2] y) {{
        other = Shape(z) both = {joined} size = Shape(both) wide = Expand(x, size) y = Neg(wide) }}"""
    feeds = ({"x": noise(a, 2, 2), "z": noise(b, 2, 2)} for a, b in ((3, 3), (1, 4), (4, 1)))
    optimized(graph(text, yes=np.array(True)), tmp_path, *feeds)


def test_a_squeeze_without_axes_has_no_fixed_rank(tmp_path):
    text = """(float[n,1,3] x) => (float[] y) {
        a = Squeeze(x) size = Shape(a) rank = Size(size) r = Cast<to=1>(rank) y = Mul(a, r) }"""
    optimized(graph(text), tmp_path, {"x": noise(2, 1, 3)}, {"x": noise(1, 1, 3)})


def test_a_formula_on_an_input_is_not_believed(tmp_path):
    text = """(float[n] x, float[m] mask) => (float[] y) {
        longer = Pad(x, pads) size = Shape(longer) y = Slice(mask, zero, size) }"""
    model = graph(text, pads=[0, 1], zero=[0])
    declare(model.graph.input[1], "n + 1")
    report = optimized(model, tmp_path, {"x": noise(3), "mask": noise(4)})
    assert "Slice" in report.after.ops


def test_sizes_that_are_cast_to_float_divide_as_floats(tmp_path):
    """So an old exporter computed the scales of a Resize."""
    text = """(float[1,1,4,6] x) => (float[] y) {
        size = Shape(x) from = Cast<to=1>(size) to = Cast<to=1>(wanted) scales = Div(to, from)
        y = Upsample(x, scales) }"""
    optimized(graph(text, 9, wanted=[1, 1, 6, 15]), tmp_path, {"x": noise(1, 1, 4, 6)})


def fails(context, node):
    raise IndexError("a fault in the rule")


def keeps_the_shape(context, node):
    context.set_shape_and_dtype(node.outputs[0], node.inputs[0].shape, node.inputs[0].dtype)


@pytest.mark.parametrize("rule", [fails, keeps_the_shape])
def test_a_faulty_rule_costs_only_a_note(tmp_path, monkeypatch, rule):
    def get(domain, op_type, version, usual=registry.get):
        found = usual(domain, op_type, version)
        return (lambda *args: shape_rules._attempt(rule, *args)) if op_type == "Tile" else found

    monkeypatch.setattr(registry, "get", get)
    text = """(float[n,3] x) => (float[] y) {
        a = Tile(x, times) size = Shape(a) sizes = Cast<to=1>(size) y = Mul(a, sizes) }"""
    model = graph(text.replace("[n,3]", "[n,1]"), times=[1, 2])
    report = optimized(model, tmp_path, {"x": noise(3, 1)}, {"x": noise(5, 1)})
    assert any("shapes after Tile" in note for note in report.notes)
