"""Finding the layers whose weights can be quantized, and those that must stay in fp32."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import networkx
import numpy as np
import onnx_ir as ir

from export_model.execution.threads import parallel_map
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.composite_ops import ATTENTION
from export_model.graph.half_weights import as_stored
from export_model.precision.exact import keep_angles_and_indices
from export_model.precision.plan import PrecisionPlan, Reason
from export_model.precision.quantization.rounding import CHUNK
from export_model.shapes.axes import Shapes

_T = TypeVar("_T")
_FEWEST_WEIGHTS = 256
_FEWEST_INPUTS = 8
_LONGEST_SUM = 1 << 16
"""A longer sum of 8-bit products may overflow 32 bits."""
_LARGEST_KERNEL = 64
"""In positions. im2col takes up to that many bytes for each value of the input."""
_UNKNOWN_ROWS = 64
_FEWEST_ROWS_AT_ONCE = 32
_ROWS_IN_SUBSET = 64
_SMALLEST_MASK_FILL = 9e3
_NESTED = Reason("nested", "is inside a loop or a branch, where errors are not measured")
_MASK = Reason("mask", "has weights that hold a mask's fill value")
_WHOLE_NUMBERS = Reason("index", "has weights that are all whole numbers, as indices and masks are")


class LayerKind(enum.Enum):
    LINEAR = enum.auto()
    """MatMul, Gemm, or a 1x1 Conv."""
    CONVOLUTION = enum.auto()
    EMBEDDING = enum.auto()
    OTHER = enum.auto()
    """It cannot be computed on integers, so only its weights can be quantized."""


@dataclass(frozen=True)
class Weight:
    """A constant operand. As a matrix, it has a row for each output channel or embedding."""

    index: int
    """Its position among the node's inputs."""
    name: str
    tensor: ir.TensorProtocol
    shape: tuple[int, ...]
    """As the node sees it, which may be through a Transpose."""
    stored_transposed: bool
    outputs_last: bool

    @property
    def key(self) -> tuple[str, bool]:
        """Equal for two operands that are the same matrix."""
        return self.name, self.stored_transposed != self.outputs_last

    @property
    def outputs(self) -> int:
        return self.shape[-1 if self.outputs_last else 0]

    @property
    def inputs(self) -> int:
        return self.shape[0 if self.outputs_last else 1]

    def stored_matrix(self) -> np.ndarray:
        """Return the matrix as it is mapped, which may be in 16 bits and in either order."""
        data = as_stored(self.tensor)
        return data.T if self.key[1] else data.reshape(self.outputs, -1)

    def map_rows(self, function: Callable[[np.ndarray], _T]) -> list[_T]:
        """Call `function` on a few rows of the matrix at a time, in fp32, on every core."""
        matrix = self.stored_matrix()
        step = max(_FEWEST_ROWS_AT_ONCE, CHUNK // matrix.shape[1])
        chunks = [matrix[start : start + step] for start in range(0, len(matrix), step)]
        return parallel_map(lambda rows: function(rows.astype(np.float32, copy=False)), chunks)

    @property
    def subset_step(self) -> int:
        return max(1, self.outputs // _ROWS_IN_SUBSET)

    def subset(self) -> Weight:
        """Return evenly spaced rows, on which configs can be compared at a fraction of the cost."""
        if self.subset_step == 1:
            return self
        rows = np.ascontiguousarray(self.stored_matrix()[:: self.subset_step], np.float32)
        shape = rows.shape[::-1] if self.outputs_last else (len(rows), *self.shape[1:])
        name, tensor = f"subset of {self.key}", ir.tensor(rows)
        return Weight(self.index, name, tensor, shape, self.outputs_last, self.outputs_last)


@dataclass(frozen=True)
class LayerNode:
    """One node that reads weights."""

    node: ir.Node
    kind: LayerKind
    weights: tuple[Weight, ...]

    @property
    def name(self) -> str:
        return q.name_of(self.node)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def weight(self) -> Weight:
        return self.weights[0]

    @property
    def input(self) -> ir.Value:
        return q.operand(self.node, 0)

    @property
    def bias_add(self) -> ir.Node | None:
        """The Add after a MatMul, which a config that replaces the op replaces too."""
        add = q.only_reader(self.node.outputs[0], "Add") if self.node.op_type == "MatMul" else None
        bias = None if add is None else q.other_operand(add, self.node.outputs[0])
        fits = bias is not None and q.dims(bias) == [self.weight.outputs]
        return add if fits and q.small_weight(bias) is not None else None

    @property
    def output(self) -> ir.Value:
        """The result with the bias added."""
        return (self.bias_add or self.node).outputs[0]

    def bias(self) -> np.ndarray:
        add, node = self.bias_add, self.node
        value = q.optional(node, 2) if add is None else q.other_operand(add, node.outputs[0])
        data = q.small_weight(None if value is None else q.behind(value, "Cast"))
        return np.zeros(self.weight.outputs, np.float32) + (0 if data is None else data)

    def rows(self, shapes: Shapes) -> int:
        """Count how often each weight is used, when the tensors have these shapes."""
        shape = shapes.get(q.name_of(self.node.outputs[0]))
        return _UNKNOWN_ROWS if shape is None else math.prod(shape) // self.weight.outputs

    def macs(self, shapes: Shapes) -> int:
        is_lookup = self.kind == LayerKind.EMBEDDING
        return 0 if is_lookup else self.rows(shapes) * self.weight.tensor.size


@dataclass(frozen=True, eq=False)
class Layer:
    """Nodes that get the same config, because they share their input or their weights."""

    members: tuple[LayerNode, ...]
    """A tied embedding comes last."""
    single_item: bool = False
    """Whether the batch size is known to be 1, so that the input may have a per-tensor scale."""
    keeps_nan: bool = False
    """Whether a NaN in the input must reach the output. Quantization would make it a number."""

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def kind(self) -> LayerKind:
        return self.members[0].kind

    @property
    def can_be_integer(self) -> bool:
        return self.kind in (LayerKind.LINEAR, LayerKind.CONVOLUTION)

    @property
    def computing(self) -> list[LayerNode]:
        """The members that are not embedding lookups."""
        return [member for member in self.members if member.kind != LayerKind.EMBEDDING]

    @property
    def tied_embedding(self) -> Weight | None:
        last = self.members[-1]
        return last.weight if last.kind != self.kind else None

    @property
    def weights(self) -> list[Weight]:
        return list({w.key: w for member in self.members for w in member.weights}.values())

    @property
    def size(self) -> int:
        return sum(weight.tensor.size for weight in self.weights)

    @property
    def inputs(self) -> int:
        return self.members[0].weight.inputs

    @property
    def hadamard_size(self) -> int:
        """How many input channels a rotation mixes."""
        return math.gcd(self.inputs, 32)


def ignored_nodes(model: ir.Model, pins: Sequence[str], scheme: str) -> dict[str, Reason]:
    """Return, by name, the pinned nodes and the layers that stay in fp32 at any threshold."""
    plan = PrecisionPlan()
    plan.pin(model, pins)
    pinned = dict(plan.fp32_nodes)
    keep_angles_and_indices(model, plan, scheme)
    ignored: dict[str, Reason] = {}
    for member in filter(None, map(as_layer_node, model.graph.all_nodes())):
        reason = plan.fp32_nodes.get(member.name)
        reason = reason or (None if member.node.graph is model.graph else _NESTED)
        reason = reason or next(filter(None, map(_why_not_quantized, member.weights)), None)
        if reason is not None:
            ignored[member.name] = reason
    return ignored | pinned


def _why_not_quantized(weight: Weight) -> Reason | None:
    largest = np.max(weight.map_rows(lambda rows: np.abs(rows).max()))
    if not largest < _SMALLEST_MASK_FILL:
        return _MASK

    def are_whole(rows: np.ndarray) -> bool:
        return bool((rows == np.rint(rows)).all())

    first_row = weight.stored_matrix()[0].astype(np.float32)
    is_whole = are_whole(first_row) and all(weight.map_rows(are_whole))
    return _WHOLE_NUMBERS if is_whole and largest else None


def find_layers(
    model: ir.Model, ignored: Container[str | None] = (), is_decoder: bool = False
) -> list[Layer]:
    """Return the layers of the main graph, in graph order.

    A decoder's tied embedding shares its linear layer's config, and is stored once. A decoder need
    not keep NaN, since its only float inputs are its own earlier outputs.
    """
    nodes = (node for node in model.graph if node.name not in ignored)
    members = list(filter(None, map(as_layer_node, nodes)))
    connected = networkx.utils.UnionFind()
    for member in members:
        may_tie = member.kind == LayerKind.EMBEDDING and len(member.weight.shape) == 2
        kind = LayerKind.LINEAR if is_decoder and may_tie else member.kind
        shared: list[object] = [(kind, weight.key) for weight in member.weights]
        if member.kind == LayerKind.LINEAR:
            shared.append((member.input, member.is_conv))
        connected.union(member.name, *shared)
    groups: dict[object, list[LayerNode]] = {}
    for member in members:
        groups.setdefault(connected[member.name], []).append(member)
    batch_is_1, layers = _batch_is_1(model), []
    takes_floats = any(x.dtype and x.dtype.is_floating_point() for x in model.graph.inputs)
    for group in groups.values():
        computing = [member for member in group if member.kind != LayerKind.EMBEDDING]
        lookups = [member for member in group if member.kind == LayerKind.EMBEDDING]
        single_item = all(_has_single_item(member, batch_is_1) for member in computing)
        keeps_nan = takes_floats and not is_decoder and not single_item
        layers.append(Layer((*computing, *lookups), single_item, keeps_nan))
    return layers


def _batch_is_1(model: ir.Model) -> bool:
    """Tell whether the batch is fixed at 1.

    The inputs alone do not tell, since [1, n, width] may be one step of n sequences. Attention and
    convolutions do, since they have their batch on axis 0.
    """
    batched = [q.operand(x, 0) for x in model.graph.all_nodes() if q.kind(x) in ("Conv", ATTENTION)]
    return bool(batched) and all(map(_starts_with_1, (*model.graph.inputs, *batched)))


def _starts_with_1(value: ir.Value) -> bool:
    return (dims := q.dims(value)) is not None and dims[:1] in ([], [1])


def _has_single_item(member: LayerNode, batch_is_1: bool) -> bool:
    if member.is_conv:
        return _starts_with_1(member.input)
    return batch_is_1 and q.static_shape(member.input) is not None  # a dynamic length may be padded


def as_layer_node(node: ir.Node) -> LayerNode | None:
    """Classify a node. Returns None if it has no weights to quantize."""
    op = q.kind(node)
    if op not in ops.LINEAR_OPS | ops.RECURRENT | {"Gather"} or node.outputs[0].dtype != q.FLOAT:
        return None
    weights = tuple(_weights(node))
    if not weights or all(map(q.is_weight, q.operands(node))):
        return None
    if op == "Gather":
        is_lookup = q.attr(node, "axis", 0) == 0
        return LayerNode(node, LayerKind.EMBEDDING, weights) if is_lookup else None
    if len(weights) > 1 or weights[0].index != 1 or not _is_plain_matmul(node, weights[0]):
        return LayerNode(node, LayerKind.OTHER, weights)
    pointwise = set(weights[0].shape[2:]) <= {1} and set(q.attr(node, "strides", [1])) == {1}
    if pointwise and not any(q.attr(node, "pads", [])):
        return LayerNode(node, LayerKind.LINEAR, weights)
    # Integer kernels add inputs in pairs. An odd count would pair weights of different positions.
    kind = LayerKind.OTHER if weights[0].inputs % 2 else LayerKind.CONVOLUTION
    return LayerNode(node, kind, weights)


def _weights(node: ir.Node) -> Iterator[Weight]:
    for index, value in enumerate(node.inputs[: 3 if q.kind(node) in ops.RECURRENT else 2]):
        shape = None if value is None else q.static_shape(value)
        if value is None or shape is None or len(shape) < 2 or math.prod(shape) < _FEWEST_WEIGHTS:
            continue
        transpose = q.made_by(value, "Transpose")
        transposed = transpose is not None and q.permutation(transpose) == (1, 0)
        source = q.behind(q.operand(transpose, 0) if transpose and transposed else value, "Cast")
        tensor = q.stored(source)
        if tensor is not None and tensor.dtype in ops.KERNEL_TYPES:
            is_right_matrix = index == 1 and q.kind(node) in ("Gemm", "MatMul") and len(shape) == 2
            outputs_last = is_right_matrix and not q.attr(node, "transB")
            yield Weight(index, q.name_of(source), tensor, shape, transposed, outputs_last)


def _is_plain_matmul(node: ir.Node, weight: Weight) -> bool:
    """Tell whether one integer MatMul and a per-channel bias can compute the node."""
    if q.kind(node) not in ("Conv", "Gemm", "MatMul") or q.rank(q.operand(node, 0)) is None:
        return False
    if node.op_type != "Conv" and len(weight.shape) != 2:
        return False
    bias = q.optional(node, 2)
    if bias is not None and (q.rank(bias) != 1 or q.small_weight(q.behind(bias, "Cast")) is None):
        return False
    defaults = {"group": 1, "transA": 0, "alpha": 1, "beta": 1}
    return (
        all(q.attr(node, name, value) == value for name, value in defaults.items())
        and weight.inputs >= _FEWEST_INPUTS
        and weight.tensor.size // weight.outputs <= _LONGEST_SUM
        and math.prod(weight.shape[2:]) <= _LARGEST_KERNEL
    )


def is_normalized(value: ir.Value) -> bool:
    """Tell whether a tensor comes from a layer norm or an RMS norm over its last axis."""
    while (node := q.made_by(value := q.behind(value, "Cast"), "Mul")) is not None:
        factors = [x for x in q.operands(node) if q.stored(x) is None]
        if len(factors) != 1:
            return any(map(_is_inverse_rms, factors))
        (value,) = factors
    return q.made_by(value, "LayerNormalization") is not None


def _is_inverse_rms(value: ir.Value) -> bool:
    root = q.made_by(q.behind(value, "Reciprocal"), "Sqrt")
    mean = root and q.made_by(q.behind(q.operand(root, 0), "Add"), "ReduceMean")
    last_axis = [-1], [(q.rank(value) or 0) - 1]
    return mean is not None and q.integers(q.optional(mean, 1)) in last_axis
