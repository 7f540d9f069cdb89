"""Finding, by data flow, the angles, indices, lengths and noise that no scheme may round."""

from __future__ import annotations

import math

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.decisions import with_bodies
from export_model.graph.analysis.detectors import postprocessing
from export_model.graph.analysis.experts import router_nodes
from export_model.graph.analysis.input_uses import roundings_that_set_sizes
from export_model.graph.analysis.randomness import is_random
from export_model.precision.plan import PrecisionPlan, Reason, uses_floats

WHOLE_NUMBER_WEIGHTS = Reason(
    "index", "has weights that are all whole numbers, as indices and masks are"
)
_DISCRETE = ops.COMPARISONS | ops.names("Cast Ceil Floor Mod Range Round")
_INDEX = Reason("index", "computes a position, a size or a decision, which must be exact")
_LENGTH = Reason("length", "computes what is rounded to a length, such as a phoneme's duration")
_NOISE = Reason("noise", "draws or shapes random noise, whose tails rounding would distort")
_ROUTER = Reason("router", "chooses experts, and rounding would change close choices")
_BOXES = Reason("boxes", "decodes, filters or pools boxes, which need more digits than a layer")


def keep_angles_and_indices(model: ir.Model, plan: PrecisionPlan, scheme: str) -> None:
    """Add to the plan the nodes that compute them. `scheme` is named in the reasons."""
    nodes = [node for node in model.graph.all_nodes() if uses_floats(node)]
    owners = {body: node for node in model.graph.all_nodes() for body in q.subgraphs(node)}
    # How many convolutions or MatMuls lie between the inputs and each tensor.
    depths: dict[ir.Value | None, int] = {}
    for node in nodes:
        depth = max((depths.get(value, 0) for value in node.inputs), default=0)
        depths |= dict.fromkeys(node.outputs, depth + (q.kind(node) in ops.HEAVY))

    def keep_upstream(starts: list[ir.Node], reason: Reason, layers: bool = False) -> None:
        """Keep all that feeds these nodes, back to the inputs or, unless `layers`, a hidden one."""
        seen, stack = set(starts), list(starts)
        while stack:
            node = stack.pop()
            plan.keep_nodes([node], reason)
            plan.exact_weight_readers.add(q.name_of(node))
            if not layers and q.kind(node) in ops.HEAVY and depths[node.outputs[0]] > 1:
                continue
            for value in (*q.operands(node), *(x for g in q.subgraphs(node) for x in g.outputs)):
                if value.dtype != q.FLOAT or q.stored(value) is not None:
                    continue
                source = value.producer() or owners.get(value.graph)  # type: ignore[arg-type]
                if source is None:
                    plan.fp32_tensors.add(q.name_of(value))
                elif source not in seen:
                    seen.add(source)
                    stack.append(source)

    _keep_noise(nodes, plan)
    text = f"computes an angle for Sin or Cos, which {scheme} would round too coarsely"
    keep_upstream([node for node in nodes if q.kind(node) in ops.PERIODIC], Reason("angle", text))
    routers = [node for node in router_nodes(model.graph) if uses_floats(node)]
    plan.keep_nodes(routers, _ROUTER)
    plan.exact_weight_readers.update(map(q.name_of, routers))
    on_boxes = [
        x for node in postprocessing(model.graph) for x in with_bodies(node) if uses_floats(x)
    ]
    plan.keep_nodes(on_boxes, _BOXES)
    plan.exact_weight_readers.update(map(q.name_of, on_boxes))
    before_layers = [node for node in nodes if not depths[node.outputs[0]]]
    keep_upstream([node for node in before_layers if q.kind(node) in _DISCRETE], _INDEX)
    # One length that is off by one shifts all that follows it, and samples show that only by luck.
    keep_upstream(roundings_that_set_sizes(model.graph), _LENGTH, layers=True)

    # Whatever is computed from integers alone may grow with a dynamic axis.
    from_integers: set[ir.Value] = set()
    for node in before_layers:
        floats = [value for value in q.operands(node) if value.dtype == q.FLOAT]
        computed = [value for value in floats if q.stored(value) is None]
        if (computed or not floats) and from_integers.issuperset(computed):
            from_integers.update(node.outputs)
            plan.keep_nodes([node], _INDEX)
    for value in (x for node in nodes for x in node.outputs if x in from_integers):
        if (shape := q.static_shape(value)) is not None and math.prod(shape) == 1:
            plan.keep_tensor(value, _INDEX)
    for grid in (q.operand(node, 1) for node in nodes if q.kind(node) == "GridSample"):
        if (producer := grid.producer()) is not None:
            keep_upstream([producer], _INDEX)
        plan.keep_tensor(grid, _INDEX)


def _keep_noise(nodes: list[ir.Node], plan: PrecisionPlan) -> None:
    """Keep random nodes, and what is computed from their noise alone.

    In fp16, one uniform number in 4,096 would be 1, and its Gumbel noise infinite.
    """
    noise: set[ir.Value] = set()
    for node in nodes:
        computed = [x for x in q.operands(node) if x.dtype == q.FLOAT and q.stored(x) is None]
        if is_random(node) or (noise.intersection(computed) and q.kind(node) not in ops.HEAVY):
            plan.keep_nodes([node], _NOISE)
            if node.op_type.startswith("Random") or noise.issuperset(computed):
                noise.update(node.outputs)
