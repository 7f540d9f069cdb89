"""Strings, sequences, maps, optionals and sparse weights."""

import numpy as np
import onnx
import pytest
from foreign_graphs import graph, noise, optimized
from helpers import cli, export_json

import export_model
from export_model.passes.workarounds import AvoidRuntimeFaults

CLASSIFIER = """(float[b,4] x) => (string[b] label, seq(map(string, float)) chances) {
    h = MatMul(x, w) same = Relu(h)
    label, p = ai.onnx.ml.LinearClassifier<classlabels_strings=["no", "sí"], intercepts=[0.0, 0.1],
        coefficients=[1.0, -1.0, 0.5, -1.0, 1.0, 0.2], post_transform="SOFTMAX">(same)
    chances = ai.onnx.ml.ZipMap<classlabels_strings=["no", "sí"]>(p) }"""
TWO_SCALES = """(float[n] x) => (seq(float[]) y) {
    large = Mul(x, million) same = Relu(x) small = Concat<axis=0>(same, x)
    y = SequenceConstruct(large, small) }"""
ROWS = [{"x": noise(6, 4)}, {"x": noise(1, 4)}]


@pytest.mark.parametrize(("scheme", "db"), [({}, 90), ({"fp16": True}, 40), ({"int8": True}, 25)])
def test_a_classifiers_strings_and_maps_are_validated(tmp_path, scheme, db):
    report = optimized(graph(CLASSIFIER, w=(4, 3)), tmp_path, *ROWS, db=db, **scheme)
    compared = {each.output for each in report.validation.checks[0].comparisons}
    assert compared == {"label", "chances", "chances (keys)"}
    assert report.outputs[1].signature == "seq(map(object, float32))"
    assert onnx.load(tmp_path / "out" / "model.onnx").graph.output[1].type.HasField("sequence_type")
    assert export_model.validate(tmp_path / "out").passed


def test_the_commands_take_a_file_with_maps(tmp_path):
    optimized(graph(CLASSIFIER, w=(4, 3)), tmp_path, *ROWS, samples=0)
    np.savez(tmp_path / "in.npz", **ROWS[0])
    data = ("--inputs", tmp_path / "in.npz")
    export_json("run", tmp_path / "out", *data, "-o", tmp_path / "result.npz")
    assert np.load(tmp_path / "result.npz")["chances (keys)"].tolist() == [["no", "sí"]] * 6
    assert cli("inspect", tmp_path / "theirs.onnx").exit_code == 0
    export_json("validate", tmp_path / "out", *data, "--model", tmp_path / "theirs.onnx")


@pytest.mark.parametrize("text", [CLASSIFIER, TWO_SCALES])
def test_a_wrong_map_or_item_fails(tmp_path, monkeypatch, text):
    def rewrite(self, node):
        is_hit = node.op_type == "Relu"
        node.op_type = "Tanh" if is_hit else node.op_type
        return is_hit

    monkeypatch.setattr(AvoidRuntimeFaults, "rewrite", rewrite)
    model, x = graph(text, w=(4, 3), million=np.float32(1e9)), noise(1, 4)
    with pytest.raises(export_model.ValidationError, match="avoid-runtime-faults"):
        optimized(model, tmp_path, {"x": x if text is CLASSIFIER else x[0]})


@pytest.mark.parametrize(("scheme", "db"), [({"fp16": True}, 40), ({"int8": True}, 25)])
def test_each_item_of_a_sequence_is_accurate_in_a_lower_precision(tmp_path, scheme, db):
    text = """(float[b,64] x) => (seq(float[?,?]) y) {
        a = MatMul(x, w) r = Relu(a) c = MatMul(r, v) y = SequenceConstruct(a, c) }"""
    model = graph(text, w=(64, 128), v=1e-3 * noise(128, 64))
    optimized(model, tmp_path, {"x": noise(16, 64)}, {"x": noise(3, 64)}, db=db, **scheme)


def test_a_sequence_of_any_length_goes_in_and_out(tmp_path):
    text = """(seq(float[?]) xs, float[n] x) => (seq(float[?]) y, seq(float[?]) parts) {
        y = SequenceInsert(xs, x) parts = SplitToSequence(x) }"""
    feeds = [{"xs": [noise(2), noise(5)], "x": noise(3)}, {"xs": [noise(1)], "x": noise(20)}]
    optimized(graph(text), tmp_path, *feeds, samples=2)
    assert export_model.validate(tmp_path / "out").passed


