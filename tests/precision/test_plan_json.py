"""A plan is plain data, and one that went through JSON gives the same graph."""

import msgspec
import numpy as np
import onnx_ir as ir
import pytest
from helpers import ops, parse

import export_model
from export_model.graph import query as q
from export_model.passes.base import run_passes
from export_model.workflow import build
from export_model.workflow.recipe import Plan

TEXT = """(float[64,512] x, float[64,1] t) => (float[64,512] y) {
    a = MatMul(x, v)  s = Sin(t)  b = Add(a, s)  c = MatMul(b, w)  y = MatMul(c, pinned) }"""


def lowered(context, plan, search):
    model, recipe = context.simplified.clone(), context.recipe
    run_passes(model, recipe.precision_passes(plan, search) + recipe.target_passes(plan))
    weights = {
        name: q.read(x.const_value).tobytes() for name, x in model.graph.initializers.items()
    }
    return [ir.to_proto(node) for node in model.graph], weights, ops(model)


@pytest.mark.parametrize(
    ("options", "op"),
    [({"fp16": True}, "Cast"), ({"int8": True, "processor": "vnni"}, "MatMulInteger")],
    ids=["fp16", "int8"],
)
def test_a_plan_from_json_gives_the_same_graph(tmp_path, monkeypatch, options, op):
    lower_and_save, checked = build.lower_and_save, []

    def with_round_trip(context, plan, search, *others):
        decoded = msgspec.json.decode(msgspec.json.encode(plan), type=Plan)
        assert decoded == plan and decoded.precision.fp32_nodes
        graph = lowered(context, decoded, search)
        assert graph == lowered(context, plan, search) and op in graph[-1]
        checked.append(decoded)
        return lower_and_save(context, decoded, search, *others)

    monkeypatch.setattr(build, "lower_and_save", with_round_trip)
    v, w, pinned = np.random.default_rng(0).standard_normal((3, 512, 512), np.float32) / 22
    ir.save(parse(TEXT, v=v, w=w, pinned=pinned), tmp_path / "net.onnx")
    report = export_model.optimize(
        tmp_path / "net.onnx", tmp_path / "out", keep_fp32=["^node_4$"], **options
    )
    assert report.passed and len(checked) == 1
