"""Arithmetic on the sizes of axes, as torch and ONNX exporters write it.

The text may come from a file, so it is never run as code: only these operators are interpreted.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Sizes = Mapping[str, int]
"""The size of each named axis."""
BROADCAST_FACTOR = "_broadcast_"
"""How a factor's name starts, which is 1 unless an axis of size 1 was broadcast."""


def _power(base: float, exponent: float) -> float:
    """Compute a power in floats, which overflow where integers would take forever."""
    result = math.pow(base, exponent)
    return int(result) if result.is_integer() else result


_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: operator.not_,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "abs": abs,
    "max": max,
    "min": min,
    "tofloat": float,
    **dict.fromkeys(("ceil", "ceiling", "ceiltoint"), math.ceil),
    **dict.fromkeys(("floor", "floortoint"), math.floor),
    **dict.fromkeys(("trunc", "trunctoint", "trunctofloat"), math.trunc),
    **dict.fromkeys(("sqrt", "opaqueunaryfn_sqrt"), math.sqrt),
    "roundtoint": round,
}
_CALLS_AS_OPERATORS: dict[str, ast.operator | ast.cmpop] = {
    "Eq": ast.Eq(),
    "Ne": ast.NotEq(),
    **dict.fromkeys(("Mod", "PythonMod"), ast.Mod()),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ast.FloorDiv()),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ast.Div()),
    **dict.fromkeys(("FloatPow", "PowByNatural"), ast.Pow()),
}


class _AsOperators(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        op = _CALLS_AS_OPERATORS.get(getattr(node.func, "id", ""))
        if op is None or len(node.args) != 2:
            return node
        left, right = node.args
        if isinstance(op, ast.cmpop):
            return ast.Compare(left, [op], [right])
        return ast.BinOp(left, op, right)


class Expression:
    """A parsed expression. Raises ValueError for text that is not plain arithmetic.

    `text` has operators in place of sympy's functions, as in `n % 2` for `Mod(n, 2)`.
    """

    def __init__(self, text: str) -> None:
        self.axes: set[str] = set()
        self.constants: set[int] = set()
        try:
            tree = _AsOperators().visit(ast.parse(text.strip(), mode="eval").body)
            self._value = self._interpret(tree)
        except (SyntaxError, KeyError, RecursionError, MemoryError) as error:
            raise ValueError(f"'{text}' is not arithmetic on sizes") from error
        self.text = ast.unparse(tree)

    def at(self, sizes: Sizes) -> Any:
        """Evaluate it at these sizes. Returns None if it is undefined, or a size is missing."""
        try:
            return self._value(sizes)
        except (ArithmeticError, KeyError, TypeError, ValueError):
            return None

    def _interpret(self, node: ast.AST) -> Callable[[Sizes], float]:
        match node:
            case ast.Constant(value=int() | float() as number):
                if abs(number) < 2**62:
                    self.constants.add(int(number))
                return lambda sizes: number
            case ast.Name(id=axis):
                self.axes.add(axis)
                return operator.itemgetter(axis)
            case ast.BinOp(left, op, right):
                function, operands = _OPERATORS[type(op)], [left, right]
            case ast.Compare(left, [comparison], [right]):
                function, operands = _OPERATORS[type(comparison)], [left, right]
            case ast.UnaryOp(sign, operand):
                function, operands = _OPERATORS[type(sign)], [operand]
            case ast.Call(ast.Name(id=name), operands, []):
                function = _FUNCTIONS[name.lower()]
            case _:
                raise KeyError(type(node))
        parts = [self._interpret(child) for child in operands]
        return lambda sizes: function(*[part(sizes) for part in parts])


@functools.lru_cache(maxsize=4096)
def try_parse(text: str) -> Expression | None:
    """Parse an expression. Returns None for text that is not plain arithmetic."""
    try:
        return Expression(text)
    except ValueError:
        return None
