import numpy as np
import pytest
from helpers import check_pass, check_untouched, parse

from export_model.graph import query as q
from export_model.passes.workarounds import AvoidRuntimeFaults


def product(perm, line, kind="float16"):
    to = {"float16": 10, "float": 1}[kind]
    return parse(
        f"""(float[4,4,4] x) => (float[4,4,4] y) {{ a = Cast<to={to}>(x) v = Cast<to={to}>(w)
        t = Transpose<perm={perm}>(a) {line} y = Cast<to=1>(m) }}""",
        w=np.arange(16, dtype=np.float32).reshape(4, 4),
    )


@pytest.mark.parametrize("line", ["m = MatMul(t, v)", "m = MatMul(v, t)"])
@pytest.mark.parametrize("perm", [[1, 0, 2], [1, 2, 0]])
def test_the_operands_get_one_rank(perm, line):
    model = product(perm, line)
    exact = {"x": np.random.default_rng(0).integers(9, size=(4, 4, 4)).astype(np.float32)}
    check_pass(AvoidRuntimeFaults, model, "Cast Cast Transpose Unsqueeze MatMul Cast", inputs=exact)
    assert [q.rank(value) for value in model.graph[-2].inputs] == [3, 3]


@pytest.mark.parametrize(
    "case",
    [
        ([0, 2, 1], "m = MatMul(t, v)"),
        ([1, 0, 2], "m = MatMul(t, a)"),
        ([1, 0, 2], "m = MatMul(t, v)", "float"),
    ],
)
def test_other_matmuls_are_left(case):
    check_untouched(AvoidRuntimeFaults, product(*case))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("y = Pad(x, p, , axes)", "Pad"),
        ("r = Abs(p) y = Pad(x, r, fill, axes)", "Abs ScatterElements Pad"),
    ],
)
def test_a_pad_loses_its_axes(lines, expected):
    text = f"(float[2,3,4] x) => (float[?,?,?] y) <float fill = {{5}}> {{ {lines} }}"
    model = parse(text, p=[1, 2, 0, 3], axes=[-1, 0])
    check_pass(AvoidRuntimeFaults, model, expected)
    assert len(model.graph[-1].inputs) < 4


def test_a_pad_without_axes_is_left():
    model = parse("(float[2] x) => (float[4] y) { y = Pad(x, p) }", p=[1, 1])
    check_untouched(AvoidRuntimeFaults, model)
