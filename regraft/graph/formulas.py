"""Sizes that are written as text, such as "2*n" or "past + 1"."""

import ast
import operator
from collections.abc import Callable, Mapping

from regraft.indexing.integers.algebra import Index
from regraft.indexing.integers.nonlinear import divide, maximum, minimum

_OPERATORS: dict[type, Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda left, right: divide(left, right)[0],
    ast.Mod: lambda left, right: divide(left, right)[1],
}
_FUNCTIONS: dict[str, Callable[[Index, Index], Index]] = {"min": minimum, "max": maximum}

_Sizes = Mapping[str, Index]


class Formula:
    """Names and whole numbers, joined by `+`, `-`, `*`, `//`, `%`, `min` and `max`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: set[str] = set()
        try:
            tree = ast.Name(text) if text.isidentifier() else ast.parse(text.strip(), mode="eval")
            self._evaluate = self._compiled(getattr(tree, "body", tree))
        except SyntaxError:
            raise ValueError(
                f"{text!r} is not a size: write a name, or names and whole numbers "
                "joined by +, -, *, //, %, min and max"
            ) from None

    def evaluate(self, sizes: _Sizes) -> Index:
        """Raises `ZeroDivisionError` if a divisor is zero."""
        return self._evaluate(sizes)

    def _compiled(self, tree: ast.AST) -> Callable[[_Sizes], Index]:
        match tree:
            case ast.Name(name):
                self.names.add(name)
                return operator.itemgetter(name)
            case ast.Constant(int(number)):
                return lambda _: number
            case ast.UnaryOp(ast.USub(), operand):
                return self._combined(operator.sub, ast.Constant(0), operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return self._combined(_OPERATORS[type(sign)], left, right)
            case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
                return self._combined(_FUNCTIONS[name], left, right)
        raise SyntaxError

    def _combined(
        self, combine: Callable[[Index, Index], Index], left: ast.AST, right: ast.AST
    ) -> Callable[[_Sizes], Index]:
        first, second = self._compiled(left), self._compiled(right)
        return lambda sizes: combine(first(sizes), second(sizes))

    def __str__(self) -> str:
        return self.text
