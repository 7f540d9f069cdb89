"""Lowering `ExpertMatMul`. The oracle multiplies each row by its expert's matrix, in numpy."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import assert_close, check_pass, check_untouched, ops, parse, run

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.flops import count_macs
from export_model.graph.builder import new_model
from export_model.graph.composite_ops import DOMAIN
from export_model.passes.base import run_passes
from export_model.passes.expert_trees import LimitExpertFanOut
from export_model.passes.lowering.experts import LowerExperts
from export_model.providers import sessions
from export_model.providers.lookup import provider_named
from export_model.targets.lookup import target_named


def layer(count, width=16, dtype=np.float32):
    weights = np.random.default_rng(0).standard_normal((count, width, 8)).astype(dtype)
    model, b = new_model("experts")
    rows = ir.val("x", ir.DataType.from_numpy(weights.dtype), ["rows", width])
    model.graph.inputs.extend([rows, ir.val("experts", q.INT64, ["rows"])])
    model.graph.outputs.append(b.ExpertMatMul(*model.graph.inputs, *weights, domain=DOMAIN, k=1))
    return model, weights


def sample(weights, experts):
    experts = np.array(experts, np.int64)
    x = np.random.default_rng(1).standard_normal((len(experts), weights.shape[1]))
    x = x.astype(weights.dtype)
    return {"x": x, "experts": experts}, np.einsum("ri,rio->ro", x, weights[experts], dtype=float)


@pytest.mark.parametrize("count", [8, 32, 50, 128])
def test_each_row_meets_only_its_own_expert(count):
    model, weights = layer(count)
    everyone, _ = sample(weights, range(count))
    for make in (LowerExperts, LimitExpertFanOut):
        check_pass(make, model, inputs=everyone)
        assert ops(model).count("MatMul") == count
        macs = count_macs(model, {"x": (900, 16), "experts": (900,)})
        assert not macs.uncounted and macs.total == pytest.approx(900 * 16 * 8, abs=count)
        for experts in ([], [count - 1], [0, 0, 0, 7], sorted([*range(count), 3, 3])):
            inputs, expected = sample(weights, experts)
            assert_close(run(model, inputs)[0], expected)
    assert max(len(values) for x in model.graph for values in (x.inputs, x.outputs)) <= 7


def test_other_wide_nodes_and_a_few_experts_are_left_alone():
    wide = "(float[n] x) => (float[m] y) { y = Concat<axis=0>(x, x, x, x, x, x, x, x) }"
    for model in (parse(wide), in_standard_ops(layer(7)[0])):
        check_untouched(LimitExpertFanOut, model)
        check_untouched(LowerExperts, model)


@pytest.mark.webgpu
@pytest.mark.parametrize(
    ("target", "width", "dtype"), [("portable", 16, np.float32), ("webgpu", 4096, np.float16)]
)
def test_many_experts_run_on_webgpu(target, width, dtype):
    model, weights = layer(32, width, dtype)
    run_passes(model, target_named(target).passes({}))
    session = sessions.open_session(model, provider_named("webgpu"))
    for experts in ([31], range(32)):
        inputs, expected = sample(weights, experts)
        (actual,) = sessions.run(session, inputs).values()
        assert_close(actual, expected, 1e-5 if dtype == np.float32 else 0.02)
