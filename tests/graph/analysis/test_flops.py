import pytest
from helpers import export_json, parse

from export_model.graph.analysis.flops import count_macs


@pytest.mark.parametrize(
    ("inputs", "call", "category", "expected"),
    [
        (
            "float[2,4,8,8] a, float[6,2,3,3] b",
            "Conv<group=2, strides=[2,2]>(a, b)",
            "conv",
            2 * 6 * 3 * 3 * 2 * 9,
        ),
        (
            "float[1,4,5,5] a, float[4,6,2,2] b",
            "ConvTranspose<strides=[2,2]>(a, b)",
            "conv",
            4 * 25 * 6 * 4,
        ),
        (
            "float[2,8,8,4] a, float[6,3,3,4] b",
            "com.microsoft.NhwcConv(a, b)",
            "conv",
            2 * 36 * 6 * 9 * 4,
        ),
        ("float[7,1,2,3] a, float[5,3,4] b", "MatMul(a, b)", "matmul", 7 * 5 * 2 * 3 * 4),
        ("float[3] a, float[3,4] b", "MatMul(a, b)", "matmul", 12),
        ("float[3,2] a, float[4,3] b", "Gemm<transA=1, transB=1>(a, b)", "matmul", 24),
        (
            "float[5,2,3] a, float[5,3,4] b",
            'Einsum<equation="...ij,...jk->...ik">(a, b)',
            "matmul",
            120,
        ),
        (
            "float[2,3] a, float[3,4] b, float[4,5] c",
            'Einsum<equation="ij,jk,kl->il">(a, b, c)',
            "matmul",
            24 + 40,
        ),
        (
            "float[2,5,3,8] a, float[2,7,3,8] b",
            "export_model.WholeAttention<scale=1.0>(a, b, b)",
            "attention",
            3360,
        ),
        (
            "float[2,5,24] a, float[2,7,24] b",
            "com.microsoft.MultiHeadAttention<num_heads=3>(a, b, b)",
            "attention",
            3360,
        ),
        (
            "float[2,5,24] a, float[2,7,3,2,8] b",
            "com.microsoft.MultiHeadAttention<num_heads=3>(a, b)",
            "attention",
            3360,
        ),
        (
            "float[2,5,3,3,8] a",
            "com.microsoft.MultiHeadAttention<num_heads=3>(a)",
            "attention",
            2400,
        ),
    ],
)
def test_each_op(inputs, call, category, expected):
    count = count_macs(parse(f"({inputs}) => (float[] y) {{ y = {call} }}"), {})
    assert count.total == count.macs()[category] == expected
    assert not count.uncounted


def test_the_standard_attention_op():
    model = parse(
        "(float[2,3,5,8] a, float[2,3,7,8] b) => (float[] y) { y = com.microsoft.Attention(a, b, "
        "b) }"
    )
    model.opset_imports[""], model.graph[0].domain = 23, ""
    assert count_macs(model, {}).macs()["attention"] == 3360


def test_decomposed_attention_at_a_dynamic_size_but_not_a_classifier():
    model = parse(
        """(float[n,8] x) => (float[n,8] y, float[n,8] z) {
            t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)
            l = MatMul(x, w) m = Softmax(l) z = MatMul(m, w) }""",
        w=(8, 8),
    )
    assert count_macs(model, {"x": (5, 8)}).macs() == {
        "total": 1040,
        "conv": 0,
        "matmul": 640,
        "attention": 400,
    }


def test_a_scan_counts_each_step():
    model = parse(
        """(float[n,2,3] x) => (float[n,2,4] y) {
            y = Scan(x) <num_scan_inputs=1, body = b (float[2,3] i) => (float[2,4] o) { o = MatMul(i, w) }> }""",
        w=(3, 4),
    )
    assert count_macs(model, {"x": (5, 2, 3)}).total == 120


def test_what_cannot_be_counted_is_listed():
    model = parse(
        "(float[2,3] x) => (float[] y) { a = com.microsoft.Mystery(x) y = MatMul(a, w) }", w=(3, 4)
    )
    assert sorted(count_macs(model, {}).uncounted) == ["MatMul", "com.microsoft.Mystery"]


def test_fusing_never_makes_work_vanish(unet_export):
    portable, fused = (
        export_json("inspect", unet_export(*options)[0], "--shape", "batch=2")
        for options in [(), ("--fp16", "--optimize-for", "cuda")]
    )
    assert portable["macs"] == fused["macs"]
    assert portable["macs"]["attention"] == 2 * 2 * 64 * 64 * (64 + 77)
    assert (
        portable["flops"]
        == 2 * sum(portable["macs_by_module"].values())
        == 2 * sum(portable["macs_by_op"].values())
    )
    assert portable["uncounted"] == fused["uncounted"] == []
