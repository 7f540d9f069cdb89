"""Make the graph itself fail outside its domain, for callers that never see `load`.

    Shape(x) -> LessOrEqual(32) -> Where -> Reshape([0.0], ·)    named "Requires: n <= 32"

ONNX has no assertion. A Reshape of one value to the shape [0] fails on every provider, and the
error gives the node's name. Nothing reads its result, so the model's own nodes fuse as before.
"""

from __future__ import annotations

import ast
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import onnx_ir as ir

from export_model.errors import InputError
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.graph.ports import describe_ports
from export_model.report import ValueRange
from export_model.shapes.axes import axis_formula, dynamic_axes
from export_model.shapes.decoder import is_state
from export_model.shapes.expressions import Expression
from export_model.shapes.input_checks import AxisRules

PREFIX = "Requires: "
"""How the name of each assertion node starts."""
_METADATA = "export_model.domain"
_DOUBLE = ir.DataType.DOUBLE
_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.BitAnd: "And", ast.BitOr: "Or"},
    **{ast.Eq: "Equal", ast.Lt: "Less", ast.LtE: "LessOrEqual", ast.Gt: "Greater"},
    **{ast.GtE: "GreaterOrEqual", ast.USub: "Neg", ast.Invert: "Not"},
}


@dataclass
class StoredDomain:
    """The domain as the file's metadata has it, so that `optimize` keeps it without a report."""

    axis_rules: AxisRules = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    values: dict[str, ValueRange] = field(default_factory=dict)


def store_domain(model: ir.Model, domain: StoredDomain) -> None:
    if domain != StoredDomain():
        model.metadata_props[_METADATA] = json.dumps(msgspec.to_builtins(domain))


def take_domain(model: ir.Model) -> StoredDomain | None:
    """Remove the stored domain and its assertions from one of our graphs. None for any other."""
    text = model.metadata_props.pop(_METADATA, None)
    if text is None:
        return None
    end_edit(model)
    try:
        domain = msgspec.json.decode(text, type=StoredDomain)
        domain.conditions = [Expression(each).text for each in domain.conditions]
    except ValueError as error:
        raise InputError(f"The model's '{_METADATA}' is damaged.", "Export again.") from error
    return domain


def add_assertions(
    model: ir.Model, conditions: Sequence[str], values: Mapping[str, ValueRange], tied_axes: bool
) -> None:
    """Assert the guards and value ranges. Call it last, since every pass drops unread nodes.

    With `tied_axes`, axes that share a name must be equal, and one such as "2 * n" must fit.
    """
    begin_edit(model)
    b = Builder.at_start(model.graph, "domain")
    sizes = _SizeEmitter(b, model)
    tests = [(text, sizes.compute(text)) for text in conditions if sizes.can_compute(text)]
    if tied_axes:
        tests += sizes.ties()
    if sizes.zero_divisors:
        any_is_zero = functools.reduce(b.Or, sizes.zero_divisors)
        tests.append(("no size is divided by 0", b.Not(any_is_zero)))
    for value in model.graph.inputs:
        if value.name in values:
            tests += _value_tests(b, value, values[q.name_of(value)], model.opset_imports[""])
    for text, holds in dict(tests).items():
        # WebGPU would run a Cast on the GPU, and wait for its result.
        shape = b.Where(holds, b.const([1]), b.const([0]))
        node = b.node("Reshape", b.const([0], q.FLOAT), shape, allowzero=1)
        node.name, node.outputs[0].shape = PREFIX + text, ir.Shape([None])


def only_assertions(model: ir.Model) -> ir.Model:
    """Return a copy with only its assertions, which is quick to open and to run."""
    copy = model.clone()
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(x.outputs[0] for x in copy.graph if q.name_of(x).startswith(PREFIX))
    end_edit(copy)
    return copy


class _Axis(NamedTuple):
    input: str
    position: int
    label: str


