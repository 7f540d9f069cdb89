import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Function, check_untouched, feeds, ops, parse, run
from onnx.reference import ReferenceEvaluator

import export_model
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.precision.mixed.emulation import EmulateFp16
from export_model.providers.lookup import provider_named


def emulated(model, inputs, provider="cpu"):
    (outputs,) = evaluate(
        in_standard_ops(model, EmulateFp16(provider_named(provider).kernels)), [inputs]
    )
    return outputs["y"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, x) y = Div(a, x)",
        "a = Add(x, big) b = Sub(a, big) y = Mul(b, w)",
        "a = Mul(x, tiny) b = Mul(a, tiny) y = Div(b, tiny)",
        "a = Cast<to=1>(x) b = Mul(a, a) c = Cast<to=10>(b) d = Transpose(c) y = Sqrt(d)",
        "s = Shape(x) a = ConstantOfShape<value=float16[1] {26624}>(s) b = Add(x, a) y = Sub(b, a)",
        """y = If(flag) <then_branch = t () => (float16[8,8] p) { a = Mul(x, x) p = Div(a, x) },
                         else_branch = e () => (float16[8,8] r) { r = Neg(x) }>""",
    ],
)
def test_matches_the_reference_evaluator_bit_for_bit(body):
    half = np.float16
    model = parse(
        f"(float16[8,8] x) => (float16[8,8] y) {{ {body} }}",
        big=half(2048),
        tiny=half(1e-4),
        w=np.linspace(-3, 3, 8).astype(half),
        flag=True,
    )
    x = (feeds(model)["x"] * np.logspace(-1, 3, 8)).astype(half)
    (expected,) = ReferenceEvaluator(ir.to_proto(model)).run(None, {"x": x})
    np.testing.assert_array_equal(emulated(model, {"x": x}), expected.astype(np.float32))


def test_matmuls_match_the_reference_evaluator_to_one_rounding():
    weight = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float16)
    model = parse("(float16[8,8] x) => (float16[8,8] y) { y = MatMul(x, w) }", w=weight)
    (expected,) = ReferenceEvaluator(ir.to_proto(model)).run(None, feeds(model))
    actual = emulated(model, feeds(model))
    np.testing.assert_array_equal(actual, actual.astype(np.float16))
    np.testing.assert_array_max_ulp(actual.astype(np.float16), expected, 1)


def test_cuda_rounds_the_factors_of_an_fp32_matmul_beside_an_fp16_convolution():
    text = """(float[1,1,8,8] x) => (float[1,1,8,8] y, float16[1,1,1,1] c) {
        h = Cast<to=10>(x) c = Conv(h, h) y = MatMul(x, w) }"""
    model = parse(text, w=np.eye(8, dtype=np.float32) * 2**40)
    x = feeds(model)["x"]
    np.testing.assert_array_equal(emulated(model, {"x": x}), x * 2**40)
    rounded = x.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(emulated(model, {"x": x}, "cuda"), rounded * 2**40)


def test_coreml_loses_a_tiny_epsilon_and_its_target_plans_for_that(tmp_path):
    nn, x = torch.nn, torch.randn(2, 8) * torch.tensor([[0], [1]])
    norm = nn.Sequential(nn.Linear(8, 8, bias=False), nn.LayerNorm(8, eps=1e-12), nn.Linear(8, 8))
    portable = export_model.export(norm, (x,), tmp_path / "portable", fp16=True)
    assert [(each.provider, each.holds) for each in portable.forecasts] == [
        ("cuda", True),
        ("coreml", False),
        ("webgpu", False),
        ("arm", True),
    ]
    planned = export_model.export(
        norm, (x + x[1],), tmp_path / "out", fp16=True, optimize_for="coreml"
    )
    assert [region.kind for region in planned.precision.regions] == ["epsilon"]


def test_a_kernel_that_is_not_emulated_gives_no_prediction(tmp_path):
    module = Function(lambda m, x: m.rnn(x)[0], rnn=torch.nn.GRU(4, 4))
    report = export_model.export(module, (torch.randn(3, 2, 4),), tmp_path / "out", fp16=True)
    (forecast,) = (each for each in report.forecasts if each.provider == "webgpu")
    assert (forecast.holds, "GRU" in forecast.reason) == (None, True)


def test_only_new_values_are_rounded():
    model = parse("(float16[2,2] x) => (float16[2,2] y) { a = Relu(x) y = Transpose(a) }")
    assert EmulateFp16()(model).modified
    assert ops(model) == ["Cast", "Relu", "Cast", "Cast", "Transpose"]
    np.testing.assert_array_equal(run(model, feeds(model))[0], feeds(model)["x"].clip(0).T)


def test_an_fp32_graph_is_left():
    check_untouched(EmulateFp16, parse("(float[2] x) => (float[2] y) { y = Relu(x) }"))
