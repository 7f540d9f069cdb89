"""Choosing each 3x3 convolution's fastest form, within a budget for the growth of the weights.

Forms are chosen for the natural input size, and hold at every size. A strided, dilated or grouped
Conv stays as it is, and so does one on computed weights or outside fp32.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.inference import is_readable
from export_model.shapes.axes import Shapes
from export_model.targets.cpu.conv import algorithms, cost_model
from export_model.targets.cpu.conv.algorithms import Algorithm
from export_model.targets.cpu.conv.cost_model import Form, Layer

DEFAULT_GROWTH_BYTES = 900_000_000
"""About what the flash attention kernel and the lack of reordered copies save on a large UNet."""
WORTHWHILE = 0.85
"""A form must take at most this part of the plain Conv's time."""


@dataclass(frozen=True)
class ConvChoice:
    form: Form
    reason: str
    layer: Layer | None = None
    timed_seconds: float | None = None


Timer = Callable[[Layer, Sequence[Algorithm]], Mapping[Form, float]]
"""Measures the plain Conv, and the likely forms of these algorithms."""


def growth_budget(weight_bytes: int, max_growth: float | None) -> float:
    return DEFAULT_GROWTH_BYTES if max_growth is None else (max_growth - 1) * weight_bytes


@dataclass
class _Candidate:
    conv: ir.Node
    layer: Layer
    seconds: Mapping[Form, float]
    """Of the plain Conv, and of each form that is worth having."""
    timed: bool
    form: Form = field(default_factory=Form)

    def best_upgrade(self, budget: float) -> tuple[float, Form] | None:
        """The faster form that saves the most time for each byte that it adds."""
        rated = []
        for form, seconds in self.seconds.items():
            saved = self.seconds[self.form] - seconds
            if saved > 0 and self.growth(form) <= budget:
                rated.append((saved / max(self.growth(form), 1), form))
        return max(rated, key=lambda each: each[0], default=None)

    def growth(self, form: Form) -> int:
        so_far = cost_model.added_bytes(self.layer, self.form)
        return cost_model.added_bytes(self.layer, form) - so_far

    def reason(self) -> str:
        if len(self.seconds) == 1:
            return "the plain Conv is as fast at this size"
        if self.form.algorithm is None:
            return "a faster form would pass the cap on weight growth"
        gain = self.seconds[Form()] / self.seconds[self.form]
        growth = cost_model.added_bytes(self.layer, self.form) / 1e6
        how = "timed" if self.timed else "predicted"
        return f"{how} {gain:.1f} times as fast; adds {growth:.1f} MB in memory"

    def choice(self) -> ConvChoice:
        seconds = self.seconds[self.form] if self.timed else None
        return ConvChoice(self.form, self.reason(), self.layer, seconds)


def choose_convolutions(
    model: ir.Model, shapes: Shapes, max_growth: float | None = None, timer: Timer | None = None
) -> dict[str, ConvChoice]:
    """By node name. `shapes` has each tensor's shape at the natural size."""
    choices, candidates = {}, []
    for node in model.graph.all_nodes():
        if q.kind(node) != "Conv" or (q.dims(q.operand(node, 1)) or [])[2:] != [3, 3]:
            continue
        if obstacle := _obstacle(node, shapes):
            choices[q.name_of(node)] = ConvChoice(Form(), obstacle)
        else:
            candidates.append(_options(node, shapes, timer))
    weights = (tensor for tensor in map(q.stored, q.all_values(model)) if tensor is not None)
    _spend(candidates, growth_budget(sum(4 * tensor.size for tensor in weights), max_growth))
    return choices | {q.name_of(c.conv): c.choice() for c in candidates}


def has_fp32_weights(conv: ir.Node) -> bool:
    return q.is_weight(conv.inputs[1]) and conv.outputs[0].dtype == q.FLOAT


def _obstacle(conv: ir.Node, shapes: Shapes) -> str:
    steps = {*q.attr(conv, "strides", []), *q.attr(conv, "dilations", []), q.attr(conv, "group", 1)}
    if steps != {1}:
        return "it is strided, dilated or grouped"
    if q.attr(conv, "auto_pad", "NOTSET") != "NOTSET":
        return "its padding is automatic"
    if not has_fp32_weights(conv):
        return "its weights are not fp32 constants"
    if (
        conv.outputs[0].name not in shapes
        or q.rank(q.operand(conv, 0)) != 4
        or q.rank(conv.outputs[0]) != 4
    ):
        return "its size is not known"
    return ""


def _options(conv: ir.Node, shapes: Shapes, timer: Timer | None) -> _Candidate:
    batch, outputs, height, width = shapes[q.name_of(conv.outputs[0])]
    inputs = (q.static_shape(q.operand(conv, 1)) or ())[1]
    layer = Layer(batch, inputs, outputs, height, width, _follows_blocked_ops(q.operand(conv, 0)))
    usable = _upsampling_algorithms(conv) or [algorithms.F2, algorithms.F4]
    forms = [Form(), *(form for each in usable for form in cost_model.forms(layer, each))]
    times = timer(layer, usable) if timer else {x: cost_model.seconds(layer, x) for x in forms}
    limit = WORTHWHILE * times[Form()]
    worthwhile = {form: time for form, time in times.items() if time <= limit or form == Form()}
    return _Candidate(conv, layer, worthwhile, timed=timer is not None)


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


def _spend(candidates: list[_Candidate], budget: float) -> None:
    """Upgrade layers, the best value for the bytes first, until nothing more fits."""
    queue = [(-float("inf"), index) for index in range(len(candidates))]
    while queue:
        promised, index = heapq.heappop(queue)
        candidate = candidates[index]
        upgrade = candidate.best_upgrade(budget)
        if upgrade is None:
            continue
        if upgrade[0] >= -promised:
            budget -= candidate.growth(upgrade[1])
            candidate.form = upgrade[1]
        heapq.heappush(queue, (-upgrade[0], index))
