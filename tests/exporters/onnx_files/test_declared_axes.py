"""However a file spells its inputs' axes, it takes the same sizes after `optimize`."""

import numpy as np
import onnx
import pytest
from foreign_graphs import declare, graph, noise, optimized
from helpers import assert_refused, cli

import export_model

CONV = "(float[b,3,h,w] x) => (float[b,4,?,?] y) { y = Conv(x, k) }"
IMAGES = [{"x": noise(1, 3, 8, 12)}, {"x": noise(2, 3, 9, 5)}]


@pytest.mark.parametrize("size", [-1, "?", "None"])
def test_a_placeholder_stands_for_any_size(tmp_path, size):
    model = graph(CONV, 11, k=(4, 3, 3, 3))
    declare(model.graph.input[0], size, 3, size, size)
    declare(model.graph.output[0], size, 4, size, size)
    optimized(model, tmp_path, *IMAGES)


@pytest.mark.parametrize("name", ["p2o.DynamicDimension.{}", "size {}", "len-of-{}th", "{}"])
def test_any_name_is_kept(tmp_path, name):
    model, dims = graph(CONV, k=(4, 3, 3, 3)), [name.format(0), 3, name.format(2), name.format(3)]
    declare(model.graph.input[0], *dims)
    report = optimized(model, tmp_path, *IMAGES)
    assert report.inputs[0].shape == dims
    assert [len(sizes) > 1 for sizes in report.domain.tried.values()] == [True] * 3


def test_shape_takes_an_odd_name(tmp_path):
    model = graph(CONV, k=(4, 3, 3, 3))
    declare(model.graph.input[0], "a.0", 3, "a.1", "a.2")
    report = optimized(model, tmp_path, IMAGES[0], samples=0, shape={"a.1": 8})
    assert report.inputs[0].shape == ["a.0", 3, 8, "a.2"]


@pytest.mark.parametrize("samples", [0, 1])
def test_an_input_without_a_shape_gets_the_rank_of_its_first_layer(tmp_path, samples):
    model = graph(CONV, k=(4, 3, 3, 3))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert len(optimized(model, tmp_path, *IMAGES, samples=samples).inputs[0].shape) == 4


@pytest.mark.parametrize(("samples", "scheme", "db"), [(0, {}, 90), (1, {"int8": True}, 25)])
def test_an_input_of_any_rank_stays_so(tmp_path, samples, scheme, db):
    model = graph("(float[] x) => (float[] y) { a = MatMul(x, w) y = Relu(a) }", w=(64, 64))
    feeds = [{"x": noise(*shape)} for shape in ((9, 64), (2, 3, 64), (64,))]
    report = optimized(model, tmp_path, *feeds, samples=samples, db=db, **scheme)
    assert report.inputs[0].shape is None


@pytest.mark.parametrize("dims", [("n", "n"), ("n", "n + 1"), ()])
def test_a_sample_that_runs_overrules_a_declaration(tmp_path, dims):
    model = graph("(float[] x) => (float[] y) { y = Relu(x) }")
    declare(model.graph.input[0], *dims)
    report = optimized(model, tmp_path, {"x": noise(2, 5)}, {"x": noise(7, 3)})
    assert any("is not always" in note for note in report.notes)


def test_a_sample_that_does_not_run_is_told_what_was_declared(tmp_path):
    model = graph("(float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }")
    with pytest.raises(export_model.InputError, match="'x' has n 2"):
        optimized(model, tmp_path, {"x": noise(2), "z": noise(3)})


def test_sizes_are_guessed_until_the_file_runs(tmp_path):
    """As in a recognizer of text lines, only some heights work. The batch is dynamic in name only."""
    text = """(float[n,c,rows,columns] x) => (float[1,4,?] y) {
        a = Conv<strides=[32,1]>(x, k) b = Squeeze(a, axes) y = Unsqueeze(b, zero) }"""
    model = graph(text, k=(4, 3, 1, 1), axes=[0, 2], zero=[0])
    optimized(model, tmp_path, {"x": noise(1, 3, 20, 7)}, samples=0)


def test_a_shape_that_does_not_fit_is_refused_without_validation_too(tmp_path):
    model = graph("(float[n] x) => (float[3] y) { y = Add(x, w) }", w=np.ones(3, "f4"))
    onnx.save(model, path := tmp_path / "theirs.onnx")
    assert_refused(cli("inspect", path, "--shape", "n=2"), "do not fit together")
    options = ("--shape", "n=2", "--no-validate", "-o", tmp_path / "out")
    assert_refused(cli("optimize", path, *options), "do not fit together")
