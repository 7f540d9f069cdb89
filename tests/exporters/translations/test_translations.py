"""Our translations against PyTorch, at other sizes than the traced one. Each group is one export."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import exported
from torch.nn import functional as F

import export_model
from export_model.exporters.torch_source import TorchSource

SIZES = (2, 3, 7, 12, 31, 50)


def check(folder, functions, make, sizes, traced, axes, tolerance=2e-5, retrace=False):
    """`make(*sizes)` gives the inputs. Every size must be accepted, and must match.

    An export traces again outside a guard in order to drop it, which can triple its time. Here it
    does so only with `retrace`, which is needed where a guard excludes one of `sizes`.
    """

    def forward(*inputs):
        return tuple(torch.utils._pytree.tree_leaves([f(*inputs) for f in functions]))

    guards_at = TorchSource.guards_at if retrace else lambda source, sample: None
    with mock.patch.object(TorchSource, "guards_at", guards_at):
        call = exported(forward, make(*traced), folder / "out", dynamic_shapes=axes)
    assert not any("TorchScript" in note for note in call.report.notes)
    loaded = export_model.load(folder / "out")
    for each in sizes:
        inputs = make(*each)
        loaded({port.name: x for port, x in zip(loaded.inputs, inputs, strict=True)})
        for number, (ours, theirs) in enumerate(zip(call(*inputs), forward(*inputs), strict=True)):
            peak = theirs.double().nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
            atol, where = tolerance * peak, f"output {number} at {each}"
            np.testing.assert_allclose(ours, theirs, 0, atol, err_msg=where, strict=True)


def on_images(folder, functions, sizes=SIZES, **options):
    def make(height, width):
        return (torch.randn(1, 2, height, width),)

    pairs = itertools.product(sizes, sizes[::-2])
    check(folder, functions, make, pairs, (10, 13), ({2: "height", 3: "width"},), **options)


@pytest.mark.slow
def test_adaptive_and_area_pooling(tmp_path):
    functions = [
        lambda x: F.adaptive_avg_pool2d(x, (7, 5)),
        lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
        lambda x: F.adaptive_avg_pool1d(x[0], 4),
        lambda x: F.adaptive_avg_pool3d(x[None], (3, 2, 4)),
        lambda x: F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        lambda x: F.adaptive_max_pool2d(x, (x.shape[2] // 2, 3)),
        lambda x: F.interpolate(x, size=(5, 9), mode="area"),
        lambda x: F.interpolate(x, scale_factor=0.6, mode="area"),
    ]
    on_images(tmp_path, functions)


def test_average_pooling_with_a_divisor_or_a_ceiling(tmp_path):
    functions = [
        lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 2, 3, 1, ceil_mode=True),
    ]
    on_images(tmp_path, functions, retrace=True)


@pytest.mark.parametrize(
    "options",
    [
        [{"mode": "nearest"}, {"mode": "nearest-exact"}],
        [{"mode": "bilinear"}, {"mode": "bicubic"}, {"mode": "bilinear", "align_corners": True}],
        [{"mode": "bilinear", "antialias": True}, {"mode": "bicubic", "antialias": True}],
    ],
)
@pytest.mark.slow
def test_resizing(tmp_path, options):
    amounts = [{"scale_factor": (0.7, 1.3)}, {"scale_factor": 2}, {"size": (7, 21)}]
    pairs = itertools.product(options, amounts)
    functions = [lambda x, k=a | b: F.interpolate(x, **k) for a, b in pairs]
    on_images(tmp_path, functions, retrace={"mode": "bilinear"} in options)


def test_kernels_as_large_as_a_dynamic_axis(tmp_path):
    functions = [
        lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, kernel_size=x.size()[2:])),
        lambda x: (F.avg_pool1d(x[0], x.shape[3]), F.max_pool1d(x.flatten(2), x[0, 0].numel())),
        lambda x: F.max_pool2d(x, (x.shape[2], 2), stride=1),
        lambda x: F.avg_pool3d(x[None], (2, x.shape[2], 2), (1, x.shape[2], 2), (0, 0, 1)),
    ]
    on_images(tmp_path, functions)


def test_affine_grids(tmp_path):
    theta = torch.randn(1, 2, 3)

    def warp(x, corners):
        grid = F.affine_grid(theta, x.shape, align_corners=corners)
        return grid, F.grid_sample(x.cumsum(-1), grid, align_corners=corners)

    on_images(tmp_path, [lambda x: warp(x, False), lambda x: warp(x, True)], SIZES[:-1])


def test_fourier_transforms_and_back(tmp_path):
    functions = [
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * (0.5 + 1j), s=x.shape[-2:]),
        lambda x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho").conj()),
        lambda x: torch.view_as_real(torch.fft.ifft(torch.fft.fft(x, dim=2) + 1, dim=3)),
        lambda x: torch.fft.fft2(x).abs(),
        lambda x: (torch.fft.hfft(x, dim=2), torch.fft.hfft2(x), torch.fft.ihfft(x).imag * 2),
        lambda x: torch.fft.hfftn(torch.fft.ihfft2(x, norm="forward") * 1j, (4, 5), norm="ortho"),
    ]
    on_images(tmp_path, functions, SIZES[1:])


def test_stft_and_back(tmp_path):
    window = torch.hann_window(32)

    def there_and_back(x, **options):
        spectrum = torch.stft(x, 32, 8, window=window, return_complex=True)
        return spectrum.abs(), torch.istft(spectrum * (1 + 0.5j), 32, 8, window=window, **options)

    functions = [there_and_back, lambda x: there_and_back(x, length=x.shape[1])[1]]
    sizes, axes = [(1, 40), (3, 101), (2, 999)], ({0: "batch", 1: "samples"},)
    check(tmp_path, functions, lambda *shape: (torch.randn(shape),), sizes, (2, 203), axes)


def on_rows(folder, functions):
    """Few distinct values, so that there are ties."""

    def make(rows, columns):
        return torch.randint(-4, 5, (rows, columns)) / 4, torch.randint(rows, (rows, columns))

    axes = ({0: "rows", 1: "columns"},) * 2
    check(folder, functions, make, [(2, 2), (3, 8), (9, 2), (17, 65)], (5, 6), axes)


def test_scatters_that_reduce(tmp_path):
    ways = itertools.product(("sum", "prod", "mean", "amax", "amin"), (True, False))
    functions = [
        lambda x, i, way=way, own=own: x.scatter_reduce(0, i, x.flip(1), way, include_self=own)
        for way, own in ways
    ]
    on_rows(tmp_path, [*functions, lambda x, i: x.index_add(0, i[:, 0], x, alpha=2)])


def test_bags_of_embeddings(tmp_path):
    def make(count):
        offsets = torch.tensor([0, 1, 1, 2])  # the second bag is empty
        return torch.randint(6, (count,)), offsets, torch.randn(6, 4), torch.randn(count)

    functions = [
        lambda i, o, w, _, mode=mode, skip=skip: F.embedding_bag(
            i, w, o, mode=mode, padding_idx=skip
        )
        for mode, skip in itertools.product(("sum", "mean", "max"), (None, 2, -1))
    ]
    functions += [
        lambda i, o, w, s: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=s),
        lambda i, o, w, s: F.embedding_bag(torch.stack([i, 5 - i]), w, mode="max"),
        lambda i, o, w, s: F.embedding_bag(i, w.clone(), o, max_norm=1.5, mode="max"),
        lambda i, o, w, s: F.embedding_bag(
            i, w, F.pad(o, (0, 1)) + (torch.arange(5) == 4) * i.shape[0], include_last_offset=True
        ),
    ]
    axes = ({0: "count"}, None, None, {0: "count"})
    check(tmp_path, functions, make, [(3,), (7,), (31,)], (10,), axes)


def test_3d_convolutions_with_no_bias(tmp_path):
    kernel = torch.randn(4, 1, 1, 2, 2)
    functions = [
        lambda x: F.conv3d(x[None], kernel),
        lambda x: F.conv3d(x, kernel, stride=(1, 2, 1), padding=1),
        lambda x: F.conv3d(x[:, :, None], kernel, groups=2),
    ]
    on_images(tmp_path, functions, SIZES[1:])


def test_ellipses_of_unlike_lengths(tmp_path):
    functions = [
        lambda x: torch.einsum("...ij,...j->...i", x, x[0, 0, 0]),
        lambda x: torch.einsum("...ij,...kj", x, x[0]),
        lambda x: torch.einsum("...ik, ...k -> i", x, x[0, :, :1]),
        lambda x: torch.einsum("a...j->j", x),
    ]
    on_images(tmp_path, functions)


def test_ranges_of_fractions(tmp_path):
    functions = [
        lambda x: torch.arange(0.1, 1.1) * x[0],
        lambda x: torch.arange(0.1, -7.9, -4.0) * x[0],
        lambda x: torch.arange(0, 1, 1 / x.shape[0]),
        lambda x: torch.arange(0.5, x.shape[0]) * x,
    ]
    sizes = [(size,) for size in range(2, 110)]
    check(tmp_path, functions, lambda size: (torch.randn(size),), sizes, (10,), ({0: "size"},))


def test_tables_of_a_dynamic_length(tmp_path):
    makers = [
        torch.hann_window,
        lambda n: torch.hamming_window(n, periodic=False),
        lambda n: torch.fft.fftfreq(n, 0.5),
        lambda n: torch.fft.rfftfreq(n, 1 / n),
        lambda n: torch.logspace(0, 3, n, base=2),
        lambda n: F.one_hot(torch.arange(n) // 2, n),
    ]
    functions = [lambda x, make=make: make(x.shape[0]) for make in makers]
    sizes = [(size,) for size in (1, *SIZES)]
    check(tmp_path, functions, lambda size: (torch.randn(size),), sizes, (10,), ({0: "size"},))


def test_a_size_as_an_operand_of_a_narrower_type(tmp_path):
    functions = [
        lambda x, i: (i * (x.shape[1] / 4), i - (x.shape[1] - 1) / 2, (x > 0) * x.shape[1]),
        lambda x, i: (i % (x.shape[1] / 4), i // (x.shape[1] / 4), x.shape[1] ** i.clamp(max=3)),
        lambda x, i: (x.cos() ** x.shape[1], x.scatter(0, i[:1], x.shape[1])),
    ]
    on_rows(tmp_path, functions)


@pytest.mark.parametrize("function", [torch.log1p, torch.expm1])
def test_small_values_keep_their_digits(tmp_path, function):
    small = torch.logspace(-20, 1, 64)
    x = torch.cat([small, -small, torch.tensor([0, -1, 100, math.inf, -math.inf, math.nan])])
    call = exported(function, (torch.randn_like(x) / 1e6,), tmp_path / "out")
    np.testing.assert_allclose(call(x), function(x), rtol=1e-6)


def test_sorted_search(tmp_path):
    functions = [
        lambda x, i: torch.searchsorted(x.sort().values, x),
        lambda x, i: torch.searchsorted(x[0].sort().values, x, right=True, out_int32=True),
        lambda x, i: torch.searchsorted(x, x + 0.1, sorter=x.argsort()),
        lambda x, i: torch.bucketize(x, torch.tensor([-0.5, 0, 0, 0.75])),
        lambda x, i: torch.isin(i, i[0] + 1),
    ]
    on_rows(tmp_path, functions)


def test_statistics(tmp_path):
    functions = [
        lambda x, i: (x.median(), x.median(1).values, x.quantile(0.3, 0), x.kthvalue(2).values),
        lambda x, i: (torch.var_mean(x, 1), torch.std_mean(x + 100, 0, correction=0)),
        lambda x, i: torch.where(i == 0, torch.nan, x).nanmedian(1).values,
        lambda x, i: (torch.cdist(x, x + 1), torch.cdist(x, -x, 1.0), x.mode(1).values),
    ]
    on_rows(tmp_path, functions)


def test_running_and_selecting_ops(tmp_path):
    functions = [
        lambda x, i: (x.cumprod(1), x.cummax(1), x.cummin(0), x.logcumsumexp(1)),
        lambda x, i: (x.masked_select(i > 0), x.masked_select(x > 9)),
        lambda x, i: (x.repeat_interleave(x.shape[1], 0), x.T[i[0].int() % 2]),
        lambda x, i: (x * max(*x.shape, 4), torch.as_tensor(x.shape[0])),
        lambda x, i: x.masked_scatter(i > 0, x.flip(0)),
    ]
    on_rows(tmp_path, functions)


def test_booleans_and_narrow_integers(tmp_path):
    functions = [
        lambda x, i: ((x > 0).masked_fill(i > 0, False), torch.where(i > 0, i > 0, x > 0)),
        lambda x, i: ((x > 0) + (i > 0), (x > 0).mT, (x > 0).sort(dim=1).values, (i > 0).unique()),
        lambda x, i: (i.short().clamp(min=0), i.short().argmax(1), i.to(torch.int8).tril()),
        lambda x, i: (i.long().floor(), i.int().round(), i.long().isnan(), (x > 0).isfinite()),
    ]
    on_rows(tmp_path, functions)


def test_a_python_number_keeps_its_digits_beside_float64(tmp_path):
    x = torch.tensor([0, 0.3, -0.5])
    call = exported(lambda x: (x.double().clamp(min=1e-300), x.erfinv()), (x,), tmp_path / "out")
    floor, inverse = call(x)
    assert floor[0] == 1e-300
    np.testing.assert_allclose(inverse, x.erfinv(), rtol=1e-6)


def with_diagonal(x):
    x[1:, : x.shape[1] // 2 + 1].fill_diagonal_(7)
    return x


def test_arithmetic_on_sizes(tmp_path):
    functions = [
        lambda x, i: F.pad(x, (0, -(-x.shape[1] // 3) * 3 - x.shape[1])),
        lambda x, i: x[:, : round(x.shape[1] * 0.5)] / math.sqrt(x.shape[1]),
        lambda x, i: (x.roll((-4, x.shape[1] // 2), (0, 1)), torch.fft.fftshift(x), x.roll(9)),
        lambda x, i: F.scaled_dot_product_attention(*[x[None]] * 3, scale=0.3 / x.shape[0]),
        lambda x, i: with_diagonal(x.clone()),
        lambda x, i: torch.cat([x, i]).split(x.shape[0]),
        lambda x, i: torch.cat([x, i, with_diagonal(x.clone())]).chunk(3),
        lambda x, i: torch.split(torch.cat([x, i, x[:, :1]], 1)[:, 1:], x.shape[1], dim=-1),
    ]
    on_rows(tmp_path, functions)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (torch.lu_unpack, torch.linalg.lu_factor(torch.randn(3, 5, 4))),
        (
            lambda x, mean, var: torch.native_batch_norm(x, None, None, mean, var, True, 0, 1e-5),
            (torch.randn(3, 5, 4), torch.zeros(5), torch.ones(5)),
        ),
    ],
)
def test_axes_that_pytorch_does_not_check_are_tied(tmp_path, function, example):
    """Tried at unequal sizes, these kernels corrupt the process's memory."""
    axes = tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in example)
    call = exported(function, tuple(example), tmp_path / "out", dynamic_shapes=axes)
    first, second = call.report.inputs[:2]
    assert isinstance(second.shape[0], str) and second.shape[0] in first.shape


def test_one_chunk_and_fewer_than_were_asked_for(tmp_path):
    on_rows(tmp_path, [lambda x, i: (x.chunk(1, 1), x[:, :1].expand(-1, 5).cumsum(1).chunk(4, 1))])
