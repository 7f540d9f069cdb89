import numpy as np
import pytest
import torch
from helpers import assert_close, check_untouched, feeds, ops, parse, run

from export_model.passes.lowering.attention import LowerAttention
from export_model.passes.lowering.group_norm import LowerGroupNorm


@pytest.mark.parametrize("last", [0, 1])
def test_group_norm_keeps_the_variance_of_data_with_a_large_mean(last):
    gamma, beta, x = torch.randn(8), torch.randn(8), torch.randn(2, 8, 8, 8) + 1000
    model = parse(
        f"(float[n,8,8,8] x) => (float[n,8,8,8] y) {{ y = export_model.GroupNorm<groups=2, "
        f"epsilon=1e-5, channels_last={last}>(x, g, b) }}",
        g=gamma.numpy(),
        b=beta.numpy(),
    )
    assert LowerGroupNorm()(model).modified
    assert "Transpose" not in ops(model)
    expected = torch.nn.functional.group_norm(x.double(), 2, gamma.double(), beta.double())
    order = (0, 2, 3, 1) if last else (0, 1, 2, 3)
    assert_close(
        run(model, {"x": x.permute(order).contiguous().numpy()})[0], expected.permute(order), 1e-4
    )


def test_unmasked_attention_is_two_matmuls_and_a_softmax():
    model = parse(
        "(float[2,5,3,4] x) => (float[2,5,3,4] y) { y = export_model.WholeAttention<scale=0.5>(x, "
        "x, x) }"
    )
    assert LowerAttention()(model).modified
    assert [op for op in ops(model) if op != "Transpose"] == ["Mul", "MatMul", "Softmax", "MatMul"]
    x = torch.from_numpy(feeds(model)["x"]).transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x).transpose(1, 2)
    assert_close(run(model, feeds(model))[0], expected)


@pytest.mark.parametrize("step", [LowerAttention, LowerGroupNorm])
def test_ops_of_the_same_name_in_another_domain_stay(step):
    text = """(float[1,2,2,4] x) => (float[1,2,2,4] y) {
        a = com.microsoft.GroupNorm<groups=2, activation=0>(x, g, g) y = com.microsoft.Attention<num_heads=1>(a, g) }"""
    check_untouched(step, parse(text, g=np.ones(4, np.float32)))
