"""Which nodes the CoreML provider accepts in MLProgram format, as of onnxruntime 1.32."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.providers.fit import IsConstant, running_nodes

_FLOATS = {q.FLOAT, q.FLOAT16}
_USUAL_TYPES = _FLOATS | {q.INT64}
_EVERY_TYPE = _USUAL_TYPES | {ir.DataType.INT32, q.BOOL}
_TYPES = {
    "And": {q.BOOL},
    "Cast": _EVERY_TYPE,
    "Pad": _FLOATS,
    "Shape": _USUAL_TYPES | {ir.DataType.INT32},
    "Tile": _EVERY_TYPE,
    "Where": {q.BOOL},
}
_REDUCTIONS = ops.names("ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
_NORMS = ops.names("BatchNormalization GroupNormalization InstanceNormalization LayerNormalization")
_POOLS = ops.names("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
_CONSTANT_AFTER_FIRST = (
    _REDUCTIONS
    | _NORMS
    | ops.names(
        "Clip ConvTranspose GatherND Gemm Pad PRelu Reshape Resize Slice Split Squeeze Unsqueeze"
    )
)
_ACCEPTED = (
    _CONSTANT_AFTER_FIRST
    | _POOLS
    | ops.contrib("FusedConv QuickGelu")
    | ops.names(
        "Add And ArgMax Cast Ceil Concat Conv Cos DepthToSpace Div Elu Erf Exp Gather Gelu "
        "GridSample HardSigmoid Identity LeakyRelu MatMul Max Mul Pow Reciprocal Relu Round Shape "
        "Sigmoid Sin Softmax Softplus Sqrt Sub Tanh Tile Transpose Where"
    )
)


def obstacles(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node, with the reason that it stays on the CPU, if any."""
    nodes, is_constant = running_nodes(model)
    for node in nodes:
        outer = node.graph is model.graph
        yield node, _obstacle(node, is_constant) if outer else "it is in a subgraph"


def _obstacle(node: ir.Node, is_constant: IsConstant) -> str:
    """Return why the node would run on the CPU, or "" if it would not."""
    if q.kind(node) not in _ACCEPTED:
        return "CoreML does not take this op"
    for value in q.operands(node):
        shape = q.dims(value)
        if shape is None or len(shape) > 5 or (0 in shape and node.op_type != "Resize"):
            return "an input is empty, or its rank is unknown or above 5"
    x = q.operand(node, 0)
    if x.dtype not in _TYPES.get(node.op_type, _USUAL_TYPES):
        return f"CoreML does not take {str(x.dtype).lower()} here"
    if node.op_type in _CONSTANT_AFTER_FIRST and not all(map(is_constant, q.operands(node)[1:])):
        return "its parameters must be constants"
    return next((need for met, need in _conditions(node, is_constant) if not met), "")


