"""Linear algebra: `einsum`, `baddbmm`, and factorizing, solving and inverting small matrices.

ONNX has no op for the last three, so each algorithm is unrolled, with one step for each row. The
batch may be dynamic, and the matrix's own size may not.
"""

from __future__ import annotations

import string
from collections.abc import Sequence

import torch
from torch import Tensor

from export_model.errors import InputError
from export_model.exporters.translations.shapes import known, require_equal
from export_model.exporters.translations.tables import aten, decomposes

_MAX_ROWS = 64


def _unrolled_range(size: int) -> range:
    if size > _MAX_ROWS:
        raise InputError(
            f"The model factorizes or inverts a matrix of {size} rows. ONNX has no op for that, "
            f"and the algorithm is unrolled for {_MAX_ROWS} rows at most.",
            "If the matrix is constant, compute the result in __init__. Else pass it as an input.",
        )
    return range(int(size))


def _shorter_side(a: Tensor) -> int:
    """Return the matrix's shorter side. This specializes both sides to their traced sizes."""
    return min(int(size) for size in a.shape[-2:])


def _eye(like: Tensor, rows: int, columns: int) -> Tensor:
    return (torch.arange(rows)[:, None] == torch.arange(columns)).to(like.dtype)


def _first_zero_pivot(lu: Tensor) -> Tensor:
    """Return LAPACK's `info`: the first zero pivot, counted from 1, or 0 if there is none."""
    is_zero = (lu.diagonal(dim1=-2, dim2=-1) == 0).int()
    return ((is_zero.argmax(-1) + 1) * is_zero.amax(-1)).int()


@decomposes(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], **_: object) -> Tensor:
    """Expand ellipses into letters. In ONNX, each has equally many axes, and none is summed."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [x.ndim - len(term) + len("...") for term, x in zip(terms, operands, strict=True)]
    used = {count for term, count in zip(terms, counts, strict=True) if "..." in term}
    if not arrow:
        result = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    if not used or (len(used) == 1 and "..." in result):
        return NotImplemented
    axes = "".join(x for x in string.ascii_letters if x not in equation)[: max(used)]
    terms = [x.replace("...", axes[len(axes) - n :]) for x, n in zip(terms, counts, strict=True)]
    return torch.einsum(f"{','.join(terms)}->{result.replace('...', axes)}", *operands)


@decomposes(aten.baddbmm.default)
def baddbmm(
    x: Tensor, first: Tensor, second: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Ignore `x` where `beta` is 0, as PyTorch does, since it may hold NaN."""
    if not known(beta == 0) and first.dtype != torch.float64:
        return NotImplemented
    product = torch.bmm(first, second) * alpha
    return product if known(beta == 0) else product + x * beta


@decomposes(aten._linalg_check_errors.default)
def _skip_error_check(*_: object, **__: object) -> None:
    """Drop the check. Where PyTorch raises on a singular matrix, the graph gives inf or NaN."""


