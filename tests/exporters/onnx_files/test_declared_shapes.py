"""The shapes that an ONNX file declares: which are believed, and which `shape` fixes."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import ops, parse, run
from hypothesis import given, settings
from hypothesis import strategies as st

import export_model


def test_a_wrong_declared_output_shape_is_corrected(tmp_path):
    text = "(float[1,sequence] x) => (float[1,sequence] y) { a = Relu(x) y = Slice(a, from, to, axis) }"
    model = parse(text, **{"from": [0], "to": [512], "axis": [1]})
    ir.save(model, tmp_path / "cut.onnx")
    report = export_model.optimize(tmp_path / "cut.onnx", tmp_path / "out")
    assert "Slice" in ops(ir.load(tmp_path / "out" / "model.onnx"))
    assert export_model.load(tmp_path / "out")(x=np.ones((1, 600)))["y"].shape == (1, 512)
    assert report.outputs[0].shape != [1, "sequence"]
    assert "is not always sequence, as declared" in report.notes[-1]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"sequence": 1}, [["batch", 1], ["batch", "past_sequence_length"], ["z_0"]]),
        ({"z_0": 3}, [["batch", "sequence_length"], ["batch", "past_sequence_length"], [3]]),
    ],
)
def test_shape_fixes_the_axis_that_it_names_and_no_other(tmp_path, shape, expected):
    text = """(float[batch,sequence_length] x, float[batch,past_sequence_length] past, float[z_0] z)
        => (float[batch,?] y, float[?] w) { y = Concat<axis=1>(past, x) w = Relu(z) }"""
    model = parse(text)
    if "z_0" in shape:
        model.graph.inputs[2].shape = ir.Shape([None])
    ir.save(model, tmp_path / "in.onnx")
    report = export_model.optimize(tmp_path / "in.onnx", tmp_path / "out", shape=shape)
    assert [port.shape for port in report.inputs] == expected


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["cut", "drop", "pad", "twice", "relu"]), st.integers(1, 150)),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["sequence", "?", "64", "other"]),
)
def test_a_random_file_is_right_whatever_it_declares(tmp_path_factory, steps, declared):
    lines, weights = [], {"axis": [1], "zero": [0], "end": [2**62]}
    for index, (step, size) in enumerate(steps):
        x, y = f"x{index}", f"x{index + 1}"
        weights |= {f"n{index}": [size], f"p{index}": [0, 0, 0, size]}
        lines += {
            "cut": [f"{y} = Slice({x}, zero, n{index}, axis)"],
            "drop": [f"{y} = Slice({x}, one, end, axis)"],
            "pad": [f"{y} = Pad({x}, p{index})"],
            "twice": [f"{y} = Concat<axis=1>({x}, {x})"],
            "relu": [f"{y} = Relu({x})"],
        }[step]
    text = f"(float[2,sequence] x0) => (float[2,?] {y}) {{ {' '.join(lines)} }}"
    model, folder = parse(text, one=[1], **weights), tmp_path_factory.mktemp("random")
    undeclared = model.clone()
    model.graph.outputs[0].shape = ir.Shape([2, {"?": None, "64": 64}.get(declared, declared)])
    ir.save(model, folder / "in.onnx")
    export_model.optimize(folder / "in.onnx", folder / "out")
    loaded = export_model.load(folder / "out", "cpu")
    for size in (5, 63, 151, 700):
        x = {"x0": np.random.default_rng(size).standard_normal((2, size), np.float32)}
        np.testing.assert_array_equal(loaded(x)[y], run(undeclared, x)[0])
