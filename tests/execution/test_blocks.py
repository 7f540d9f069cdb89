"""Cutting a graph into blocks, and running it block by block. The oracle is one whole session."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from helpers import feeds, parse, run

from export_model.execution import blocks as running
from export_model.execution.blocks import BlockRunner
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import evaluate
from export_model.graph import blocks
from export_model.graph.builder import make_names_unique
from export_model.graph.files import save_external_data
from export_model.graph.fingerprint import content_hash
from export_model.providers.sessions import SessionError


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "FEWEST_WEIGHTS", 1300)


def residual(layers=4, extra="y = Identity(h4)", inputs="", outputs=""):
    """Each layer widens its input to 64 channels, and adds the result to a stream of 16."""
    body = " ".join(
        f"u{i} = MatMul(h{i}, up{i}) r{i} = Tanh(u{i}) d{i} = MatMul(r{i}, down{i}) "
        f"h{i + 1} = Add(h{i}, d{i})"
        for i in range(layers)
    )
    weights = {f"up{i}": (16, 64) for i in range(layers)}
    weights |= {f"down{i}": (64, 16) for i in range(layers)}
    model = parse(
        f"(float[n,16] h0{inputs}) => (float[n,16] y{outputs}) {{ {body} {extra} }}", **weights
    )
    make_names_unique(model)
    return model


def assert_same_as_whole(model, samples):
    for found, inputs in zip(evaluate(model, samples), samples, strict=True):
        assert list(found) == [value.name for value in model.graph.outputs]
        for actual, expected in zip(found.values(), run(model, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_cuts_are_where_only_the_residual_stream_crosses():
    found = blocks.cut_into_blocks(residual())
    assert [(x.inputs, x.outputs) for x in found] == [
        (["h0"], ["d0"]),  # an input costs nothing, since every block can read it
        (["h0", "d0"], ["h2"]),
        (["h2"], ["h3"]),
        (["h3"], ["y"]),
    ]
    assert all(len(block.model.graph.initializers) == 2 for block in found)


GRAPHS = {
    "a skip connection": {"extra": "y = Add(h4, h1)"},
    "an early output": {"outputs": ", float[n,64] r0"},
    "an input that is an output": {"outputs": ", float[n,16] h0"},
    "a constant output": {
        "extra": "y = Identity(h4) t = Transpose(up0)",
        "outputs": ", float[64,16] t",
    },
    "a tied weight": {"extra": "t = Transpose(up0) y = MatMul(r3, t)"},
    "a sequence that is alive throughout": {
        "extra": "s = SequenceConstruct(h1, h4) y = ConcatFromSequence<axis=0>(s)"
    },
    "a branch that reads an early tensor": {
        "inputs": ", bool c",
        "extra": """y = If(c) <then_branch = a () => (float[n,16] p) { p = MatMul(r0, down1) },
            else_branch = b () => (float[n,16] m) { m = Neg(h4) }>""",
    },
}


@pytest.mark.parametrize("in_memory", [1 << 20, 0])
@pytest.mark.parametrize("name", GRAPHS)
def test_blocks_give_what_the_whole_graph_gives(monkeypatch, name, in_memory):
    monkeypatch.setattr(running, "_MOST_BYTES_IN_MEMORY", in_memory)
    model = residual(**GRAPHS[name])
    assert len(blocks.cut_into_blocks(model)) > 1
    samples = [feeds(model, n=n) for n in (3, 1, 0)]
    if "c" in samples[0]:
        samples[0]["c"] = np.array(~samples[1]["c"])
    assert_same_as_whole(model, samples)


def test_no_cut_goes_through_a_sequence():
    text = """(float[n,16] x) => (float[n,16] y) { s = SequenceConstruct(x)
        a = MatMul(x, u) b = MatMul(a, v) c = MatMul(b, u2) d = MatMul(c, v2)
        t = SequenceInsert(s, d) y = ConcatFromSequence<axis=0>(t) }"""
    model = parse(text, u=(16, 64), v=(64, 16), u2=(16, 64), v2=(64, 16))
    assert len(blocks.cut_into_blocks(model)) == 1


def test_samples_share_runs_until_they_differ(monkeypatch):
    model, calls = residual(inputs=", float late", extra="y = Mul(h4, late)"), []
    original = IsolatedSession.run
    monkeypatch.setattr(IsolatedSession, "run", lambda *given: calls.append(1) or original(*given))
    shared = feeds(model)
    assert_same_as_whole(model, [shared | {"late": np.array(x, "f")} for x in range(5)])
    assert len(calls) == 3 + 5


def test_a_runner_goes_on_from_anothers_activations():
    model = residual(extra="y = Add(h4, h1)")
    samples = [feeds(model, n=n) for n in (2, 5)]
    with BlockRunner(model, samples) as first, BlockRunner(model, samples) as second:
        for _ in range(2):
            list(first.run_next_block())
        second.resume(first.position, first.activations())
        for found, inputs in zip(second.outputs(), samples, strict=True):
            np.testing.assert_allclose(found["y"], run(model, inputs)[0], rtol=1e-4, atol=1e-4)


def test_a_failed_sample_stops_the_run_or_only_itself():
    model = residual(inputs=", float[m,16] other", extra="y = Add(h4, other)")
    samples = [feeds(model, n=2, m=m) for m in (3, 2)]
    with pytest.raises(SessionError):
        evaluate(model, samples)
    with BlockRunner(model, samples, keep_going=True) as runner:
        assert [list(found) for found in runner.outputs()] == [[], ["y"]]
        assert list(runner.errors) == [0]


@pytest.mark.parametrize(
    ("dtype", "size"), [(ml_dtypes.bfloat16, 2), (np.float16, 2), (np.float32, 4)]
)
def test_weights_stay_in_their_stored_type_and_lose_nothing(tmp_path, dtype, size):
    rng = np.random.default_rng(0)
    table, w = (rng.standard_normal((256, 256)).astype(dtype).astype("f") for _ in range(2))
    text = """(int64[n] ids) => (float[n,256] rows, float[n,256] y) {
        rows = Gather(table, ids) h = MatMul(rows, w) t = Transpose(table) y = MatMul(h, t) }"""
    model, inputs = parse(text, table=table, w=w), {"ids": np.array([3, 255, 0])}
    make_names_unique(model)
    expected, before = run(model, inputs), content_hash(model)
    save_external_data(model, tmp_path / "weights", narrow=True)
    assert (tmp_path / "weights").stat().st_size == 2 * table.size * size
    with IsolatedSession(model) as session:
        for found in (*evaluate(model, [inputs]), session.run(inputs)):
            np.testing.assert_array_equal(found["rows"], table[inputs["ids"]])
            np.testing.assert_allclose(found["y"], expected[1], rtol=1e-4, atol=1e-2)
    assert content_hash(model) == content_hash(model.clone()) != before
    save_external_data(model, tmp_path / "saved")
    weight = model.graph.initializers["w"].const_value
    assert weight.dtype == ir.DataType.FLOAT and np.array_equal(weight.numpy(), w)
