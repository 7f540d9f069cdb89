"""Questions about one node or value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

DETACHED = "<module>"
"""The location of a captured weight whose data is still with the PyTorch module."""
MODULE = "module"
"""Node metadata: the path of the PyTorch module that the node came from."""
ROLE = "role"
"""Node metadata: "conv" on the MatMuls that compute a convolution."""

FLOAT = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16
INT8 = ir.DataType.INT8
INT64 = ir.DataType.INT64
BOOL = ir.DataType.BOOL

SMALL_CONSTANT = 64
"""Up to this many elements, a constant is a coefficient. Above it, it is a weight."""

Dim = int | str | None
"""A static size, a symbolic one, or unknown."""
_T = TypeVar("_T")


def kind(node: ir.Node) -> str:
    """The op type, prefixed with its domain unless that is the standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attr(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attrs(node: ir.Node) -> dict[str, Any]:
    return {name: found.value for name, found in node.attributes.items()}


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the op requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    """The input of a binary op that is not `value`."""
    return operand(node, 1 if node.inputs[0] is value else 0)


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def module_of(node: ir.Node | None) -> str:
    return node.metadata_props.get(MODULE, "") if node is not None else ""


def type_variables(node: ir.Node, schema: OpSchema) -> Iterator[tuple[str, ir.Value | None]]:
    """Each input and output, after the name of its type in the op's schema."""
    for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        yield from zip((formal.type_str for formal in formals), values, strict=False)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH:
            yield found.value
        elif found.type == ir.AttributeType.GRAPHS:
            yield from found.value


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Each node, followed by those of its subgraphs. It is faster than onnx-ir's iterator."""
    for node in graph:
        yield node
        if node.attributes:
            for body in subgraphs(node):
                yield from all_nodes(body)


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, and then each subgraph after the one that holds it."""
    yield model.graph
    yield from [
        body for node in all_nodes(model.graph) if node.attributes for body in subgraphs(node)
    ]


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Inputs, weights and node outputs, those of subgraphs included."""
    for graph in all_graphs(model):
        yield from graph.inputs
        yield from (value for value in graph.initializers.values() if not value.is_graph_input())
        for node in graph:
            yield from node.outputs


def dims(value: ir.Value) -> list[Dim] | None:
    """The shape, or None when even the rank is unknown."""
    if value.shape is None:
        return None
    return [dim if isinstance(dim, int) else dim.value for dim in value.shape]


def last_dim(value: ir.Value) -> Dim:
    """The size of the last axis. None for a scalar, or if the rank is unknown."""
    return (dims(value) or [None])[-1]


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    if value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def same_dims(a: Sequence[Dim] | None, b: Sequence[Dim] | None) -> bool:
    """Whether two shapes are known to be equal."""
    return a is not None and b is not None and None not in a and list(a) == list(b)


def is_tensor(value: ir.Value, dtype: ir.DataType) -> bool:
    """Whether the value is a tensor (and not a sequence) of this type."""
    return isinstance(value.type, ir.TensorType) and value.dtype == dtype


def is_plain_tensor(value: ir.Value) -> bool:
    """Whether it is a tensor of one of numpy's own numeric types, which a session can give back."""
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
        return False
    return value.type.dtype.numpy().isbuiltin == 1


def stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind a constant, unread. An input with a default is not a constant."""
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def read(tensor: ir.TensorProtocol) -> np.ndarray:
    """A tensor's data. A file is mapped only for as long as the array lives."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.size and tensor.dtype.bitwidth >= 8:
        shape = tensor.shape.numpy()
        return np.asarray(
            np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, shape)
        )
    return tensor.numpy()


def constant(value: ir.Value | None, limit: int = 4096) -> np.ndarray | None:
    """The data of a constant of at most `limit` elements."""
    tensor = stored(value)
    if isinstance(tensor, ir.ExternalTensor) and tensor.location == DETACHED:
        return None
    return read(tensor) if tensor is not None and tensor.size <= limit else None


def small_weight(value: ir.Value | None) -> np.ndarray | None:
    """The data of a constant such as a bias, which may be long but is never large."""
    return constant(value, limit=1 << 20)


def integers(value: ir.Value | None) -> list[int] | None:
    data = constant(value)
    return None if data is None else [int(item) for item in data.reshape(-1)]


def scalar(value: ir.Value | None) -> float | None:
    data = constant(value, limit=1)
    return None if data is None or data.size != 1 else float(data.reshape(()))


