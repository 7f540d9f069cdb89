"""Where OpenVINO computes otherwise than onnxruntime, a graph is corrected or refused."""

import numpy as np
import pytest
import torch
from helpers import Function, parse, run, snr

import export_model
from export_model.providers.lookup import provider_named
from export_model.providers.sessions import SessionError, open_session

pytestmark = pytest.mark.openvino


def on_openvino(model, **inputs):
    return open_session(model, provider_named("openvino")).run(None, inputs)


X = np.arange(12, dtype="f").reshape(3, 4)
LOOKUPS = {
    "Gather<axis=1>(x, i)": ([3, -4], [4, 0]),
    "GatherElements<axis=0>(x, i)": ([[2, 0, -3, 1]], [[2, 0, 3, 1]]),
    "GatherND(x, i)": ([[2, 3], [-1, 0]], [[3, 2]]),
    "ScatterND(x, i, rows)": ([[2], [0]], [[0], [1 << 20]]),
    "ScatterElements<axis=1>(x, i, rows)": ([[0, 1, 2, 3]] * 2, [[0, 1, 2, -5]] * 2),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_index_out_of_range_is_an_error_as_in_onnxruntime(lookup):
    good, bad = map(np.int64, LOOKUPS[lookup])
    dims = ",".join(["n", *map(str, good.shape[1:])])
    rank = 1 if lookup.startswith("GatherND") else 2
    signature = f"(float[3,4] x, int64[{dims}] i) => (float[{','.join('uv'[:rank])}] y)"
    model = parse(f"{signature} {{ y = {lookup} }}", rows=(2, 4))
    np.testing.assert_array_equal(on_openvino(model, x=X, i=good), run(model, {"x": X, "i": good}))
    with pytest.raises(SessionError, match="out of range"):
        on_openvino(model, x=X, i=bad)


@pytest.mark.parametrize(
    ("dtype", "body", "good", "bad"),
    [
        ("uint8", "y = Add(x, x)", [127, 0], [140, 0]),
        ("int64", "y = Mul(x, x)", [4000, -5], [1 << 16, 1]),
        ("int64", "y = ReduceSum(x)", [1 << 22, 1], [1 << 24, 3]),
        ("int64", "y = Identity(x)", [(1 << 24) - 1, 1], [(1 << 32) + 5, 1]),
        # Each of these gave a wrong result that was in range.
        ("int64", "y = ReduceSum(x)", [-7, 3, 1], [(1 << 24) - 1, 2, 1 - (1 << 24)]),
        ("int64", "y = ReduceProd(x)", [-7, 3], [1 << 16, 1 << 16]),
        ("int64", "t = Mul(x, flip) s = MatMul(x, t) y = Reshape(s, last)", [5, 3], [65537, 65536]),
        ("int64", 'y = ScatterElements<reduction="mul">(x, last, x)', [5], [1 << 16]),
        ("int64", "y = Gather(table, x)", [0], [1]),
        ("int64", "s = Shape(x) t = Mul(s, s) y = Mul(t, s)", [0] * 255, [0] * 2049),
        ("int64", "y = ReduceL1(x)", [-7, 3], [(1 << 24) - 1, -4]),
        ("int64", "y = CumSum(x, zero)", [-7, 3], [1 << 23] * 512),
        ("int64", "y = Pow(x, x)", [7, 3], [16, 1]),
    ],
)
def test_integers_are_exact_or_an_error(dtype, body, good, bad):
    constants = {"flip": [1, -1], "last": [-1], "zero": 0, "table": [3, 5 << 32]}
    model = parse(f"({dtype}[n] x) => ({dtype}[m] y) {{ {body} }}", **constants)
    x = np.array(good, dtype)
    np.testing.assert_array_equal(on_openvino(model, x=x), run(model, {"x": x}))
    with pytest.raises(SessionError, match="not exact"):
        on_openvino(model, x=np.array(bad, dtype))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("divisor", [2, 7, 127])
def test_a_quotient_of_bytes_is_not_rounded_up(dtype, divisor):
    text = f"({dtype}[n] x, {dtype}[1] z) => ({dtype}[n] y, {dtype}[n] v) {{ y = Div(x, d) v = Div(x, z) }}"
    model, z = parse(text, d=np.array(divisor, dtype)), np.array([divisor], dtype)
    x = np.arange(256).astype(dtype)
    for quotients in on_openvino(model, x=x, z=z):
        np.testing.assert_array_equal(quotients, np.trunc(x / divisor))


@pytest.mark.parametrize("batch", ["2", "n"])
def test_the_lengths_of_sequences_count_or_the_graph_is_refused(batch):
    model = parse(
        f"(float[6,{batch},8] x, int32[{batch}] lengths) => (float[1,{batch},4] h)"
        ' { y, h = GRU<hidden_size=4>(x, w, r, "", lengths) }',
        w=(1, 12, 8),
        r=(1, 12, 4),
    )
    inputs = {"x": torch.randn(6, 2, 8).numpy(), "lengths": np.int32([2, 6])}
    is_right = snr(on_openvino(model, **inputs)[0], run(model, inputs)[0]) > 80
    assert is_right == (provider_named("openvino").known_fault(model) is None) == (batch == "2")


def test_a_constant_index_beyond_a_dynamic_axis_is_an_error():
    model = parse("(float[3,n] x) => (float[3] y) { y = Gather<axis=-1>(x, i) }", i=np.array(3))
    np.testing.assert_array_equal(on_openvino(model, x=X), [X[:, 3]])
    with pytest.raises(SessionError, match="out of range"):
        on_openvino(model, x=X[:, :3].copy())


def test_a_large_count_of_elements_may_become_a_float():
    model = parse("(bool[n] x) => (float y) { n = Size(x) s = Mul(n, n) y = Cast<to=1>(s) }")
    assert on_openvino(model, x=np.zeros(8192, bool)) == [2.0**26]
    with pytest.raises(SessionError, match="not exact"):
        on_openvino(model, x=np.zeros(1 << 16, bool))


SUBGRAPHS = {
    "then": "y = If(yes)<then_branch=a() => (T[m] r) {BODY}, else_branch=b() => (T[m] e) {e = Neg(x)}>",
    "else": "y = If(no)<then_branch=a() => (T[m] e) {e = Neg(x)}, else_branch=b() => (T[m] r) {BODY}>",
    "loop": """y = Loop(count, yes, x)<body=a(int64 i, bool go, T[k] old) => (bool on, T[m] r) {
        on = Identity(go) BODY }>""",
    "scan": """rows = Unsqueeze(x, first) all = Scan(rows)<num_scan_inputs=1,
        body=a(T[n] row) => (T[m] r) {BODY}> y = Squeeze(all, first)""",
    "nested": """y = Loop(count, yes, x)<body=a(int64 i, bool go, T[k] old) => (bool on, T[m] new) {
        on = Identity(go)
        new = If(yes)<then_branch=b() => (T[m] r) {BODY}, else_branch=c() => (T[m] e) {e = Neg(x)}>}>""",
}
CONTROLS = {"yes": np.array(True), "no": np.array(False), "count": np.array(2)}


@pytest.mark.parametrize("subgraph", SUBGRAPHS)
@pytest.mark.parametrize(
    ("dtype", "body", "good", "bad", "fault"),
    [
        ("int64", "r = Mul(x, x)", [9, 1], [1 << 16, 1], "not exact"),
        ("int64", "r = Gather(x, x)", [1, -2], [0, 2], "out of range"),
        ("float", "top = ReduceMax(x) r = Min(top, top)", [-np.inf], None, None),
        (
            "float",
            "c = Constant<value=float {41}>() d = Div(x, c) r = Floor(d)",
            41 * np.arange(200),
            None,
            None,
        ),
        ("float", "s = Shape(x) v, o = TopK(x, s) r = Cast<to=1>(o)", [0, 1, 2] * 70, None, None),
        (
            "float",
            "k = Constant<value=int64[1] {1}>() r, o = TopK<sorted=0>(x, k)",
            [0, 2, 1],
            None,
            None,
        ),
    ],
    ids=["integers", "indices", "infinity", "quotients", "ties", "unsorted"],
)
def test_branches_and_loops_are_corrected_too(subgraph, dtype, body, good, bad, fault):
    if subgraph == "scan":  # OpenVINO does not load one that reads an outer tensor
        body = body.replace("(x", "(row").replace("x)", "row)")
    nodes = SUBGRAPHS[subgraph].replace("T[", f"{dtype}[").replace("BODY", body)
    signature = f"({dtype}[n] x, bool yes, bool no, int64 count) => ({dtype}[m] y)"
    model = parse(f"{signature} {{ {nodes} }}", first=[0])
    provider = provider_named("openvino")
    session = open_session(model, provider)
    assert provider.known_fault(model) is None
    if fault:
        with pytest.raises(SessionError, match=fault):
            session.run(None, {"x": np.int64(bad), **CONTROLS})
    inputs = {"x": np.array(good, "f" if dtype == "float" else dtype), **CONTROLS}
    np.testing.assert_array_equal(session.run(None, inputs), run(model, inputs))


def test_a_loop_remembers_the_fault_of_an_earlier_iteration():
    nodes = SUBGRAPHS["loop"].replace("T[", "int64[").replace("BODY", "r = Mul(old, old)")
    model = parse(f"(int64[n] x, bool yes, int64 count) => (int64[m] y) {{ {nodes} }}")
    session = open_session(model, provider_named("openvino"))
    inputs = {"x": np.int64([1 << 16]), "yes": np.array(True)}
    with pytest.raises(SessionError, match="not exact"):  # the later ones would square a zero
        session.run(None, inputs | {"count": np.array(3)})
    assert session.run(None, inputs | {"count": np.array(0)}) == [1 << 16]


def test_quotients_ties_and_infinities_are_as_in_numpy():
    model = parse(
        """(float[n] x, float[n] ties, float[2,2] rows) => (float[n] y, int64[m] order, float[2] top) {
            quotient = Div(x, divisor)
            y = Floor(quotient)
            count = Shape(ties)
            values, order = TopK<largest=0>(ties, count)
            top = ReduceMax<keepdims=0>(rows, last)
        }""",
        divisor=np.float32(41),
        last=np.int64([1]),
    )
    x, ties = 41 * np.arange(200, dtype="f"), np.arange(200, dtype="f") % 3
    rows = np.float32([[-np.inf, -np.inf], [-np.inf, 2]])
    y, order, top = on_openvino(model, x=x, ties=ties, rows=rows)
    assert y.tolist() == list(range(200)) and top.tolist() == [-np.inf, 2]
    assert order.tolist() == np.argsort(ties, kind="stable").tolist()


@pytest.mark.parametrize(
    ("function", "x", "cause"),
    [
        (lambda x: x >> 2, torch.arange(8, dtype=torch.uint8), "BitShift"),
        (lambda x: x % 24, 1e3 * torch.rand(8), "remainder of floats"),
        (torch.diff, torch.rand(8, dtype=torch.float64), "float64"),
        (lambda x: (x @ x).double().cumsum(0).float(), torch.rand(8, 8), "float64 CumSum"),
    ],
)
def test_what_it_cannot_compute_is_refused(tmp_path, function, x, cause):
    with pytest.raises(export_model.ProviderError, match=cause):
        export_model.export(Function(function), (x,), tmp_path / "out", optimize_for="openvino")


def with_float64(body, constant, after_layer):
    return parse(
        f"""(float[n] x) => (float[m] y) {{
            column = Unsqueeze(x, last)
            h = {"MatMul(column, one)" if after_layer else "Identity(x)"}
            shape = Shape<end=1>(h) size = Cast<to=11>(shape) wide = Cast<to=11>(h)
            {body}
            result = Cast<to=1>(z)
            y = Neg(result)
        }}""",
        c=np.float64(constant),
        one=np.float32([1]),
        last=[-1],
    )


@pytest.mark.parametrize("after_layer", [False, True])
@pytest.mark.parametrize(
    ("body", "constant", "is_exact"),
    [
        ("r = Mul(size, c) z = Floor(r)", 0.7, False),
        ("r = Mul(size, c) z = Floor(r)", 1.5, True),
        ("r = Mul(size, c) s = Mul(r, c) t = Mul(s, c) z = Floor(t)", 17 / 16, False),
        ("r = Div(size, c) z = Ceil(r)", 3, True),
        ("r = Div(size, c) s = Mul(r, c) z = Floor(s)", 49, False),
        ("r = Sqrt(size) z = Floor(r)", 0, True),
        ("z = Mul(wide, wide)", 0, True),
        ("r = Add(wide, c) z = Sub(r, c)", 1024, False),
        ("r = Mul(wide, c) z = Cos(r)", 1000.1, False),
        ("unread = Tanh(wide) z = Neg(wide)", 0, True),
    ],
)
def test_float64_is_exact_or_refused(body, constant, is_exact, after_layer):
    """Where fp32 would differ, onnxruntime computes it, unless a layer comes first."""
    model, provider = with_float64(body, constant, after_layer), provider_named("openvino")
    if after_layer and not is_exact:
        assert "float64" in provider.known_fault(model)
        return
    session = open_session(model, provider)
    assert provider.known_fault(model) is None and bool(session.left_on_cpu) != is_exact
    for size in (1, 8, 9, 10, 90, 4095):
        inputs = {"x": np.linspace(0.1, 7, size, dtype="f")}
        np.testing.assert_array_equal(session.run(None, inputs), run(model, inputs))


@pytest.mark.parametrize(
    "body",
    ["r = Mul(size, size) z = Sub(r, c)", "r = Mul(size, c) s = Sqrt(r) z = Floor(s)"],
)
def test_a_size_with_too_many_digits_for_fp32_is_an_error(body):
    model, x = with_float64(body, 1001, after_layer=True), np.zeros(4097, "f")
    np.testing.assert_array_equal(on_openvino(model, x=x[:2000]), run(model, {"x": x[:2000]}))
    with pytest.raises(SessionError, match="too many digits"):
        on_openvino(model, x=x)