class _SizeEmitter:
    """Computes expressions in the axes' names, as tensors of shape [1]."""

    def __init__(self, b: Builder, model: ir.Model) -> None:
        self._b, self._inputs = b, {q.name_of(x): x for x in model.graph.inputs}
        self._ports = describe_ports(model.graph.inputs)
        # A runtime may pass a decoder's whole buffer for its past, of which a part is filled.
        axes = map(_Axis._make, dynamic_axes(self._ports))
        self._axes = [axis for axis in axes if not is_state(axis.input)]
        self._defining_axes: dict[str, _Axis] = {}
        """For each name, the input's axis that gives its size: its own, or one like "2 * n"."""
        self._computed: dict[str, ir.Value] = {}
        self.zero_divisors: list[ir.Value] = []
        """For each divisor that is not a constant, whether it is 0."""
        for axis in self._axes:
            if axis_formula(axis.label, self._ports) is None:
                self._defining_axes.setdefault(axis.label, axis)
        for axis in self._axes:
            derived = axis_formula(axis.label, self._ports)
            unknown = set() if derived is None else derived.axes - self._defining_axes.keys()
            if len(unknown) == 1:
                self._defining_axes[unknown.pop()] = axis

    def can_compute(self, text: str) -> bool:
        return Expression(text).axes <= self._defining_axes.keys()

    def ties(self) -> Iterator[tuple[str, ir.Value]]:
        """Yield a test for each axis whose size must follow from another's."""
        for axis in self._axes:
            name, index, label = axis
            derived = axis_formula(label, self._ports)
            if derived is None and self._defining_axes[label] != axis:
                size = self._read(self._defining_axes[label])
            elif derived is not None and self.can_compute(label):
                size = self.compute(label)
            else:
                continue
            yield f"axis {index} of {name} is {label}", self._op("Equal", self._read(axis), size)

    def compute(self, text: str) -> ir.Value:
        return self._of(ast.parse(Expression(text).text, mode="eval").body)

    def _read(self, axis: _Axis) -> ir.Value:
        return self._b.Shape(self._inputs[axis.input], start=axis.position, end=axis.position + 1)

    def _named(self, name: str) -> ir.Value:
        """Emit a named size. If no axis has it, solve for it in a linear label such as "2 * n"."""
        size, label = self._read(self._defining_axes[name]), self._defining_axes[name].label
        if label == name:
            return size
        start, end = (self.compute(re.sub(rf"\b{name}\b", x, label)) for x in "01")
        return self._op("Div", self._op("Sub", size, start), self._op("Sub", end, start))

    def _of(self, node: ast.expr) -> ir.Value:
        """Emit a subexpression once, however many conditions share it."""
        if (text := ast.unparse(node)) not in self._computed:
            self._computed[text] = self._new(node)
        return self._computed[text]

    def _new(self, node: ast.expr) -> ir.Value:
        match node:
            case ast.Constant(value=int() as number) if abs(number) < 2**62:
                return self._b.const([number])
            case ast.Constant(value=int() | float() as number):
                return self._b.const([number], _DOUBLE)
            case ast.Name(id=name):
                return self._named(name)
            case ast.UnaryOp(sign, operand):
                return self._op(_OPERATORS[type(sign)], self._of(operand))
            case ast.Compare(left, [ast.NotEq()], [right]):
                return self._b.Not(self._op("Equal", self._of(left), self._of(right)))
            case ast.Compare(left, [comparison], [right]):
                return self._op(_OPERATORS[type(comparison)], self._of(left), self._of(right))
            case ast.BinOp(left, op, right):
                return self._binary(op, self._of(left), self._of(right))
        assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        return self._call(node.func.id.lower(), [self._of(each) for each in node.args])

    def _op(self, op_type: str, *operands: ir.Value) -> ir.Value:
        if any(value.dtype == _DOUBLE for value in operands):
            operands = tuple(self._b.cast(value, _DOUBLE) for value in operands)
        return self._b.op(op_type, *operands)

    def _binary(self, op: ast.operator, left: ir.Value, right: ir.Value) -> ir.Value:
        b = self._b
        if type(op) in _OPERATORS:
            return self._op(_OPERATORS[type(op)], left, right)
        if left.dtype == right.dtype == q.INT64:  # onnxruntime-web has no float64
            if isinstance(op, ast.Pow) and 1 <= (power := q.scalar(right) or 0) <= 4:
                return functools.reduce(b.Mul, [left] * int(power))
            if isinstance(op, ast.Mod | ast.FloorDiv):
                return self._divided(op, left, right)
        left, right = b.cast(left, _DOUBLE), b.cast(right, _DOUBLE)  # where 0 is a safe divisor
        if isinstance(op, ast.Pow):
            return b.Pow(left, right)
        quotient = b.Div(left, right)
        if isinstance(op, ast.Div):
            return quotient
        whole = b.Floor(quotient)
        return whole if isinstance(op, ast.FloorDiv) else b.Sub(left, b.Mul(whole, right))

    def _divided(self, op: ast.operator, left: ir.Value, right: ir.Value) -> ir.Value:
        """Emit Python's // or %. A divisor of 0 fails an assertion of its own."""
        b = self._b
        if not q.scalar(right):
            self.zero_divisors.append(is_zero := b.Equal(right, 0))
            right = b.Add(right, b.cast(is_zero, q.INT64))
        rest = b.Mod(left, right)
        return rest if isinstance(op, ast.Mod) else b.Div(b.Sub(left, rest), right)

    def _call(self, name: str, operands: list[ir.Value]) -> ir.Value:
        b = self._b
        if name in ("abs", "max", "min"):
            return self._op(name.capitalize(), *operands)
        x = b.cast(operands[0], _DOUBLE)
        if name.startswith("trunc"):
            return b.cast(x, q.INT64)
        functions = {"ceil": b.Ceil, "floor": b.Floor, "round": b.Round, "sqrt": b.Sqrt}
        return next((function(x) for word, function in functions.items() if word in name), x)


