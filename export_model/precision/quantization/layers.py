"""Finding the layers whose weights can be rounded, and the forms that each can take."""

from __future__ import annotations

import enum
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import networkx
import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.whole_ops import ATTENTION
from export_model.precision.quantization import config
from export_model.precision.quantization.backends.onnxruntime.packing import can_pack
from export_model.precision.quantization.blocks import BLOCK
from export_model.precision.quantization.config import Form

_FEWEST_WEIGHTS = 256
_FEWEST_INPUTS = 8
_LONGEST_SUM = 1 << 16
"""Of 8-bit products, if it is to fit in 32 bits."""
_LARGEST_KERNEL = 64
"""In positions. The gathered windows take up to that many bytes for each value of the input."""


class Kind(enum.Enum):
    PRODUCT = enum.auto()
    """MatMul, Gemm, or a Conv that looks at one position."""
    CONVOLUTION = enum.auto()
    TABLE = enum.auto()
    OTHER = enum.auto()
    """It has no integer form, so its weights can only be stored small."""


@dataclass(frozen=True)
class Weight:
    """A constant operand. As a matrix, it has a row for each output, or each row of a table."""

    index: int
    """Among its node's inputs."""
    name: str
    tensor: ir.TensorProtocol
    shape: tuple[int, ...]
    """As the node sees it, which may be through a Transpose."""
    stored_transposed: bool
    outputs_last: bool

    @property
    def key(self) -> tuple[str, bool]:
        """The same for two operands that are the same matrix."""
        return self.name, self.stored_transposed != self.outputs_last

    @property
    def outputs(self) -> int:
        return self.shape[-1 if self.outputs_last else 0]

    @property
    def inputs(self) -> int:
        return self.shape[0 if self.outputs_last else 1]

    def matrix(self) -> np.ndarray:
        data = q.read(self.tensor).astype(np.float32, copy=False)
        return data.T if self.key[1] else data.reshape(self.outputs, -1)


@dataclass(frozen=True)
class Site:
    """One node that reads weights."""

    node: ir.Node
    kind: Kind
    weights: tuple[Weight, ...]

    @property
    def name(self) -> str:
        return q.name_of(self.node)

    @property
    def weight(self) -> Weight:
        return self.weights[0]

    @property
    def source(self) -> ir.Value:
        return q.operand(self.node, 0)

    @property
    def bias_adder(self) -> ir.Node | None:
        """The Add after a MatMul, which an integer form takes over."""
        add = q.only_reader(self.node.outputs[0], "Add") if self.node.op_type == "MatMul" else None
        bias = None if add is None else q.other_operand(add, self.node.outputs[0])
        fits = bias is not None and q.dims(bias) == [self.weight.outputs]
        return add if fits and q.per_channel(bias) is not None else None

    @property
    def result(self) -> ir.Value:
        """Of an integer form."""
        return (self.bias_adder or self.node).outputs[0]

    def bias(self) -> np.ndarray:
        add = self.bias_adder
        value = (
            q.optional(self.node, 2) if add is None else q.other_operand(add, self.node.outputs[0])
        )
        data = q.per_channel(None if value is None else q.behind(value, "Cast"))
        return np.zeros(self.weight.outputs, np.float32) + (0 if data is None else data)


@dataclass(frozen=True, eq=False)
class Layer:
    """Sites that take one form, because they share their input or their weights.

    A table comes after any product that it is tied to.
    """

    sites: tuple[Site, ...]
    one_item: bool = False
    """Whether each input is known to hold one item of a batch, and so may have one scale."""
    keeps_nan: bool = False
    """Whether it looks for a NaN in its input, which rounding would turn into a number."""

    @property
    def kind(self) -> Kind:
        return self.sites[0].kind

    @property
    def products(self) -> list[Site]:
        """The sites that compute, as a table does not."""
        return [site for site in self.sites if site.kind != Kind.TABLE]

    @property
    def tied_table(self) -> Weight | None:
        last = self.sites[-1]
        return last.weight if last.kind != self.kind else None

    @property
    def weights(self) -> list[Weight]:
        return list({w.key: w for site in self.sites for w in site.weights}.values())

    @property
    def size(self) -> int:
        return sum(weight.tensor.size for weight in self.weights)

    @property
    def block(self) -> int:
        """How many channels a rotation mixes."""
        return math.gcd(self.sites[0].weight.inputs, 32)

    def float_forms(self) -> list[Form]:
        shapes = [weight.shape for site in self.sites for weight in site.weights]
        return [x for x in config.FLOAT_FORMS if all(can_pack(shape, x.bits) for shape in shapes)]

    def integer_forms(self) -> list[Form]:
        """The last is the most accurate, as a rule."""
        if self.kind == Kind.CONVOLUTION:
            return [config.PLAIN, config.BALANCED]
        if self.kind != Kind.PRODUCT:
            return []
        found = [config.PLAIN, config.BALANCED, config.BY_ROW]
        if self.block >= _FEWEST_INPUTS:
            found += [config.ROTATED, config.ROTATED_BY_ROW]
            if self.sites[0].weight.inputs >= 4 * config.SIDE_CHANNELS and not self.tied_table:
                found += [config.WITH_SIDE, config.WITH_SIDE_BY_ROW]
        if self.one_item or all(site.node.op_type == "Conv" for site in self.products):
            return found
        # A MatMul's batch may be on any axis, or be folded into one. A row is always one item's.
        return [form for form in found if form.by_row]

    def block_forms(self) -> list[Form]:
        weight = self.sites[0].weight
        is_matrix = self.kind == Kind.PRODUCT or (
            self.kind == Kind.TABLE and len(weight.shape) == 2
        )
        fits = is_matrix and weight.inputs % BLOCK == 0
        return [config.BLOCKS_OF_8, config.BLOCKS_OF_4, config.ROTATED_BLOCKS_OF_4] if fits else []


