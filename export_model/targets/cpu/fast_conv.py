"""Give each 3x3 convolution its fastest form, within a budget for the growth of the weights.

    Conv(x)                   ->  Winograd's algorithm (see `tiled_conv`)
    Conv(Resize(x, 2 times))  ->  the same on x itself, with 4 or 5.76 times fewer products

Forms are chosen for the natural input size, and hold at every size. It does not fire on a strided,
dilated or grouped Conv, on computed weights, or outside fp32.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import onnx_ir as ir

from export_model.analysis.shapes import Shapes, at_sizes, concrete_shapes
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.inference import is_readable
from export_model.passes.base import Pass
from export_model.targets.cpu import algorithms, cost_model
from export_model.targets.cpu.cost_model import Form, Layer
from export_model.targets.cpu.tiled_conv import tiled_conv

DEFAULT_GROWTH_BYTES = 900_000_000
"""About what the flash attention kernel and the lack of reordered copies save on a large UNet."""
WORTHWHILE = 0.85
"""A form must be predicted to take at most this part of the plain Conv's time."""
_SUBJECT = "3x3 convolutions"


def growth_budget(weight_bytes: int, max_growth: float | None) -> float:
    return DEFAULT_GROWTH_BYTES if max_growth is None else (max_growth - 1) * weight_bytes


@dataclass
class _Choice:
    conv: ir.Node
    layer: Layer
    options: list[Form]
    form: Form = field(default_factory=Form)

    def best_upgrade(self, budget: float) -> tuple[float, Form] | None:
        """The faster form that saves the most time for each byte that it adds."""
        rated = []
        for form in self.options:
            saved = cost_model.seconds(self.layer, self.form) - cost_model.seconds(self.layer, form)
            if saved > 0 and self.growth(form) <= budget:
                rated.append((saved / max(self.growth(form), 1), form))
        return max(rated, key=lambda each: each[0], default=None)

    def growth(self, form: Form) -> int:
        so_far = cost_model.added_bytes(self.layer, self.form)
        return cost_model.added_bytes(self.layer, form) - so_far


class FastConvolutions(Pass):
    name = "fast-conv"

    def __init__(self, natural: Shapes, max_growth: float | None = None) -> None:
        super().__init__()
        self._natural, self._max_growth = natural, max_growth

    def run(self, model: ir.Model) -> bool:
        convs = [
            n
            for n in model.graph.all_nodes()
            if q.kind(n) == "Conv" and (q.dims(q.operand(n, 1)) or [])[2:] == [3, 3]
        ]
        shapes = concrete_shapes(at_sizes(model, self._natural)) if convs else {}
        choices = []
        for conv in convs:
            obstacle = _obstacle(conv, shapes)
            if obstacle:
                self.declined(_SUBJECT, conv, obstacle)
            else:
                choices.append(_options(conv, shapes))
        loaded = sum(
            4 * tensor.size for tensor in map(q.stored, q.all_values(model)) if tensor is not None
        )
        _spend(choices, growth_budget(loaded, self._max_growth))
        return sum(self._apply(choice) for choice in choices) > 0

    def _apply(self, choice: _Choice) -> bool:
        conv, form, layer = choice.conv, choice.form, choice.layer
        if form.algorithm is None:
            capped = "a faster form would pass the cap on weight growth"
            return self.declined(
                _SUBJECT,
                conv,
                capped if choice.options else "the plain Conv is as fast at this size",
            )
        gain = cost_model.seconds(layer, Form()) / cost_model.seconds(layer, form)
        growth = cost_model.added_bytes(layer, form) / 1e6
        self.chose(
            _SUBJECT,
            conv,
            form.name,
            f"predicted {gain:.1f} times as fast; adds {growth:.1f} MB in memory",
        )
        source, resize = q.operand(conv, 0), q.made_by(conv.inputs[0], "Resize")
        if resize is not None and form.algorithm.step < form.algorithm.tile:
            source = q.operand(resize, 0)
        replace(conv.outputs[0], tiled_conv(Builder(conv), conv, source, form))
        return True


