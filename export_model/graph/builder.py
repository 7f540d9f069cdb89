"""Adding typed nodes to a graph, and swapping them in for old ones."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from export_model.graph import query as q
from export_model.graph.composite_ops import DOMAIN
from export_model.graph.node_types import infer_outputs
from export_model.graph.ops import MICROSOFT, OPSET

Size = int | ir.Value
"""A static size, or a one-element int64 tensor that holds a dynamic one."""


class _Scope:
    """What the builders of one model share."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.opsets = model, model.opset_imports
        self.sizes: dict[tuple[int, str], ir.Value] = {}

    @functools.cached_property
    def numbers(self) -> Iterator[int]:
        """The suffixes for new names. It is lazy, since most passes add no node."""
        named: list[Any] = [*q.all_values(self._model), *q.all_nodes(self._model.graph)]
        suffixes = (q.name_of(item).rpartition("#")[2] for item in named)
        return itertools.count(1 + max((int(s) for s in suffixes if s.isdecimal()), default=0))


def begin_edit(model: ir.Model) -> None:
    """Ready a model for `Builder`. Call it before each walk through the nodes."""
    scope = _Scope(model)
    for graph in q.all_graphs(model):
        graph.meta["scope"] = scope


def new_model(stem: str) -> tuple[ir.Model, Builder]:
    """An empty model, and a builder that adds to its end."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=stem)
    model = ir.Model(graph, ir_version=10)
    begin_edit(model)
    return model, Builder.at_end(graph, stem)


def end_edit(model: ir.Model) -> None:
    """Drop the nodes, weights and opset imports that nothing uses."""
    for graph in reversed(list(q.all_graphs(model))):
        _prune(graph)
    common.RemoveUnusedOpsetsPass()(model)


@contextlib.contextmanager
def absent_outputs_kept(model: ir.Model) -> Iterator[None]:
    """An output that is left out has no name and no type, which other libraries would fill in."""
    absent = [x for node in q.all_nodes(model.graph) for x in node.outputs if x.name == ""]
    yield
    for value in absent:
        value.name, value.type, value.shape = "", None, None


def make_names_unique(model: ir.Model) -> None:
    """Across the whole model, since plans go by name. ONNX lets sibling subgraphs share names."""
    with absent_outputs_kept(model):
        common.NameFixPass()(model)
    numbers = _Scope(model).numbers
    for items in (list(model.graph.all_nodes()), list(q.all_values(model))):
        seen: set[str | None] = set()
        for item in items:
            if item.name and item.name in seen:
                item.name = f"{item.name.partition('#')[0]}#{next(numbers)}"
            seen.add(item.name)


def _prune(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            discard(node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]


def discard(node: ir.Node) -> None:
    """Remove a node whose outputs are unused, and release what its subgraphs read."""
    for body in q.subgraphs(node):
        for inner in body.all_nodes():
            inner.resize_inputs(0)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


class Builder:
    """Adds nodes next to an anchor node, whose name and module they inherit.

    `b.Add(x, 1.0)` adds a standard op. Python numbers take the type of the op's tensor input;
    lists and arrays become constants as they are.
    """

    def __init__(self, anchor: ir.Node, *, after: bool = False) -> None:
        assert anchor.graph is not None
        self._start(anchor.graph, q.name_of(anchor) or anchor.op_type)
        self._anchor: ir.Node | None = anchor
        self._after = after
        self.metadata = dict(anchor.metadata_props)

    def _start(self, graph: ir.Graph, stem: str) -> None:
        self.graph = graph
        self._scope: _Scope = graph.meta["scope"]
        self._stem = stem.partition("#")[0]

    @classmethod
    def at_start(cls, graph: ir.Graph, stem: str) -> Builder:
        builder = cls.__new__(cls)
        builder._start(graph, stem)
        builder._anchor, builder._after, builder.metadata = next(iter(graph), None), False, {}
        return builder

    @classmethod
    def at_end(cls, graph: ir.Graph, stem: str) -> Builder:
        builder = cls.at_start(graph, stem)
        builder._anchor = None
        return builder

    @classmethod
    def following(cls, value: ir.Value) -> Builder:
        """A builder at the first place where `value` exists."""
        producer = value.producer()
        if producer is not None:
            return cls(producer, after=True)
        assert value.graph is not None
        return cls.at_start(value.graph, q.name_of(value))

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def name(self) -> str:
        """A name that is new to the model."""
        return f"{self._stem}#{next(self._scope.numbers)}"

    def const(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        if isinstance(data, list | tuple) and not data:
            dtype = dtype or q.INT64
        return self.weight(ir.Tensor(np.asarray(data, dtype.numpy() if dtype else None)))

    def weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(self.name(), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def node(
        self, op_type: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        typed = [x.dtype for x in inputs if isinstance(x, ir.Value) and x.dtype != q.BOOL]
        values = [self._value(x, typed[0] if typed else None) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        results = [ir.Value(name=self.name()) for _ in range(outputs)]
        node = ir.Node(
            domain,
            op_type,
            values,
            [_attribute(key, value) for key, value in attributes.items() if value is not None],
            outputs=results,
            name=results[0].name,
            metadata_props=dict(self.metadata),
        )
        if self._anchor is None:
            self.graph.append(node)
        elif self._after:
            self.graph.insert_after(self._anchor, node)
            self._anchor = node
        else:
            self.graph.insert_before(self._anchor, node)
        version = self._scope.opsets.setdefault(domain, 1 if domain else OPSET)
        if domain in ("", DOMAIN) and not any(q.subgraphs(node)):
            infer_outputs(node, version)
        return node

    def contrib(self, op_type: str, *inputs: Any, like: ir.Value, **attributes: Any) -> ir.Value:
        """Add one of onnxruntime's own ops, whose output has the type and shape of `like`."""
        return typed_like(self.op(op_type, *inputs, domain=MICROSOFT, **attributes), like)

    def _value(self, given: Any, dtype: ir.DataType | None) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        return self.const(given, dtype if type(given) in (int, float) else None)

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return value if value.dtype == dtype else self.Cast(value, to=int(dtype))

    def size(self, value: ir.Value, axis: int) -> Size:
        """One axis's size. Axes with the same symbol share a node, so call it in graph order."""
        shape = q.dims(value)
        assert shape is not None
        dim, axis = shape[axis], axis % len(shape)
        if isinstance(dim, int):
            return dim
        key = (id(self.graph), dim or self.name())
        if key not in self._scope.sizes:
            self._scope.sizes[key] = self.Shape(value, start=axis, end=axis + 1)
        return self._scope.sizes[key]

    def input_size(self, value: ir.Value, axis: int) -> Size:
        """The same, read from a graph input if one has it, so that `value` may be fused away."""
        dim = (q.dims(value) or [])[axis]
        for given in self.graph.inputs if isinstance(dim, str) else ():
            if dim in (dims := q.dims(given) or []):
                return self.size(given, dims.index(dim))
        return self.size(value, axis)

    def vector(self, *sizes: Size) -> ir.Value:
        """The sizes as one int64 tensor."""
        if all(isinstance(size, int) for size in sizes):
            return self.const(sizes, q.INT64)
        parts = [self.const([size]) if isinstance(size, int) else size for size in sizes]
        return self.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def arange(self, count: Size) -> ir.Value:
        return self.Range(0, self.Squeeze(self.vector(count)), 1)

    def scan(
        self,
        step: Callable[..., Sequence[ir.Value]],
        *sequences: ir.Value,
        start: Sequence[ir.Value] = (),
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        """Call `step(builder, *state, *items)` on each item along axis 0, and stack its results.

        Its first results are the next state, which begins as `start`. They are not stacked.
        """
        state = [typed_like(ir.Value(name=self.name()), value) for value in start]
        items = [ir.val(self.name(), s.dtype, (q.dims(s) or [])[1:] or None) for s in sequences]
        body = self._body(step, state + items)
        attributes |= {"body": body, "num_scan_inputs": len(items)}
        node = self.node("Scan", *start, *sequences, outputs=len(body.outputs), **attributes)
        for index, (result, item) in enumerate(zip(node.outputs, body.outputs, strict=True)):
            shape, stacked = q.dims(item), [None] * (index >= len(start))
            result.type = item.type
            result.shape = None if shape is None else ir.Shape([*stacked, *shape])
        return node.outputs

    def repeat(
        self, count: int | ir.Value, step: Callable[..., Sequence[ir.Value]], *start: ir.Value
    ) -> Sequence[ir.Value]:
        """Call `step(builder, *state)` on its own results. A dynamic count makes a Loop."""
        state: Sequence[ir.Value] = start
        if isinstance(count, int):
            for _ in range(count):
                state = step(self, *state)
            return state
        counters = [ir.val(self.name(), dtype, []) for dtype in (q.INT64, q.BOOL)]
        carried = [typed_like(ir.Value(name=self.name()), value) for value in start]
        body = self._body(
            lambda b, _, going, *state: [b.Identity(going), *step(b, *state)], counters + carried
        )
        node = self.node("Loop", count, self.const(True), *start, outputs=len(start), body=body)
        return [typed_like(*pair) for pair in zip(node.outputs, start, strict=True)]

    def branch(
        self,
        condition: ir.Value,
        then: Callable[[Builder], Sequence[ir.Value]],
        otherwise: Callable[[Builder], Sequence[ir.Value]],
    ) -> Sequence[ir.Value]:
        """The results of one function or the other. Their shapes may differ."""
        first, second = self._body(then, []), self._body(otherwise, [])
        node = self.node(
            "If", condition, outputs=len(first.outputs), then_branch=first, else_branch=second
        )
        for result, item in zip(node.outputs, first.outputs, strict=True):
            result.type = item.type
        return node.outputs

    def _body(self, make: Callable[..., Sequence[ir.Value]], inputs: list[ir.Value]) -> ir.Graph:
        body = ir.Graph(inputs, [], nodes=[], name=self.name())
        body.meta["scope"] = self._scope
        inner = Builder.at_end(body, self._stem)
        inner.metadata = dict(self.metadata)
        body.outputs.extend(make(inner, *inputs))
        return body


def _attribute(name: str, value: Any) -> ir.Attr:
    """onnx-ir would find a list's type by testing it against its protocols, which is slow."""
    is_integers = isinstance(value, list | tuple) and value and all(type(x) is int for x in value)
    return ir.convenience.convert_attribute(
        name, value, ir.AttributeType.INTS if is_integers else None
    )


def typed_like(value: ir.Value, model: ir.Value, shape: Sequence[q.Dim] | None = None) -> ir.Value:
    """Give `value` the element type of `model`, and its shape unless another is given."""
    retype(value, model.dtype)
    shape = shape or q.dims(model)
    value.shape = None if shape is None else ir.Shape(shape)
    return value


def retype(value: ir.Value, dtype: ir.DataType | None) -> None:
    """Set a tensor's element type. Values may share a type object, so this makes a new one."""
    value.type = None if dtype is None else ir.TensorType(dtype)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make everything that used the node output `old` use the equal value `new`.

    A value that nothing uses yet inherits the old name, so a name means the same data at every
    stage. Diagnosis relies on that.
    """
    producer = old.producer()
    assert producer is not None
    builder = Builder(producer, after=True)
    movable = new.producer() is not None and new.graph is old.graph and not new.is_graph_output()
    if old.is_graph_output() and not movable:
        new = builder.Identity(new)
    if old.is_graph_output() or (not new.uses() and (movable or new.is_initializer())):
        name, old.name = old.name, builder.name()
        new.name = name
        if old.shape is not None and (old.is_graph_output() or q.static_shape(new) is None):
            new.shape = old.shape.copy()
    if new.type is None:
        new.type = old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    if not any(value.uses() or value.is_graph_output() for value in producer.outputs):
        discard(producer)


def replace_outputs(node: ir.Node, values: Sequence[ir.Value]) -> None:
    """Replace each of the node's outputs that is used."""
    for old, new in zip(list(node.outputs), values, strict=True):
        if old.uses() or old.is_graph_output():
            replace(old, new)


def redirect(old: ir.Value, new: ir.Value, uses: Sequence[tuple[ir.Node, int]]) -> None:
    """Point the given uses of `old` at `new`."""
    for node, index in uses:
        assert node.inputs[index] is old
        node.replace_input_with(index, new)
