import numpy as np
import pytest
import torch
from helpers import assert_close, exported


def test_tensor_ends_give_exactly_n_values(tmp_path):
    counts = (1, 2, 10, 100)
    model = exported(
        lambda x: [torch.linspace(x[0], x[1], n) for n in counts],
        (torch.tensor([0.0, 1]),),
        tmp_path / "out",
    )
    for ends in torch.tensor([[0.1, 0.7], [5, -3], [2, 2], [-1e-3, 1e4]]):
        for n, actual in zip(counts, model(ends), strict=True):
            assert_close(actual, torch.linspace(*ends, n))
            assert (actual[0], actual[-1]) == (ends[0], ends[int(n > 1)])


def test_a_dynamic_count_stays_dynamic(tmp_path):
    shapes = ({0: torch.export.Dim("n")},)
    model = exported(
        lambda x: torch.linspace(-2, 2, x.shape[0]),
        (torch.zeros(5),),
        tmp_path / "out",
        dynamic_shapes=shapes,
    )
    for n in range(65):
        actual = model(torch.zeros(n))
        assert_close(actual, torch.linspace(-2, 2, n))
        assert list(actual[-1:]) == {0: [], 1: [-2]}.get(n, [2])


def test_an_end_may_be_a_dynamic_size(tmp_path):
    shapes = ({0: torch.export.Dim("n")},)
    model = exported(
        lambda x: torch.linspace(0, x.shape[0] - 1, steps=3),
        (torch.zeros(5),),
        tmp_path / "out",
        dynamic_shapes=shapes,
    )
    np.testing.assert_array_equal(model(torch.zeros(9)), [0, 4, 8])


@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "int64", "int32", "int16", "int8", "uint8"]
)
def test_every_dtype_matches_pytorch(tmp_path, dtype):
    cases = [(0.1, 100.7, 7), (99, 3, 12), (1, 2, 0), (4.5, 9, 1), (0, 1, 3000), (0, 100, 3000)]

    def function(x):
        kind = getattr(torch, dtype)
        return [torch.linspace(*case, dtype=kind) for case in cases] + [
            torch.linspace(x[0], x[1], 11, dtype=kind)
        ]

    x = torch.tensor([1.25, 77.5])
    for actual, expected in zip(
        exported(function, (x,), tmp_path / "out")(x), function(x), strict=True
    ):
        assert actual.dtype == dtype
        assert_close(actual, expected, 1e-15 if dtype == "float64" else 0)


def test_two_million_steps_stay_finite_and_exact_under_fp16(tmp_path):
    x = torch.zeros(1)
    model = exported(
        lambda x: torch.linspace(1, 2e6, 2_000_000) + x, (x,), tmp_path / "out", fp16=True
    )
    np.testing.assert_array_equal(model(x), np.arange(1, 2_000_001))
    assert model.report.precision.regions
