import numpy as np
import onnx_ir as ir
import pytest
from helpers import check_untouched, feeds, ops, parse, run
from onnx.reference import ReferenceEvaluator

from export_model.precision.fp16.emulation import EmulateFp16
from export_model.sessions.reference_cpu import evaluate, in_standard_ops


def emulated(model, inputs):
    (outputs,) = evaluate(in_standard_ops(model, EmulateFp16()), [inputs])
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


def test_products_match_the_reference_evaluator_to_one_rounding():
    weight = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float16)
    model = parse("(float16[8,8] x) => (float16[8,8] y) { y = MatMul(x, w) }", w=weight)
    (expected,) = ReferenceEvaluator(ir.to_proto(model)).run(None, feeds(model))
    actual = emulated(model, feeds(model))
    np.testing.assert_array_equal(actual, actual.astype(np.float16))
    np.testing.assert_array_max_ulp(actual.astype(np.float16), expected, 1)


def test_only_new_values_are_rounded():
    model = parse("(float16[2,2] x) => (float16[2,2] y) { a = Relu(x) y = Transpose(a) }")
    assert EmulateFp16()(model).modified
    assert ops(model) == ["Cast", "Relu", "Cast", "Cast", "Transpose"]
    np.testing.assert_array_equal(run(model, feeds(model))[0], feeds(model)["x"].clip(0).T)


def test_an_fp32_graph_is_left():
    check_untouched(EmulateFp16, parse("(float[2] x) => (float[2] y) { y = Relu(x) }"))
