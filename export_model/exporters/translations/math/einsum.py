"""Equations that ONNX's Einsum refuses."""

from __future__ import annotations

import string
from collections.abc import Sequence

import torch
from torch import Tensor

from export_model.exporters.translations.tables import aten, decomposes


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
