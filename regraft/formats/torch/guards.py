"""The conditions on sizes under which a program was traced.

Where the model branched on a size, the program holds only the branch taken, and the condition as
Python text such as `L['x'].size()[0] % 2 == 0`. The text is interpreted here, and never run.
"""

import ast
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from regraft.formats.builder import Builder, Size
from regraft.formats.errors import blaming
from regraft.formats.torch.scalars import ON_SIZES

Shapes = Mapping[str, list[Size]]

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and_",
    ast.Or: "or_",
    ast.Not: "sym_not",
    ast.USub: "neg",
}


class _NotOnSizesError(Exception):
    """The guard is about something else, such as strides, which Relax tensors do not have."""


def require_guards(b: Builder, guards: Iterable[str], shapes: Shapes) -> None:
    for guard in guards:
        with blaming(f"the program was traced for {guard[:200]}"):
            try:
                condition = _value(b, ast.parse(guard, mode="eval").body, shapes)
            except _NotOnSizesError:
                continue
            b.require(condition)


def _value(b: Builder, node: ast.expr, shapes: Shapes) -> Any:
    def applied(name: str | None, *operands: ast.expr) -> Any:
        if name is None:
            raise _NotOnSizesError
        values = [_value(b, operand, shapes) for operand in operands]
        operator = functools.partial(ON_SIZES[name], b)
        return b.simplify(functools.reduce(operator, values) if values[1:] else operator(*values))

    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
            return _shape_of(tensor, shapes)[axis]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return applied(_OPERATORS.get(type(op)), left, right)
        case ast.BoolOp(op, operands):
            return applied(_OPERATORS.get(type(op)), *operands)
        case ast.UnaryOp(op, operand):
            return applied(_OPERATORS.get(type(op)), operand)
        case ast.Call(ast.Name("max" | "min" as name), operands):
            return applied(f"sym_{name}", *operands)
    raise _NotOnSizesError


def _shape_of(tensor: ast.expr, shapes: Shapes) -> list[Size]:
    """PyTorch calls the input at `L['batch']['ids']` `batch_ids`."""
    name = "_".join(re.findall(r"\w+", ast.unparse(tensor))[1:]).lower()
    if name not in shapes:
        raise _NotOnSizesError
    return shapes[name]
