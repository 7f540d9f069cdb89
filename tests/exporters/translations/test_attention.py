import numpy as np
import pytest
import torch
from helpers import Function, assert_close, exported, op_counts
from torch.nn.functional import scaled_dot_product_attention as sdpa

import export_model

TARGETS = ["portable", "cpu", "cuda", "coreml"]


def check(function, args, tmp_path, target="portable"):
    """Every target's graph gives PyTorch's values."""
    report = export_model.export(
        Function(function),
        args,
        tmp_path / "out",
        optimize_for=target,
        providers=["cpu"],
        min_psnr=110,
    )
    assert report.passed
    return report


@pytest.mark.parametrize("target", TARGETS)
def test_any_scale(tmp_path, target):
    scales = [None, 0.3, 1.0, 0.0, -0.3]
    check(
        lambda *qkv: [sdpa(*qkv, scale=s) for s in scales],
        tuple(torch.randn(3, 2, 3, 5, 8)),
        tmp_path,
        target,
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.filterwarnings("ignore::export_model.logs.ExportWarning")
def test_a_row_with_no_key_is_zero(tmp_path, target, kind):
    allowed = torch.rand(2, 1, 5, 5) > 0.3
    allowed[:, :, 2] = False
    mask = allowed if kind == "bool" else torch.randn(2, 1, 5, 5).masked_fill(~allowed, -torch.inf)
    args = (*torch.randn(3, 2, 3, 5, 8), mask)
    check(sdpa, args, tmp_path, target)
    output = export_model.load(tmp_path / "out", "cpu")(
        {f"input_{i}": x for i, x in enumerate(args)}
    )["output"]
    np.testing.assert_array_equal(output[:, :, 2], 0)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 4), (5, 7)],
        [(2, 5, 8), (2, 7, 8), (2, 7, 8), (2, 1, 7)],
        [(2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (3, 1, 5, 7)],
        [(2, 3, 2, 5, 8), (3, 1, 7, 8), (7, 8)],
        [(2, 3, 5, 8), (1, 3, 7, 8), (1, 3, 7, 8)],
        [(2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 6)],
        [(1, 3, 5, 8), (2, 3, 7, 8), (2, 1, 7, 8), (5, 7)],
        [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (2, 1, 1, 7)],
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_ranks_and_broadcasting(tmp_path, shapes, target):
    check(sdpa, tuple(torch.randn(shape) for shape in shapes), tmp_path, target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_causal_triangle_starts_top_left(tmp_path, target):
    args = (
        torch.zeros(1, 1, 2, 1),
        torch.randn(1, 1, 4, 1),
        torch.arange(1.0, 5).reshape(1, 1, 4, 1),
    )
    model = exported(
        lambda *qkv: sdpa(*qkv, is_causal=True),
        args,
        tmp_path / "out",
        optimize_for=target,
        providers=["cpu"],
    )
    assert_close(model(*args).ravel(), [1, 1.5])


def test_each_value_head_serves_a_run_of_query_heads(tmp_path):
    args = (
        torch.randn(1, 4, 1, 1),
        torch.randn(1, 2, 1, 1),
        torch.tensor([10.0, 20]).reshape(1, 2, 1, 1),
    )
    model = exported(lambda *qkv: sdpa(*qkv, enable_gqa=True), args, tmp_path / "out")
    assert_close(model(*args).ravel(), [10, 10, 20, 20])


def test_every_axis_may_be_dynamic(tmp_path):
    def function(*qkv):
        return sdpa(*qkv, is_causal=True)

    axes = dict.fromkeys(range(4), torch.export.Dim.DYNAMIC)
    model = exported(
        function, tuple(torch.randn(3, 2, 3, 5, 8)), tmp_path / "out", dynamic_shapes=[axes] * 3
    )
    args = torch.randn(3, 1, 2, 9, 4)
    assert_close(model(*args), function(*args), 1e-5)


@pytest.mark.parametrize("mutates", [False, True])
def test_a_view_after_attention_exports_and_the_transposes_cancel(tmp_path, mutates):
    def function(x):
        heads = x.view(2, 5, 3, 8).transpose(1, 2)
        y = sdpa(heads, heads, heads).transpose(1, 2).contiguous().view(2, 5, 24)
        return (y * 2).add_(1) if mutates else y

    check(function, (torch.randn(2, 5, 24),), tmp_path, "cpu")
    assert op_counts(tmp_path / "out")["Transpose"] == 0


def test_dropout_in_eval_mode_is_called_random(tmp_path):
    with pytest.raises(export_model.InputError, match="PyTorch model itself is random"):
        export_model.export(
            Function(lambda x: sdpa(x, x, x, dropout_p=0.1)).eval(),
            (torch.randn(1, 2, 3, 4),),
            tmp_path / "out",
        )