@decomposes(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    rows, steps = torch.arange(a.shape[-1])[:, None], _unrolled_range(a.shape[-1])
    for k in reversed(steps) if upper else steps:
        solved = b[..., k : k + 1, :]
        solved = solved if unitriangular else solved / a[..., k : k + 1, k : k + 1]
        rest = torch.where(rows < k if upper else rows > k, b - a[..., k : k + 1] * solved, b)
        b = torch.where(rows == k, solved, rest)
    return b


@decomposes(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@decomposes(aten.linalg_cholesky.default)
@decomposes(*[aten.cholesky.default] if hasattr(aten, "cholesky") else [])  # gone in torch 2.14
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    rest, rows, columns = a.mT if upper else a, torch.arange(a.shape[-1])[:, None], []
    for k in _unrolled_range(a.shape[-1]):
        column = rest[..., k : k + 1] / rest[..., k : k + 1, k : k + 1].sqrt()
        columns.append(torch.where(rows >= k, column, 0))
        rest = rest - columns[-1] * columns[-1].mT
    lower = torch.cat(columns, -1)
    return lower.mT if upper else lower


@decomposes(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@decomposes(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(_eye(factor, *factor.shape[-2:]), factor, upper)


def _swap_rows(x: Tensor, k: int, other: Tensor) -> Tensor:
    """Exchange row k with another, whose index has the shape [..., 1, 1]."""
    rows = torch.arange(x.shape[-2])[:, None]
    order = torch.where(rows == k, other, torch.where(rows == other, k, rows))
    return x.gather(-2, order.expand(x.shape))


@decomposes(aten.linalg_lu_factor_ex.default, aten._lu_with_info.default)
def lu_factor(a: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor, Tensor]:
    """Return both factors in one matrix, the pivot rows counted from 1, and LAPACK's `info`."""
    rows, columns, pivots = torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1]), []
    for k in _unrolled_range(_shorter_side(a)):
        pivots.append(torch.where(rows >= k, a[..., k : k + 1].abs(), -1).argmax(-2, keepdim=True))
        a = _swap_rows(a, k, pivots[-1])
        pivot = a[..., k : k + 1, k : k + 1]
        ratios = a[..., k : k + 1] / torch.where(pivot == 0, 1, pivot)
        below = torch.where(columns == k, ratios, a - ratios * a[..., k : k + 1, :])
        a = torch.where((rows > k) & (columns >= k), below, a)
    return a, torch.cat(pivots, -1).squeeze(-2).int() + 1, _first_zero_pivot(a)


def _permutation(lu: Tensor, pivots: Tensor) -> Tensor:
    """Return the permutation matrix that the pivots describe."""
    require_equal(pivots.shape, (*lu.shape[:-2], _shorter_side(lu)))
    rows = lu.shape[-2]
    result = _eye(lu, rows, rows).expand(*pivots.shape[:-1], rows, rows)
    for k in _unrolled_range(pivots.shape[-1]):
        result = _swap_rows(result, k, pivots[..., k, None, None].long() - 1)
    return result


@decomposes(aten.lu_unpack.default)
def lu_unpack(
    lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    rank, empty = _shorter_side(lu), lu.new_zeros(0)
    factors = lu[..., :rank].tril(-1) + _eye(lu, lu.shape[-2], rank), lu[..., :rank, :].triu()
    permutation = _permutation(lu, pivots).mT if unpack_pivots else empty
    return (permutation, *factors) if unpack_data else (permutation, empty, empty)


@decomposes(aten.linalg_lu_solve.default)
def lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    permutation = _permutation(lu, pivots)
    if adjoint:
        halfway = solve_triangular(lu.mT, b, upper=False)
        return permutation.mT @ solve_triangular(lu.mT, halfway, upper=True, unitriangular=True)
    halfway = solve_triangular(lu, permutation @ b, upper=False, unitriangular=True)
    return solve_triangular(lu, halfway, upper=True)


@decomposes(aten.linalg_solve.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    x = lu_solve(*lu_factor(a)[:2], b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x


@decomposes(aten.inverse.default, aten.linalg_inv.default)
def inverse(a: Tensor) -> Tensor:
    return lu_solve(*lu_factor(a)[:2], _eye(a, *a.shape[-2:]))


@decomposes(aten.linalg_inv_ex.default)
def inv_ex(a: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    return inverse(a), lu_factor(a)[2]


def _apply_reflector(x: Tensor, reflectors: Tensor, tau: Tensor, k: int) -> Tensor:
    rows = torch.arange(reflectors.shape[-2])[:, None]
    normal = torch.where(rows > k, reflectors[..., k : k + 1], (rows == k).to(x.dtype))
    return x - tau[..., k, None, None] * normal * (normal.mT @ x)


@decomposes(aten.geqrf.default)
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return R with the Householder reflectors below it, and `tau`. The signs are LAPACK's."""
    rows, columns, tau = torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1]), []
    for k in _unrolled_range(_shorter_side(a)):
        top, tail = a[..., k : k + 1, k : k + 1], torch.where(rows > k, a[..., k : k + 1], 0)
        tail_square = (tail * tail).sum(-2, keepdim=True)
        length = (top * top + tail_square).sqrt()
        diagonal = torch.where(tail_square == 0, top, torch.where(top < 0, length, -length))
        tau.append(torch.where(tail_square == 0, 0, 1 - top / diagonal)[..., 0])
        tail = tail / torch.where(tail_square == 0, 1, top - diagonal)
        column = torch.where(rows > k, tail, torch.where(rows == k, diagonal, a[..., k : k + 1]))
        a = torch.where(columns == k, column, a)
        a = torch.where(columns > k, _apply_reflector(a, a, torch.cat(tau, -1), k), a)
    return a, torch.cat(tau, -1)


@decomposes(aten.ormqr.default)
def ormqr(
    reflectors: Tensor, tau: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if not left:
        return ormqr(reflectors, tau, x.mT, transpose=not transpose).mT
    steps = _unrolled_range(tau.shape[-1])
    for k in steps if transpose else reversed(steps):
        x = _apply_reflector(x, reflectors, tau, k)
    return x.clone()


@decomposes(aten.linalg_qr.default)
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    reflectors, tau = geqrf(a)
    rank = a.shape[-2] if mode == "complete" else _shorter_side(a)
    q = a.new_zeros(0) if mode == "r" else ormqr(reflectors, tau, _eye(a, a.shape[-2], rank))
    return q, reflectors[..., :rank, :].triu()


@decomposes(aten.linalg_matrix_exp.default)
def matrix_exp(a: Tensor) -> Tensor:
    """Use scaling and squaring, on exp(a / 2**32) - 1 so that small terms keep their digits."""
    small = a.double() / 2**32
    excess = small + small @ small / 2 + small @ small @ small / 6
    for _ in range(32):
        excess = 2 * excess + excess @ excess
    return (excess + _eye(excess, *a.shape[-2:])).to(a.dtype)
