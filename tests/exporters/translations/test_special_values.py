"""Translations on values that their example did not hold. PyTorch is the oracle."""

import math
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Function, exported, ops
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from export_model.passes.assertions import take_domain

NAN, INF = math.nan, math.inf


def check(folder, functions, example, *others, rtol=1e-5, atol=0, **options):
    """One export, whose file must then match PyTorch item by item on each of `others`."""

    def forward(*inputs):
        return tuple(tree_leaves([function(*inputs) for function in functions]))

    call = exported(forward, tuple(example), folder / "out", validate=False, **options)
    for inputs in others:
        for number, (ours, theirs) in enumerate(zip(call(*inputs), forward(*inputs), strict=True)):
            where = f"output {number}"
            if theirs.is_floating_point():
                np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=where, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, err_msg=where, strict=True)


def pairs(first, second, dtype=None):
    return torch.cartesian_prod(*(torch.tensor(x, dtype=dtype) for x in (first, second))).unbind(1)


def test_large_integers_are_exact(tmp_path):
    large = [0, 1, -1, 7, 2**24 + 1, -(2**24) - 1, 1_700_003_599, 2**53 + 1, -(2**60) - 3]
    x, y = pairs(large, [1, -2, 3, 41, 70, 3600, -(2**31) - 1])
    functions = [
        lambda x, y: [torch.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc")],
        lambda x, y: [torch.div(x, 3600, rounding_mode=mode) for mode in ("floor", "trunc")],
        lambda x, y: (
            x // y,
            x % y,
            x % 24,
            10**17 % y,
            x.fmod(y),
            x.int().div(7, rounding_mode="floor"),
        ),
        lambda x, y: (x**2, x**5, x**y, 31 ** y.abs(), x.int() ** 3),
        lambda x, y: (x.sum(), x.view(9, 7).sum(1), x.view(9, 7).prod(1, keepdim=True), y.prod()),
        lambda x, y: torch.full_like(x, 1700000123.0),
    ]
    check(tmp_path, functions, [torch.ones_like(x), torch.ones_like(y)], [x, y])


def test_floats_on_the_axes_and_at_infinity(tmp_path):
    values = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 100.0, -300.0, 3e6, INF, -INF, NAN]
    x, y = pairs(values, values)
    functions = [
        lambda x, y: (torch.atan2(x, y), torch.complex(x, y).angle(), x.angle(), x.sign()),
        lambda x, y: (x % y, x % 0.7, x // y, x.div(y, rounding_mode="floor")),
        lambda x, y: (torch.logaddexp(x, y), torch.logaddexp2(x, y), x.heaviside(y)),
        lambda x, y: (x.clamp(min=0), x.clamp(max=1), x.relu(), x.logit(0.01)),
        lambda x, y: [x.view(12, 12).diagonal(offset) for offset in (0, 2, -3)],
        lambda x, y: y.view(3, 4, 12).diagonal(1, 2, 0),
        lambda x, y: torch.baddbmm(x.view(1, 12, 12), *[torch.ones(1, 12, 12)] * 2, beta=0),
    ]
    check(tmp_path, functions, torch.randn(2, 144), [x, y], atol=1e-7)


def test_tails_keep_their_digits(tmp_path):
    functions = [
        lambda x: (x.sigmoid().log(), (x.sigmoid() * 0.5 + 1e-12).log(), x.sigmoid() ** 0.5),
        lambda x: (x.sigmoid().split([1, 3], 1)[1].log(), x.sigmoid().chunk(2, 1)[1].log()),
        lambda x: (p := x.sigmoid()) / p.sum(1, keepdim=True),
        lambda x: (x.softmax(0).log(), F.softplus(x), x.double().sigmoid()),
        lambda x: (x.erfc(), torch.special.erfcx(x), torch.special.log_ndtr(x)),
    ]
    x = torch.linspace(-40, 40, 200).view(50, 4)
    check(tmp_path, functions, [torch.randn(50, 4)], [x], rtol=2e-5, atol=1e-30)


def test_activations_and_pooling_keep_their_plain_ops(tmp_path):
    def forward(m, x):
        x = F.max_pool2d(m.conv(x / 255), 2)
        x = x + F.silu(x) * x.mean((2, 3), keepdim=True).sigmoid()
        return x / (x.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()

    module = Function(forward, conv=torch.nn.Conv2d(2, 4, 3))
    axes = ({0: "batch", 2: "height", 3: "width"},)
    exported(
        module, (torch.randn(2, 2, 8, 9),), tmp_path / "out", dynamic_shapes=axes, validate=False
    )
    model = ir.load(tmp_path / "out" / "model.onnx")
    take_domain(model)  # with its assertions
    counts = Counter(ops(model))
    assert (counts["Sigmoid"], counts["ReduceMean"]) == (2, 2)
    assert not counts.keys() & {"Cast", "Exp", "IsNaN", "Where"}


def test_nan_wins_in_maxima_and_minima(tmp_path):
    x = torch.randn(5, 70)
    x[0, 3], x[1, 0], x[2, 69], x[2, 5], x[2, 6], x[3, 7] = NAN, NAN, NAN, INF, -INF, INF
    functions = [
        lambda x: (
            x.amax(1),
            x.amin(0, keepdim=True),
            x.max(),
            x.max(1),
            x.min(0),
            x.aminmax(dim=1),
        ),
        lambda x: (x.argmax(1), x.argmin(1), x.argmax(), x.norm(INF, 1), x.sort(1).values),
        lambda x: F.adaptive_max_pool1d(x, 3),
    ]
    check(tmp_path, functions, [torch.randn(5, 70)], [x], [torch.randn(5, 70).round()])


def test_nan_that_the_model_makes_survives_pooling_and_scattering(tmp_path):
    groups = torch.tensor([[0, 0, 1, 1, 2, 2]])
    functions = [
        lambda x: F.max_pool1d(x.log(), 3, 2, 1),
        lambda x: torch.zeros(1, 3).scatter_reduce(1, groups, x.sqrt(), "amax"),
    ]
    check(tmp_path, functions, [torch.rand(1, 6)], [torch.tensor([[-1.0, 2, 3, 4, 5, -6]])])


def test_the_mean_of_an_empty_axis_is_nan(tmp_path):
    functions = [
        lambda x, s: (x[s > 0].mean(0), x[s > 0].mean(), x[s > 0].var(0), x[s > 0].sum(0)),
        lambda x, s: (F.mse_loss(kept := x[s > 0], kept * 2), x[1:].mean(0), x[s > 0].mean(1)),
    ]
    example = [torch.randn(6, 4), torch.randn(6)]
    others = [example, [example[0], -torch.ones(6)], [torch.randn(1, 4), -torch.ones(1)]]
    check(tmp_path, functions, example, *others, atol=1e-6, dynamic_shapes=({0: "n"}, {0: "n"}))


def test_long_sums_keep_their_digits(tmp_path):
    functions = [
        lambda x: (x.mean(0), x.sum(0), x.T.mean(1), x.std(0), x.cumsum(0)),
    ]
    long = torch.randn(1_000_000, 2) + 100
    check(tmp_path, functions, [long[:9]], [long], rtol=2e-6, dynamic_shapes=({0: "n"},))


def test_float64_keeps_python_numbers_whole(tmp_path):
    n = 1700000123.1
    functions = [
        lambda x: (torch.full_like(x, n), x.new_full((2,), n), torch.full((2,), n, dtype=x.dtype)),
        lambda x: (x.masked_fill(x > 1, n), x.clone().fill_(n), torch.where(x > 1, n, x)),
        lambda x: (F.pad(x, (1, 1), value=n), x.clone().masked_fill_(x > 1, n), x.where(x > 1, n)),
        lambda x: (x + n, n - x, x * n, x / n, n / x, x % 0.1, x // 0.1, x**0.1, 1.1**x, x > 0.1),
        lambda x: (
            x.add(x, alpha=n),
            x.sub(x, alpha=0.1),
            x.addcmul(x, x, value=n),
            x.lerp(2 * x, 0.1),
        ),
        lambda x: (x.clamp(0.3, 2.1), x.clamp(min=n), x.clamp_max(0.3), F.leaky_relu(-x, 0.1)),
        lambda x: (
            x.deg2rad(),
            x.rad2deg(),
            x.log2(),
            x.log10(),
            x.sinc(),
            x.isclose(x + 0.1, 0, 0.1),
        ),
        lambda x: (
            F.threshold(x, 0.3, n),
            (x * NAN).nan_to_num(n),
            x.index_fill(0, torch.tensor([1]), n),
        ),
        lambda x: (x.scatter(0, torch.tensor([1]), n), torch.arange(0, 1, 0.1, dtype=x.dtype)),
    ]
    x = torch.tensor([0.1, 0.25, 1.5, 2.7], dtype=torch.float64)
    check(tmp_path, functions, [x + 1], [x], rtol=1e-14)


def test_a_negative_index_fails_where_pytorch_raises(tmp_path):
    lookups = [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(0, i.int()),
        lambda x, i: x[:, 0].gather(0, i),
        lambda x, i: x[:, 0].scatter(0, i, 1.0),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: F.one_hot(i, 5),
    ]

    def forward(x, indices, last):
        wrapping = x[last], x.take(last), x.put(last, x[0, :2]), x.index_fill(0, last, 2.0)
        return (*(f(x, i) for f, i in zip(lookups, indices, strict=True)), *wrapping)

    x, indices, last = torch.randn(5, 3), torch.tensor([[0, 4]] * 6), torch.tensor([-1, 1])
    call = exported(forward, (x, indices, last.abs()), tmp_path / "out", validate=False)
    for ours, theirs in zip(call(x, indices, last), forward(x, indices, last), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6)
    for row in range(len(lookups)):
        negative = indices.clone()
        negative[row, 1] = -1
        with pytest.raises((IndexError, RuntimeError)):
            forward(x, negative, last)
        with pytest.raises((Fail, InvalidArgument), match=r"out of data bounds|Out of range"):
            call(x, negative, last)


def test_a_singular_matrix_is_reported_as_pytorch_reports_it(tmp_path):
    singular = torch.tensor([[[1.0, 2], [2, 4]], [[0, 1], [0, 1]], [[1, 0], [0, 1]]])
    functions = [lambda a: torch.linalg.inv_ex(a).info, lambda a: torch.linalg.lu_factor_ex(a).info]
    check(tmp_path, functions, [torch.randn(3, 2, 2)], [singular])


def test_digamma_follows_the_sign_of_zero(tmp_path):
    check(
        tmp_path,
        [torch.digamma, torch.neg],
        [torch.rand(2) + 1],
        [torch.tensor([0.0, -0.0])],
        atol=1e-6,
    )
