"""Validation in bounded memory."""

import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import parse

import export_model
from export_model.data.cases import Case
from export_model.execution.isolation import IsolatedSession
from export_model.graph import blocks
from export_model.graph.analysis.workload import Workload
from export_model.graph.inference import with_known_types
from export_model.report import Check
from export_model.shapes.arrays import Sample
from export_model.shapes.expressions import Expression
from export_model.validation import runs
from export_model.validation.checks import run_check
from export_model.validation.criteria import Criteria
from export_model.validation.guards.edge_shapes import EdgeShapes


@pytest.fixture
def in_blocks(monkeypatch):
    """Make every graph count as too large for one session."""
    monkeypatch.setattr(runs, "LARGEST_SESSION_BYTES", 0)
    monkeypatch.setattr(blocks, "FEWEST_WEIGHTS", 1000)


def cpu_check(model, cases, folder):
    ir.save(model, path := folder / "model.onnx")
    check, typed = Check("cpu", "failed"), with_known_types(model)
    return list(run_check("", check, path, typed, [], cases, Criteria()).values())


def test_memory_does_not_grow_with_the_number_of_cases(tmp_path):
    model, x = parse("(int64[n] x) => (int64[n] y) { y = Neg(x) }"), np.arange(1 << 17)
    cases = [Case(Sample(str(index), {"x": x}), {"y": -x}) for index in range(20)]
    tracemalloc.start()
    try:
        results = cpu_check(model, cases, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 4 * x.nbytes
    finally:
        tracemalloc.stop()
    assert [result[0].passed for result in results] == [True] * 20


def test_in_blocks_each_case_gets_its_own_result(tmp_path, in_blocks):
    body = "g = Gather(table, ids) a = MatMul(g, w0) b = MatMul(a, w1) y = MatMul(b, w2)"
    shapes = dict.fromkeys(("table", "w0", "w1", "w2"), (40, 40))
    model = parse(f"(int64[n] ids) => (float[n,40] y) {{ {body} }}", **shapes)
    assert len(blocks.cut_into_blocks(with_known_types(model))) > 1
    table = np.linalg.multi_dot([model.graph.initializers[x].const_value.numpy() for x in shapes])
    cases = [
        Case(Sample(label, {"ids": np.array(ids)}), {"y": table[rows]})
        for label, ids, rows in (("outside", [99], [0]), ("right", [1], [1]), ("wrong", [2], [3]))
    ]
    outside, (right,), (wrong,) = cpu_check(model, cases, tmp_path)
    assert outside.endswith(", on outside")
    assert (right.passed, wrong.passed) == (True, False)


def test_a_large_fp16_export_is_checked_in_blocks_and_says_so(tmp_path, monkeypatch, request):
    torch.manual_seed(0)
    layers = [x for _ in range(5) for x in (torch.nn.Linear(40, 40), torch.nn.Tanh())]
    example = (torch.randn(8, 40),)
    whole = export_model.export(torch.nn.Sequential(*layers), example, tmp_path / "out", fp16=True)
    request.getfixturevalue("in_blocks")
    opened, start = [], IsolatedSession.__init__

    def recording(self, model, *given, as_written):
        opened.append(as_written)
        start(self, model, *given, as_written=as_written)

    monkeypatch.setattr(IsolatedSession, "__init__", recording)
    cut = export_model.validate(whole.folder, ["cpu"])
    assert opened.count(False) > 1
    assert [any("block by block" in x for x in r.notes) for r in (whole, cut)] == [False, True]
    (plain, emulated), (whole_plain, whole_emulated) = (
        report.validation.checks[:2] for report in (cut, whole)
    )
    assert emulated.worst.snr == whole_emulated.worst.snr
    assert plain.taken and emulated.worst.snr - 1 < plain.worst.snr < whole_plain.worst.snr + 1


@pytest.mark.parametrize(
    ("weight", "node", "count"),
    [
        ("float[2] w = {1, 2}", "y = Identity(w)", 8),
        ("float16[2] w = {1, 2}", "y = Identity(w)", 8),
        ("int8[2] w = {1, 2}", "y = Cast<to=1>(w)", 8),
        ("int8[2] w = {1, 2}", "y = MatMulInteger(x, w)", 2),
    ],
)
def test_weights_count_as_a_session_holds_them(weight, node, count):
    assert runs.session_bytes(parse(f"(uint8[2] x) => (y) <{weight}> {{ {node} }}")) == count


def test_a_large_models_batch_is_probed_on_the_least_image_that_meets_the_other_guards():
    model = parse(
        "(float[batch,65536,side,side] x) => (float[batch,65536,side,side] y) { y = Neg(x) }"
    )
    traced, typical = {"batch": 2, "side": 15}, {"batch": 1, "side": 128}
    guards = [Expression(text) for text in ("batch < 64", "side > 3", "side % 4 != 0")]
    (boundary,) = EdgeShapes({}, Workload(model), typical, traced).boundaries(guards[0], guards)
    assert boundary.outside == {"batch": 64, "side": 5}