def test_a_map_goes_in(tmp_path):
    text = """(map(string, float) x) => (float[1,2] y) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b", "c"]>(x) y = MatMul(row, w) }"""
    model = graph(text, w=(3, 2))
    optimized(model, tmp_path, {"x": {"a": 1.5, "c": -2.0}}, {"x": {"b": 3.0}})
    with pytest.raises(export_model.InputError, match="a dict for a map"):
        export_model.load(tmp_path / "out")(x=[1.0])


def test_an_optional_may_be_left_out(tmp_path):
    text = """(float[n] x, optional(float[n]) bias) => (float[n] y, optional(float[n]) echo) {
        given = OptionalHasElement(bias) echo = Identity(bias)
        y = If(given) <then_branch = t () => (float[n] a) { b = OptionalGetElement(bias) a = Add(x, b) },
                       else_branch = e () => (float[n] c) { c = Neg(x) }> }"""
    feeds = [{"x": noise(3), "bias": noise(3, seed=1)}, {"x": noise(4)}]
    optimized(graph(text), tmp_path, *feeds, samples=2)


def test_constant_strings_are_kept(tmp_path):
    text = """(float[b,4] x) => (string[b] y) { best = ArgMax<axis=1, keepdims=0>(x)
        numbers = Cast<to=8>(more) all = Concat<axis=0>(names, numbers) y = Gather(all, best) }"""
    optimized(graph(text, names=np.array(["é", "long"], object), more=[7, 8]), tmp_path, *ROWS)


def test_integers_are_guessed_from_what_they_are_compared_with(tmp_path):
    text = """(int32[n,1] x, int64[2] unread) => (float[n,3] y) { is = Equal(x, codes) y = Cast<to=1>(is) }"""
    feed = {"x": np.int32([[5], [9]]), "unread": np.int64([1, 2])}
    optimized(graph(text, codes=np.int32([5, 70, 900])), tmp_path, feed, samples=0)
    assert np.load(next(tmp_path.glob("out/*/outputs_0.npz")))["y"].any(axis=1).all()


def test_an_input_that_is_always_empty_does_not_stop_int8(tmp_path):
    text = "(float[b,64] x, float[0,64] z) => (float[b,64] y) { a = Concat<axis=0>(z, x) y = MatMul(a, w) }"
    feed = {"x": noise(8, 64), "z": noise(0, 64)}
    report = optimized(graph(text, w=(64, 64)), tmp_path, feed, db=25, int8=True)
    assert report.after.weight_bytes < 0.5 * report.before.weight_bytes


def test_strings_are_guessed_from_the_graphs_categories(tmp_path):
    text = """(string[n] x) => (float[n] y) {
        y = ai.onnx.ml.LabelEncoder<keys_strings=["cat", "dog"], values_floats=[1.0, 2.0]>(x) }"""
    optimized(graph(text), tmp_path, {"x": np.array(["dog", "eel"], object)}, samples=0)
    assert np.load(next(tmp_path.glob("out/*/outputs_0.npz")))["y"].all()


@pytest.mark.parametrize("indices", [[0, 6, 89_999], [[0, 0], [0, 6], [299, 299]]])
@pytest.mark.parametrize("is_constant_node", [False, True])
def test_a_sparse_weight_stays_small(tmp_path, indices, is_constant_node):
    model, tensor = (
        graph("(float[b,300] x) => (float[b,300] y) { y = MatMul(x, w) }"),
        onnx.numpy_helper.from_array,
    )
    parts = tensor(np.float32([1, 2, 3]), "w"), tensor(np.int64(indices), "at")
    sparse = onnx.helper.make_sparse_tensor(*parts, [300, 300])
    if is_constant_node:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse)
        )
    else:
        model.graph.sparse_initializer.append(sparse)
    report = optimized(model, tmp_path, {"x": noise(2, 300)}, {"x": noise(5, 300)})
    assert report.after.weight_bytes < 1000


@pytest.mark.parametrize(
    ("text", "first", "second"),
    [
        (
            """(string[n] x) => (int64[n] y) {
                y = ai.onnx.ml.CategoryMapper<cats_strings=["no", "sí"], cats_int64s=[3, 4]>(x) }""",
            np.array(["no", "sí"], object),
            np.array(["a longer text", "sí", ""], object),
        ),
        (
            "(seq(float[n]) x) => (float[?] y) { y = ConcatFromSequence<axis=0>(x) }",
            [noise(3), noise(4)],
            [noise(5)],
        ),
    ],
    ids=["strings", "sequence"],
)
def test_validate_takes_new_inputs_that_are_not_numbers(tmp_path, text, first, second):
    folder = optimized(graph(text), tmp_path, {"x": first}).folder
    source = tmp_path / "theirs.onnx"
    assert export_model.validate(folder, samples=[{"x": second}], model=source).passed
