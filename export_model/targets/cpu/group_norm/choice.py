"""Choosing each group norm's form by its size. The forms apply once it is channels-last."""

from __future__ import annotations

import enum
import math

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.whole_ops import GROUP_NORM
from export_model.shapes.axes import Shapes
from export_model.targets.cpu.group_norm import bands
from export_model.targets.target import Algorithms

_SMALLEST_FOLDED = 1 << 16


class NormForm(enum.Enum):
    FOLDED = enum.auto()
    BANDED = enum.auto()


def choose_norms(model: ir.Model, shapes: Shapes) -> dict[str, NormForm]:
    """By node name. `shapes` has each tensor's shape at the natural size."""
    sizes = {
        q.name_of(node): math.prod(shapes.get(q.name_of(node.outputs[0]), ()))
        for node in model.graph.all_nodes()
        if q.kind(node) == GROUP_NORM
    }
    return {
        name: NormForm.BANDED if size >= bands.SMALLEST else NormForm.FOLDED
        for name, size in sizes.items()
        if size >= _SMALLEST_FOLDED
    }


def channels_last_form(forms: Algorithms, node: ir.Node) -> NormForm | None:
    is_last = q.kind(node) == GROUP_NORM and q.attr(node, "channels_last")
    return forms.get(q.name_of(node)) if is_last else None
