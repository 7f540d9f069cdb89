"""Emitting the conditions on a graph's input sizes as ONNX nodes."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.ports import describe_ports
from export_model.shapes.axes import axis_formula, dynamic_axes
from export_model.shapes.decoder import is_state
from export_model.shapes.expressions import Expression

_DOUBLE = ir.DataType.DOUBLE
_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.BitAnd: "And", ast.BitOr: "Or"},
    **{ast.Eq: "Equal", ast.Lt: "Less", ast.LtE: "LessOrEqual", ast.Gt: "Greater"},
    **{ast.GtE: "GreaterOrEqual", ast.USub: "Neg", ast.Invert: "Not"},
}


class _Axis(NamedTuple):
    input: str
    position: int
    label: str


class SizeEmitter:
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