def find_layers(
    model: ir.Model, left_out: Container[str | None] = (), tying: bool = False
) -> list[Layer]:
    """Those of the main graph, in graph order, without the nodes that are named.

    With `tying`, a table shares the form of a product that has its weights, and is stored once.
    That is for a decoder, whose only float inputs are its own earlier results.
    """
    sites = [s for node in model.graph if node.name not in left_out and (s := site_of(node))]
    groups = networkx.utils.UnionFind()
    for site in sites:
        ties = tying and site.kind == Kind.TABLE and len(site.weight.shape) == 2
        kind = Kind.PRODUCT if ties else site.kind
        shared: list[object] = [(kind, weight.key) for weight in site.weights]
        if site.kind == Kind.PRODUCT:
            shared.append((site.source, site.node.op_type == "Conv"))
        groups.union(site.name, *shared)
    members: dict[object, list[Site]] = {}
    for site in sites:
        members.setdefault(groups[site.name], []).append(site)
    alone, layers = _takes_one_item(model), []
    takes_floats = not tying and any(
        x.dtype and x.dtype.is_floating_point() for x in model.graph.inputs
    )
    for each in members.values():
        one_item = all(_has_one_item(site, alone) for site in each if site.kind != Kind.TABLE)
        in_order = tuple(sorted(each, key=lambda site: site.kind == Kind.TABLE))
        layers.append(Layer(in_order, one_item, keeps_nan=takes_floats and not one_item))
    return layers


def _takes_one_item(model: ir.Model) -> bool:
    """Whether the batch is fixed at 1.

    The inputs alone do not tell, since [1, n, width] may be one step of n sequences. Attention and
    convolutions do, since they have their batch on axis 0.
    """
    batched = [q.operand(x, 0) for x in model.graph.all_nodes() if q.kind(x) in ("Conv", ATTENTION)]
    return bool(batched) and all(map(_starts_with_1, (*model.graph.inputs, *batched)))


def _starts_with_1(value: ir.Value) -> bool:
    return (dims := q.dims(value)) is not None and dims[:1] in ([], [1])


def _has_one_item(site: Site, alone: bool) -> bool:
    """`alone` says that the model takes one item. A dynamic length may still hold padding."""
    if site.node.op_type == "Conv":
        return _starts_with_1(site.source)
    return alone and q.static_shape(site.source) is not None


def site_of(node: ir.Node) -> Site | None:
    kind = q.kind(node)
    if kind not in ops.PRODUCTS | ops.RECURRENT | {"Gather"} or node.outputs[0].dtype != q.FLOAT:
        return None
    if all(map(q.is_weight, q.operands(node))):
        return None
    weights = tuple(_weights(node))
    if not weights:
        return None
    if kind == "Gather":
        return Site(node, Kind.TABLE, weights) if q.attr(node, "axis", 0) == 0 else None
    if len(weights) > 1 or weights[0].index != 1 or not _has_integer_form(node, weights[0]):
        return Site(node, Kind.OTHER, weights)
    pointwise = set(weights[0].shape[2:]) <= {1} and set(q.attr(node, "strides", [1])) == {1}
    if pointwise and not any(q.attr(node, "pads", [])):
        return Site(node, Kind.PRODUCT, weights)
    # With an odd count, the kernel would pair weights of different positions.
    return Site(node, Kind.OTHER if weights[0].inputs % 2 else Kind.CONVOLUTION, weights)


def _weights(node: ir.Node) -> Iterator[Weight]:
    for index, value in enumerate(node.inputs[: 3 if q.kind(node) in ops.RECURRENT else 2]):
        shape = None if value is None else q.static_shape(value)
        if value is None or shape is None or len(shape) < 2 or math.prod(shape) < _FEWEST_WEIGHTS:
            continue
        flip = q.made_by(value, "Transpose")
        flipped = flip is not None and q.permutation(flip) == (1, 0)
        source = q.behind(q.operand(flip, 0) if flip and flipped else value, "Cast")
        tensor = q.stored(source)
        if tensor is not None and tensor.dtype in ops.KERNEL_TYPES:
            right = index == 1 and q.kind(node) in ("Gemm", "MatMul") and len(shape) == 2
            last = right and not q.attr(node, "transB")
            yield Weight(index, q.name_of(source), tensor, shape, flipped, last)


def _has_integer_form(node: ir.Node, weight: Weight) -> bool:
    if q.kind(node) not in ("Conv", "Gemm", "MatMul") or q.rank(q.operand(node, 0)) is None:
        return False
    if node.op_type != "Conv" and len(weight.shape) != 2:
        return False
    bias = q.optional(node, 2)
    if bias is not None and (q.rank(bias) != 1 or q.per_channel(q.behind(bias, "Cast")) is None):
        return False
    usual = {"group": 1, "transA": 0, "alpha": 1, "beta": 1}
    return (
        all(q.attr(node, name, value) == value for name, value in usual.items())
        and weight.inputs >= _FEWEST_INPUTS
        and weight.tensor.size // weight.outputs <= _LONGEST_SUM
        and math.prod(weight.shape[2:]) <= _LARGEST_KERNEL
    )