def is_weight(value: ir.Value | None) -> bool:
    """Whether it is a constant, or one widened and scaled by ops that the runtime folds at load."""
    if value is None:
        return False
    while (scaling := made_by(value, "Mul")) and stored(scaling.inputs[1]) is not None:
        value = operand(scaling, 0)
    cast = made_by(value, "Cast")
    return stored(operand(cast, 0) if cast is not None else value) is not None or _unpacks(value)


def _unpacks(value: ir.Value) -> bool:
    """Whether it joins a stored tensor's high bits and another's low bits."""
    add = made_by(value, "Add")
    if add is None or made_by(behind(operand(add, 1), "Cast"), "BitwiseAnd") is None:
        return False
    low = behind(operand(add, 1), "Cast", "BitwiseAnd", "Concat", "BitShift")
    return stored(low) is not None and is_weight(add.inputs[0])


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The producer, if it is one of `kinds`."""
    node = value.producer() if value is not None else None
    return node if node is not None and kind(node) in kinds else None


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> Iterator[_T]:
    """Yield the starts and all that `neighbours` leads to from them, once each, depth first."""
    stack = list(dict.fromkeys(starts))
    seen = set(stack)
    while stack:
        yield (item := stack.pop())
        unseen = [other for other in dict.fromkeys(neighbours(item)) if other not in seen]
        seen.update(unseen)
        stack += unseen


def uses_downstream(
    start: ir.Value, follows: Callable[[ir.Node], bool]
) -> Iterator[tuple[ir.Node, int]]:
    """Yield each use of the value, and of the results of those readers that it `follows`."""

    def results(value: ir.Value) -> list[ir.Value]:
        return [x for node in value.consumers() if follows(node) for x in node.outputs]

    for value in reachable([start], results):
        yield from value.uses()


def data_sources(value: ir.Value) -> list[ir.Value]:
    """Return the operands of a value's producer, unless that reads only their shapes."""
    node = value.producer()
    return [] if node is None or kind(node) in ("Shape", "Size") else list(operands(node))


def behind(value: ir.Value, *kinds: str) -> ir.Value:
    """Follow the first input upstream, for as long as the producer is one of `kinds`."""
    while (node := made_by(value, *kinds)) is not None:
        value = operand(node, 0)
    return value


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the value's data, and not only its shape."""
    return [node for node in value.consumers() if kind(node) not in ("Shape", "Size")]


def only_reader(value: ir.Value, *kinds: str) -> ir.Node | None:
    """The one node that needs the value, if it is in the same graph and one of `kinds`."""
    nodes = readers(value)
    if value.is_graph_output() or len(nodes) != 1 or nodes[0].graph is not value.graph:
        return None
    return nodes[0] if not kinds or kind(nodes[0]) in kinds else None


def silu_of(value: ir.Value) -> ir.Value | None:
    """The output of `value * Sigmoid(value)`, if nothing else needs the value."""
    users = {kind(node): node for node in readers(value)}
    if value.is_graph_output() or len(readers(value)) != 2 or users.keys() != {"Mul", "Sigmoid"}:
        return None
    gate = users["Mul"]
    return gate.outputs[0] if only_reader(users["Sigmoid"].outputs[0]) is gate else None


def without_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Split `x + bias`, for a constant vector over the last axis, if the sum has one reader."""
    node, shape = made_by(value, "Add"), dims(value)
    if node is not None and shape and only_reader(value) is not None:
        for bias in operands(node):
            x = other_operand(node, bias)
            if is_weight(bias) and dims(bias) == shape[-1:] and dims(x) == shape:
                return x, bias
    return value, None


def affine_after(value: ir.Value, shape: list[int]) -> tuple[ir.Value, np.ndarray, np.ndarray]:
    """Step past `value * gamma + beta`, for constants of this shape. Either may be absent.

    Returns the result, and both constants as vectors.
    """
    value, gamma = _through_constant(value, "Mul", shape, 1)
    value, beta = _through_constant(value, "Add", shape, 0)
    return value, gamma, beta


def _through_constant(
    value: ir.Value, op: str, shape: list[int], neutral: int
) -> tuple[ir.Value, np.ndarray]:
    node = only_reader(value, op)
    data = small_weight(other_operand(node, value)) if node is not None else None
    fits = data is not None and list(data.shape) in (shape, [1, *shape])
    if node is not None and data is not None and fits and data.ndim <= (rank(value) or 0):
        return node.outputs[0], data.ravel()
    return value, np.full(shape, neutral).ravel()


def permutation(node: ir.Node) -> tuple[int, ...] | None:
    """A Transpose's permutation; None if it is implicit and the rank is unknown."""
    perm = attr(node, "perm")
    if perm is not None:
        return tuple(perm)
    count = rank(operand(node, 0))
    return None if count is None else tuple(reversed(range(count)))


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
