"""Choosing each 3x3 convolution's fastest algorithm, within a budget for weight growth.

Algorithms are chosen for the typical shape, and are right at every size. A strided, dilated or
grouped Conv stays as it is, and so does one on computed weights or outside fp32.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NotRequired, TypedDict

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.inference import is_readable
from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes
from export_model.targets.cpu.conv import cost_model, winograd
from export_model.targets.cpu.conv.cost_model import DIRECT, ConvAlgorithm, ConvShape
from export_model.targets.cpu.conv.winograd import Transform

DEFAULT_GROWTH_BYTES = 900_000_000
"""About what the flash attention kernel and the lack of reordered copies save on a large UNet."""
WORTHWHILE = 0.85
"""An algorithm must take at most this part of the plain Conv's time."""


class ConvChoice(TypedDict):
    algorithm: str
    """The name of a `ConvAlgorithm`."""
    reason: str
    shape: NotRequired[dict[str, Any]]
    """The fields of its `ConvShape`. The plain Conv needs none."""
    timed_seconds: NotRequired[float]


Timer = Callable[[ConvShape, Sequence[Transform]], Mapping[ConvAlgorithm, float]]
"""Measures the plain Conv, and the promising algorithms that use these transforms."""


def chosen_seconds(choice: object, processor: Processor) -> float | None:
    """The time of a convolution that takes a fast algorithm. None for any other choice."""
    if not isinstance(choice, dict) or "shape" not in choice:
        return None
    layer, algorithm = ConvShape(**choice["shape"]), ConvAlgorithm.named(choice["algorithm"])
    return choice.get("timed_seconds") or cost_model.seconds(layer, algorithm, processor)


def growth_budget(weight_bytes: int, max_growth: float | None) -> float:
    return DEFAULT_GROWTH_BYTES if max_growth is None else (max_growth - 1) * weight_bytes


@dataclass
class _Candidate:
    conv: ir.Node
    layer: ConvShape
    seconds: Mapping[ConvAlgorithm, float]
    """Of the plain Conv, and of each algorithm that is worth having."""
    timed: bool
    algorithm: ConvAlgorithm = DIRECT

    def best_upgrade(self, budget: float) -> tuple[float, ConvAlgorithm] | None:
        """The faster algorithm that saves the most time for each byte that it adds."""
        rated = []
        for algorithm, seconds in self.seconds.items():
            saved = self.seconds[self.algorithm] - seconds
            if saved > 0 and self.growth(algorithm) <= budget:
                rated.append((saved / max(self.growth(algorithm), 1), algorithm))
        return max(rated, key=lambda each: each[0], default=None)

    def growth(self, algorithm: ConvAlgorithm) -> int:
        so_far = cost_model.added_bytes(self.layer, self.algorithm)
        return cost_model.added_bytes(self.layer, algorithm) - so_far

    def reason(self) -> str:
        if len(self.seconds) == 1:
            return f"the plain Conv is as fast at this size{'' if self.timed else ', with AVX-512'}"
        if self.algorithm.transform is None:
            return "a faster algorithm would pass the cap on weight growth"
        gain = self.seconds[DIRECT] / self.seconds[self.algorithm]
        growth = cost_model.added_bytes(self.layer, self.algorithm) / 1e6
        how = "timed" if self.timed else "predicted"
        return f"{how} {gain:.1f} times as fast; adds {growth:.1f} MB in memory"

    def choice(self) -> ConvChoice:
        choice = ConvChoice(algorithm=self.algorithm.name, reason=self.reason())
        if self.algorithm.transform is not None:
            choice["shape"] = asdict(self.layer)
            if self.timed:
                choice["timed_seconds"] = self.seconds[self.algorithm]
        return choice


def choose_convolutions(
    model: ir.Model, shapes: Shapes, max_growth: float | None = None, timer: Timer | None = None
) -> dict[str, ConvChoice]:
    """Return the algorithm of each 3x3 convolution, by node name, for the tensors' `shapes`."""
    choices, candidates = {}, []
    for node in model.graph.all_nodes():
        if q.kind(node) != "Conv" or (q.dims(q.operand(node, 1)) or [])[2:] != [3, 3]:
            continue
        if obstacle := _obstacle(node, shapes):
            choices[q.name_of(node)] = ConvChoice(algorithm=DIRECT.name, reason=obstacle)
        else:
            candidates.append(_candidate(node, shapes, timer))
    weights = (tensor for tensor in map(q.stored, q.all_values(model)) if tensor is not None)
    _allocate(candidates, growth_budget(sum(4 * tensor.size for tensor in weights), max_growth))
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
    x, result = q.operand(conv, 0), conv.outputs[0]
    if result.name not in shapes or q.rank(x) != 4 or q.rank(result) != 4:
        return "its size is not known"
    return ""


def _candidate(conv: ir.Node, shapes: Shapes, timer: Timer | None) -> _Candidate:
    batch, outputs, height, width = shapes[q.name_of(conv.outputs[0])]
    inputs = (q.static_shape(q.operand(conv, 1)) or ())[1]
    blocked = _follows_blocked_ops(q.operand(conv, 0))
    layer = ConvShape(batch, inputs, outputs, height, width, blocked)
    usable = _upsampling_transforms(conv) or [winograd.F2, winograd.F4]
    fast = [x for transform in usable for x in cost_model.candidates(layer, transform)]
    times = timer(layer, usable) if timer else cost_model.predictions(layer, fast)
    limit = WORTHWHILE * times[DIRECT]
    worthwhile = {x: time for x, time in times.items() if time <= limit or x == DIRECT}
    return _Candidate(conv, layer, worthwhile, timed=timer is not None)


def _follows_blocked_ops(value: ir.Value) -> bool:
    """Whether the input is a 1x1 Conv's or a pool's output, which onnxruntime would not reorder."""
    value = q.behind(value, "Relu", "Clip", "LeakyRelu", "HardSigmoid")
    conv = q.made_by(value, "Conv")
    return q.made_by(value, "MaxPool") is not None or (
        conv is not None and (q.dims(q.operand(conv, 1)) or [])[2:] != [3, 3]
    )


def _upsampling_transforms(conv: ir.Node) -> list[Transform]:
    resize = q.made_by(conv.inputs[0], "Resize")
    keeps_size = list(q.attr(conv, "pads", [])) == [1] * 4
    if resize is None or q.only_reader(resize.outputs[0]) is not conv or not keeps_size:
        return []
    names = ("mode", "coordinate_transformation_mode", "nearest_mode", "axes")
    settings = [q.attr(resize, name) for name in names]
    before, after = q.dims(q.operand(resize, 0)), q.dims(resize.outputs[0])
    if settings != ["nearest", "asymmetric", "floor", None] or before is None or after is None:
        return []
    if q.optional(resize, 3) is None:
        scales = q.constant(resize.inputs[2])
        doubles = scales is not None and list(scales) == [1, 1, 2, 2]
        return [winograd.UP2, winograd.UP4] if doubles else []
    stretches = q.attr(resize, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if not stretches or not q.same_dims(before[:2], after[:2]):
        return []
    shortfalls = _shortfalls(before[2], after[2]) | _shortfalls(before[3], after[3])
    if shortfalls == {0}:
        return [winograd.UP2, winograd.UP4]
    return [winograd.UP2_ANY_LENGTH] if shortfalls <= {0, 1} else []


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


def _allocate(candidates: list[_Candidate], budget: float) -> None:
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
            candidate.algorithm = upgrade[1]
        heapq.heappush(queue, (-upgrade[0], index))