def _obstacle(conv: ir.Node, shapes: Shapes) -> str:
    steps = {*q.attr(conv, "strides", []), *q.attr(conv, "dilations", []), q.attr(conv, "group", 1)}
    if steps != {1}:
        return "it is strided, dilated or grouped"
    if q.attr(conv, "auto_pad", "NOTSET") != "NOTSET":
        return "its padding is automatic"
    if not q.is_weight(conv.inputs[1]) or conv.outputs[0].dtype != q.FLOAT:
        return "its weights are not fp32 constants"
    if (
        conv.outputs[0].name not in shapes
        or q.rank(q.operand(conv, 0)) != 4
        or q.rank(conv.outputs[0]) != 4
    ):
        return "its size is not known"
    return ""


def _options(conv: ir.Node, shapes: Shapes) -> _Choice:
    batch, outputs, height, width = shapes[q.name_of(conv.outputs[0])]
    inputs = (q.static_shape(q.operand(conv, 1)) or ())[1]
    layer = Layer(batch, inputs, outputs, height, width, _follows_blocked_ops(q.operand(conv, 0)))
    usable = _upsampling_algorithms(conv) or [algorithms.F2, algorithms.F4]
    limit = WORTHWHILE * cost_model.seconds(layer, Form())
    forms = [form for algorithm in usable for form in cost_model.forms(layer, algorithm)]
    return _Choice(
        conv, layer, [form for form in forms if cost_model.seconds(layer, form) <= limit]
    )


def _follows_blocked_ops(value: ir.Value) -> bool:
    """Whether the input is a 1x1 Conv's or a pool's output, which onnxruntime would not reorder."""
    value = q.behind(value, "Relu", "Clip", "LeakyRelu", "HardSigmoid")
    conv = q.made_by(value, "Conv")
    return q.made_by(value, "MaxPool") is not None or (
        conv is not None and (q.dims(q.operand(conv, 1)) or [])[2:] != [3, 3]
    )


def _upsampling_algorithms(conv: ir.Node) -> list[algorithms.Algorithm]:
    resize = q.made_by(conv.inputs[0], "Resize")
    if (
        resize is None
        or q.only_reader(resize.outputs[0]) is not conv
        or list(q.attr(conv, "pads", [])) != [1] * 4
    ):
        return []
    settings = [
        q.attr(resize, name)
        for name in ("mode", "coordinate_transformation_mode", "nearest_mode", "axes")
    ]
    before, after = q.dims(q.operand(resize, 0)), q.dims(resize.outputs[0])
    if settings != ["nearest", "asymmetric", "floor", None] or before is None or after is None:
        return []
    if q.optional(resize, 3) is None:
        scales = q.constant(resize.inputs[2])
        return (
            [algorithms.UP2, algorithms.UP4]
            if scales is not None and list(scales) == [1, 1, 2, 2]
            else []
        )
    if (
        not q.same_dims(before[:2], after[:2])
        or q.attr(resize, "keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return []
    shortfalls = _shortfalls(before[2], after[2]) | _shortfalls(before[3], after[3])
    if shortfalls == {0}:
        return [algorithms.UP2, algorithms.UP4]
    return [algorithms.UP2_ANY_LENGTH] if shortfalls <= {0, 1} else []


def _shortfalls(before: q.Dim, after: q.Dim) -> set[int | None]:
    """The values of `2 * before - after`, tried over a range of the one symbol in it."""
    if before is None or after is None or not (is_readable(before) and is_readable(after)):
        return {None}
    difference = ir.SymbolicDim(f"2 * ({before}) - ({after})")
    symbols = difference.free_symbols()
    if len(symbols) > 1:
        return {None}
    found = (
        difference.evaluate(dict.fromkeys(symbols, size)) for size in (*range(1, 130), 4095, 4096)
    )
    return {value if isinstance(value, int) else None for value in found}


def _spend(choices: list[_Choice], budget: float) -> None:
    """Upgrade layers, the best value for the bytes first, until nothing more fits."""
    queue = [(-float("inf"), index) for index in range(len(choices))]
    while queue:
        promised, index = heapq.heappop(queue)
        choice = choices[index]
        upgrade = choice.best_upgrade(budget)
        if upgrade is None:
            continue
        if upgrade[0] >= -promised:
            budget -= choice.growth(upgrade[1])
            choice.form = upgrade[1]
        heapq.heappush(queue, (-upgrade[0], index))