def _conditions(node: ir.Node, is_constant: IsConstant) -> Iterator[tuple[object, str]]:
    """Yield whether each requirement of this op is met, with the reason to give if it is not."""
    op, x, result = node.op_type, q.operand(node, 0), node.outputs[0]
    rank, static = q.rank(x) or 0, q.static_shape(x) is not None
    if op in ("Reshape", "Unsqueeze", "Gather"):
        yield (q.rank(result) or 0) <= 5, "its result's rank is above 5"
    if op in ("Reshape", "Slice") or (op == "DepthToSpace" and q.attr(node, "mode") == "CRD"):
        yield static, "it needs a static shape"
    if op == "Reshape":
        yield rank and q.rank(result), "it cannot take or give a scalar"
    elif op == "Slice":
        yield 0 not in (q.dims(result) or []), "its result is empty"
    elif op in ("Conv", "FusedConv"):
        sizes = [dim for value in (*q.operands(node)[:2], result) for dim in q.dims(value) or []]
        yield rank in (3, 4), "it must be 1-D or 2-D"
        yield all(map(is_constant, q.operands(node)[2:])), "its bias must be a constant"
        is_small = all(dim <= 16384 for dim in sizes if isinstance(dim, int))
        yield is_small, "a dimension is above 16,384"
    elif op == "ConvTranspose":
        is_explicit = q.attr(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        is_equal = len(set(q.attr(node, "pads", [0]))) == 1 and not q.attr(node, "output_shape")
        yield is_explicit and is_equal, "its padding must be explicit and equal"
        yield not any(q.attr(node, "output_padding", [])), "it cannot have output padding"
    elif op == "MatMul":
        yield (rank == 1) == (q.rank(q.operand(node, 1)) == 1), "one side is 1-D"
    elif op == "Gemm":
        is_unscaled = q.attr(node, "alpha", 1) == q.attr(node, "beta", 1) == 1
        bias = (q.dims(q.operands(node)[-1]) or []) if len(q.operands(node)) > 2 else []
        is_linear = is_unscaled and not q.attr(node, "transA") and bias[:-1] in ([], [1])
        yield is_linear, "it needs alpha = beta = 1, no transA, and a vector bias"
    elif op in _NORMS:
        has_fp32_statistics = q.attr(node, "stash_type", 1) == 1
        yield len(node.outputs) == 1 and has_fp32_statistics, "it must have one output"
        yield op != "BatchNormalization" or rank == 4, "it must have rank 4"
    elif op in _POOLS:
        plain = set(q.attr(node, "dilations", [1])) == {1} and not q.attr(node, "storage_order")
        yield plain and rank == 4 and len(node.outputs) == 1, "it must be a plain 2-D pool"
    elif op == "Split":
        has_static_axis = isinstance((q.dims(x) or [])[q.attr(node, "axis", 0)], int)
        yield len(node.outputs) > 1 and has_static_axis, "it needs two outputs and a static axis"
    elif op == "Gather":
        index_rank = q.rank(q.operand(node, 1))
        yield index_rank or (static and rank <= 4), "a scalar index needs static data up to rank 4"
    elif op == "Pad":
        pads, mode = q.integers(node.inputs[1]) or [0], q.attr(node, "mode", "constant")
        leading = pads[: rank - 2] + pads[rank : 2 * rank - 2]
        yield min(pads) >= 0, "its pads must not be negative"
        reflects_image = mode == "reflect" and not any(leading)
        yield mode == "constant" or reflects_image, f"it cannot pad in mode {mode} here"
    elif op == "Resize":
        yield from _resize_conditions(node, rank)
    else:
        yield from _other_conditions(node, rank)


def _resize_conditions(node: ir.Node, rank: int) -> Iterator[tuple[object, str]]:
    before, after = q.dims(q.operand(node, 0)) or [], q.dims(node.outputs[0]) or []
    mode = q.attr(node, "mode", "nearest")
    mapping = q.attr(node, "coordinate_transformation_mode", "half_pixel")
    by_sizes = q.optional(node, 3) is not None
    yield 3 <= rank <= 5 and before[:-2] == after[:-2], "only the last two axes may change"
    if not by_sizes:
        scales = q.constant(node.inputs[2])
        whole = scales is not None and all(s % 1 == 0 or (1 / s) % 1 == 0 for s in scales)
        is_static = all(isinstance(dim, int) for dim in before[-2:])
        yield whole and is_static, "it needs whole scales and a static size"
    plain = not (q.attr(node, "antialias") or q.attr(node, "exclude_outside"))
    nearest = (mode, mapping, q.attr(node, "nearest_mode")) == ("nearest", "asymmetric", "floor")
    linear = mode == "linear" and (
        mapping in ("half_pixel", "align_corners", "pytorch_half_pixel")
        or (by_sizes and mapping == "asymmetric")
    )
    reason = f"it cannot resize in mode {mode} with {mapping} coordinates"
    yield plain and (nearest or linear), reason


def _other_conditions(node: ir.Node, rank: int) -> Iterator[tuple[object, str]]:
    op, types = node.op_type, [value.dtype for value in q.operands(node)]
    yield op != "Pow" or types[0] == types[1], "base and exponent must have one type"
    yield op != "Where" or types[1] in _FLOATS, "its branches must be floats"
    yield op != "Cast" or node.outputs[0].dtype in _EVERY_TYPE, "CoreML lacks the target type"
    yield op != "Concat" or len(types) > 1, "it needs two inputs"
    yield op != "PRelu" or rank in (3, 4), "it must have rank 3 or 4"
    for name in ("select_last_index", "batch_dims"):
        yield not q.attr(node, name), "an attribute is not supported"
    if op == "GridSample":
        is_bilinear = rank == 4 and "linear" in q.attr(node, "mode", "linear")
        padding_fits = q.attr(node, "padding_mode") != "reflection" or q.attr(node, "align_corners")
        yield is_bilinear and padding_fits, "it must be plain bilinear"