def _value_tests(
    b: Builder, given: ir.Value, accepted: ValueRange, opset: int
) -> Iterator[tuple[str, ir.Value]]:
    """Emit the tests of `shapes/value_ranges.py`. An empty input passes them all."""
    name, is_float = given.name, given.dtype is not None and given.dtype.is_floating_point()

    @functools.cache
    def items() -> ir.Value:
        dtype = _DOUBLE if given.dtype == _DOUBLE else q.FLOAT
        return b.Flatten(b.cast(given, dtype), axis=int((q.rank(given) or 0) > is_float))

    def each_item(reduction: str, x: ir.Value) -> ir.Value:
        if opset < 18:
            return b.op(reduction, x, axes=[1])
        return b.op(reduction, x, b.const([1]))

    def nowhere(found: ir.Value) -> ir.Value:
        flat = b.Reshape(b.cast(found, q.FLOAT), b.const([-1]))
        return b.Less(b.ReduceSum(flat), b.const([0.5], q.FLOAT))

    def beyond(comparison: str, reduction: str, number: float) -> ir.Value:
        if is_float:
            return b.op(comparison, each_item(reduction, items()), limit(number))
        return b.op(comparison, b.cast(given, q.INT64), b.const(int(number)))

    def is_empty() -> ir.Value:
        return b.Equal(b.Size(given), b.const(0))

    def limit(number: float) -> ir.Value:
        return b.const(np.array(number), items().dtype)

    if not accepted.nan and is_float:
        yield f"{name} has no NaN", nowhere(b.IsNaN(items()))
    if not accepted.infinity and is_float:
        yield f"{name} has no infinity", nowhere(b.IsInf(items()))
    if not accepted.zeros:
        is_zero = b.Equal(each_item("ReduceL1", items()), limit(0))
        yield f"no item of {name} is all zeros", b.Or(nowhere(is_zero), is_empty())
    if accepted.minimum is not None:
        below = beyond("Less", "ReduceMin", accepted.minimum)
        yield f"{name} >= {accepted.minimum:.6g}", nowhere(below)
    if accepted.maximum is not None:
        above = beyond("Greater", "ReduceMax", accepted.maximum)
        yield f"{name} <= {accepted.maximum:.6g}", nowhere(above)
    if not accepted.constant:
        flat = b.Reshape(items(), b.const([1, -1]))
        least, most = each_item("ReduceMin", flat), each_item("ReduceMax", flat)
        is_same = b.And(b.Equal(least, most), b.Not(b.Equal(most, limit(0))))
        is_constant = b.And(is_same, b.Greater(b.Size(flat), b.const(1)))
        yield f"{name} is not one value throughout", nowhere(is_constant)
    if accepted.max_offset is not None:
        is_near = b.Not(b.Greater(b.Abs(items()), limit(accepted.max_offset)))
        holds = b.Or(b.Not(nowhere(is_near)), is_empty())
        yield f"some value of {name} is within {accepted.max_offset:.3g} of 0", holds
    if accepted.min_rms is None and accepted.max_rms is None:
        return
    rms = b.Sqrt(each_item("ReduceMean", b.Mul(items(), items())))
    if accepted.max_rms is not None:
        above = b.Greater(rms, limit(accepted.max_rms))
        yield f"the RMS of each item of {name} <= {accepted.max_rms:.3g}", nowhere(above)
    if accepted.min_rms is not None:
        below = b.And(b.Less(rms, limit(accepted.min_rms)), b.Greater(rms, limit(0)))
        yield f"the RMS of each item of {name} is 0 or >= {accepted.min_rms:.3g}", nowhere(below)
