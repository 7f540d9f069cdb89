"""What the original model gives on each sample, which the export must match."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.errors import InputError
from export_model.folder.cases import Case
from export_model.graph import ops
from export_model.graph import query as q
from export_model.workflow.original import Original


def all_cases(original: Original, captured: ir.Model) -> list[Case]:
    """Refuses an original that nothing can be checked against."""
    if (random := next(filter(_is_random, captured.graph.all_nodes()), None)) is not None:
        where = q.module_of(random) or "its forward"
        raise InputError(
            f"The model itself is random ({random.op_type} in {where}), so no output can be "
            "checked against it.",
            "Make the noise an input, or pass --no-validate.",
        )
    cases = [Case(sample, original.reference(sample)) for sample in original.samples]
    for case in cases:
        for name, array in case.expected.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise InputError(
                    f"The original model itself gives NaN in '{name}', on {case.sample.label}.",
                    "Check its weights, or give samples that it can handle.",
                )
    return cases


def smallest_case(original: Original) -> list[Case]:
    """Enough for `validate` to work later on an export that was not validated."""
    by_size = sorted(original.samples, key=lambda each: sum(x.size for x in each.inputs.values()))
    return [Case(sample, original.reference(sample)) for sample in by_size[:1]]


def _is_random(node: ir.Node) -> bool:
    if q.kind(node) == "Dropout":
        ratio, training = (q.scalar(q.optional(node, index)) for index in (1, 2))
        return bool(training) and ratio != 0
    return q.kind(node) in ops.RANDOM
