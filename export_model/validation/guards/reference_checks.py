"""Refusing an original that nothing can be checked against."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.data.cases import Case
from export_model.errors import InputError
from export_model.graph import ops
from export_model.graph import query as q
from export_model.shapes.arrays import Sample

_MOST_VALUES_INSIDE = 1 << 33


def refuse_random(captured: ir.Model) -> None:
    if (random := next(filter(_is_random, captured.graph.all_nodes()), None)) is not None:
        where = q.module_of(random) or "its forward"
        raise InputError(
            f"The model itself is random ({random.op_type} in {where}), so no output can be "
            "checked against it.",
            "Make the noise an input, or pass --no-validate.",
        )


def refuse_empty_outputs(cases: Sequence[Case]) -> None:
    """An output that is NaN throughout, or outputs that are all empty, would pass unchecked."""
    for name in cases[0].expected:
        arrays = [case.expected[name] for case in cases if case.expected[name].size]
        if arrays and all(x.dtype.kind == "f" and np.isnan(x).all() for x in arrays):
            raise InputError(
                f"The original model itself gives NaN in all of '{name}', on every sample.",
                "Check its weights, or give samples that it can handle.",
            )
    if not any(array.size for case in cases for array in case.expected.values()):
        raise InputError(
            "The original's outputs are empty on every sample, so there is nothing to compare.",
            "Give a sample on which it finds something.",
        )


def refuse_oversized(largest_tensor: int, sample: Sample) -> None:
    if largest_tensor > _MOST_VALUES_INSIDE:
        raise InputError(
            f"On {sample.label}, one tensor inside the model would hold {largest_tensor:,} values, "
            f"and the limit is {_MOST_VALUES_INSIDE:,}.",
            "Use smaller sizes.",
        )


def _is_random(node: ir.Node) -> bool:
    if q.kind(node) == "Dropout":
        ratio, training = (q.scalar(q.optional(node, index)) for index in (1, 2))
        return bool(training) and ratio != 0
    return q.kind(node) in ops.RANDOM
