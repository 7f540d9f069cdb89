"""A layer: the nodes that get one config, and the weights that they read."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from export_model.execution.threads import parallel_map
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.experts import reads_own_neurons
from export_model.graph.composite_ops import EXPERT_MATMUL
from export_model.graph.half_weights import as_stored
from export_model.precision.quantization.rounding import CHUNK
from export_model.shapes.axes import Shapes

_T = TypeVar("_T")
_UNKNOWN_ROWS = 64
_FEWEST_ROWS_AT_ONCE = 32
_ROWS_IN_SUBSET = 64


class LayerKind(enum.Enum):
    LINEAR = enum.auto()
    """MatMul, Gemm, or a 1x1 Conv. `ExpertMatMul` is one too, with a weight for each expert."""
    CONVOLUTION = enum.auto()
    EMBEDDING = enum.auto()
    OTHER = enum.auto()
    """It is not one MatMul. Unless it is recurrent, only its weights can be quantized."""


@dataclass(frozen=True)
class Weight:
    """A constant operand. As a matrix, it has a row for each output channel or embedding."""

    index: int
    """Its position among the node's inputs."""
    name: str
    tensor: ir.TensorProtocol
    shape: tuple[int, ...]
    """As the node sees it, which may be through a Transpose. In a recurrent layer, the
    directions count among the outputs."""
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

    def map_rows(self, function: Callable[[np.ndarray], _T], chunk: int = CHUNK) -> list[_T]:
        """Call `function` on rows of about `chunk` weights at a time, in fp32, on every core."""
        matrix = self.stored_matrix()
        step = max(_FEWEST_ROWS_AT_ONCE, chunk // matrix.shape[1])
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
    def is_recurrent(self) -> bool:
        return q.kind(self.node) in ops.RECURRENT

    @property
    def has_experts(self) -> bool:
        return q.kind(self.node) == EXPERT_MATMUL

    @property
    def weight(self) -> Weight:
        return self.weights[0]

    @property
    def active_weights(self) -> tuple[Weight, ...]:
        """As many of its weights as one token reads."""
        return self.weights[: q.attr(self.node, "k")] if self.has_experts else self.weights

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
        own = None if self.has_experts else q.optional(node, 2)
        value = own if add is None else q.other_operand(add, node.outputs[0])
        data = q.small_weight(None if value is None else q.behind(value, "Cast"))
        return np.zeros(self.weight.outputs, np.float32) + (0 if data is None else data)

    def rows(self, shapes: Shapes) -> int:
        """Count how often each weight is used, when the tensors have these shapes."""
        if self.is_recurrent:
            return math.prod(shapes.get(q.name_of(self.input), [_UNKNOWN_ROWS])[:2])
        shape = shapes.get(q.name_of(self.node.outputs[0]))
        return _UNKNOWN_ROWS if shape is None else math.prod(shape) // self.weight.outputs

    def weights_read(self, shapes: Shapes) -> int:
        """Count the weights that one run reads, if its rows go to as many experts as they can."""
        matrices = min(len(self.weights), self.rows(shapes)) if self.has_experts else 1
        return matrices * self.weight.tensor.size

    def macs(self, shapes: Shapes) -> int:
        is_lookup = self.kind == LayerKind.EMBEDDING
        weights = self.weights[:1] if self.has_experts else self.weights  # a row has one expert
        return 0 if is_lookup else self.rows(shapes) * sum(x.tensor.size for x in weights)


@dataclass(frozen=True, eq=False)
class Layer:
    """Nodes that get the same config, because they share their input or their weights."""

    members: tuple[LayerNode, ...]
    """A tied embedding comes last."""
    single_item: bool = False
    """Whether the batch size is known to be 1, so that the input may have a per-tensor scale."""
    keeps_nan: bool = False
    """Whether a NaN in the input must reach the output. Quantization would make it a number."""
    is_nested: bool = False
    """Whether a member is in the body of an If, a Loop or a Scan."""
    precedes_global_pool: bool = False
    """Whether its members are convolutions, and a global average pool comes later."""
    is_reached: bool = True
    """Whether the samples run every member. If not, its error cannot be measured in full."""
    runs: float = 1
    """How often a member runs on the average sample."""
    is_prequantized: bool = False
    """Whether its checkpoint has all its weights in 4 bits, in groups that a kernel can take."""

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def kind(self) -> LayerKind:
        return self.members[0].kind

    @property
    def is_recurrent(self) -> bool:
        return all(member.is_recurrent for member in self.members)

    @property
    def has_experts(self) -> bool:
        return any(member.has_experts for member in self.members)

    @functools.cached_property
    def has_channels_per_expert(self) -> bool:
        """Whether each expert's input is its own neurons, of which other experts' say nothing.

        Calibration may never reach an expert, so such a layer is quantized from its weights alone.
        """
        return any(x.has_experts and reads_own_neurons(x.node) for x in self.members)

    @property
    def can_be_integer(self) -> bool:
        """Whether each member is one integer MatMul, whose input is calibrated."""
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
    def channel_pairs(self) -> int:
        """Its size if each kernel had one position."""
        return sum(weight.inputs * weight.outputs for weight in self.weights)

    @property
    def hadamard_size(self) -> int:
        """How many input channels a rotation mixes."""
        return math.gcd(self.inputs, 32)

    def input_size(self, shapes: Shapes) -> int:
        """Count the values in its distinct inputs, when the tensors have these shapes."""
        names = {q.name_of(member.input) for member in self.computing}
        return sum(math.prod(shapes.get(name, ())) for name in names)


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
