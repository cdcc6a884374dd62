"""Symbolic sizes: TVM's integer expressions as `Index`es, and what is known about them."""

import functools
import operator
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft.indexing.integers.algebra import Atom, Index, Shape, Symbol, terms
from regraft.indexing.integers.nonlinear import (
    Binary,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    divide,
    maximum,
    minimum,
)
from regraft.indexing.integers.proofs import at_most

Built = TypeVar("Built")

_SAMPLES = 64
_FROM_TVM: dict[type, Callable[[Index, Index], Index]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: minimum,
    tirx.Max: maximum,
}
_TO_TVM: dict[type[Binary], Any] = {
    Quotient: tirx.floordiv,
    Remainder: tirx.floormod,
    Minimum: tirx.min,
    Maximum: tirx.max,
}


@dataclass(frozen=True)
class Origin:
    """The TVM expression behind a symbol: a variable, or a form that the algebra lacks."""

    key: tvm_ffi.StructuralKey
    expr: tirx.Expr = field(compare=False)


class SizeContext:
    """Knows which variables are lengths of axes, and so never negative. Infers types."""

    def __init__(self, types: Iterable[relax.Type] = ()) -> None:
        self.sizes = {size: None for ty in types for size in size_variables(ty)}
        self._symbols: dict[tirx.Var, Symbol] = {}

    def extended(self, types: Iterable[relax.Type]) -> "SizeContext":
        inner = SizeContext(types)
        inner.sizes |= self.sizes
        return inner

    def index(self, expr: tirx.Expr) -> Index:
        if isinstance(expr, tirx.IntImm):
            return int(expr.value)
        if isinstance(expr, tirx.Var):
            if expr not in self._symbols:
                self._symbols[expr] = _symbol(str(expr.name), expr, expr in self.sizes)
            return self._symbols[expr]
        # Narrower arithmetic can overflow where the algebra's would not.
        if str(expr.ty.dtype) == "int64":
            if combine := _FROM_TVM.get(type(expr)):
                return combine(self.index(expr.a), self.index(expr.b))
            if isinstance(expr, tirx.FloorDiv | tirx.FloorMod):
                divisor = self.index(expr.b)
                if at_most(0, divisor) and divisor != 0:
                    return divide(self.index(expr.a), divisor)[isinstance(expr, tirx.FloorMod)]
        return _symbol(f"({expr})", expr, is_size=False)

    def shape(self, ty: relax.Type) -> Shape | None:
        sizes = dimensions(ty)
        return None if sizes is None else tuple(map(self.index, sizes))

    def typed(self, expr: relax.Expr) -> relax.Expr:
        """`expr`, whose operands are leaves, with its type inferred."""
        return self._builder.normalize(expr)

    @functools.cached_property
    def _builder(self) -> relax.BlockBuilder:
        builder = relax.BlockBuilder()
        builder.begin_scope([relax.Var("sizes", relax.ShapeType(list(self.sizes)))])
        return builder


def _symbol(name: str, expr: tirx.Expr, is_size: bool) -> Symbol:
    return Symbol(name, Origin(tvm_ffi.StructuralKey(expr), expr), is_size)


def dimensions(ty: relax.Type) -> Any:
    """The sizes in a tensor or shape type, or None if they are not known."""
    if isinstance(ty, relax.TensorType) and (shape := ty.shape) is not None:
        return shape.values if isinstance(shape, relax.ShapeExpr) else dimensions(shape.ty)
    return ty.values if isinstance(ty, relax.ShapeType) else None


def size_variables(ty: relax.Type) -> list[tirx.Var]:
    if isinstance(ty, relax.TupleType):
        return [size for part in ty.fields for size in size_variables(part)]
    return [size for size in dimensions(ty) or () if isinstance(size, tirx.Var)]


def static(shape: Sequence[Index] | None) -> tuple[int, ...] | None:
    """The sizes of a shape, if it is known and none of them is symbolic."""
    numbers = tuple(size for size in shape or () if isinstance(size, int))
    return numbers if shape is not None and len(numbers) == len(shape) else None


def sum_of_products(
    index: Index,
    atom: Callable[[Atom], Built],
    number: Callable[[int], Built],
    add: Callable[[Built, Built], Built],
    multiply: Callable[[Built, Built], Built],
) -> Built:
    """Builds `index` in another language, given how that writes each of the four parts."""
    addends = []
    for monomial, coefficient in terms(index) or [((), 0)]:
        factors = list(map(atom, monomial))
        if coefficient != 1 or not factors:
            factors.append(number(coefficient))
        addends.append(functools.reduce(multiply, factors))
    return functools.reduce(add, addends)


def to_expr(index: Index) -> tirx.Expr:
    """A fixed index as an int64 expression of TVM's."""
    number = functools.partial(tirx.IntImm, "int64")
    return sum_of_products(index, _atom_to_expr, number, operator.add, operator.mul)


def agree_on_samples(one: Index, other: Index) -> bool:
    """Whether two sizes are equal wherever they are tried. That is evidence, and no proof.

    Sizes are linear between the numbers in them, so each variable is tried near each of those.
    """
    difference = to_expr(one) - to_expr(other)
    parts: list[tirx.Expr] = []
    tvm_ffi.structural_walk(difference, ((tirx.Var, tirx.IntImm), parts.append))
    variables = list(dict.fromkeys(each for each in parts if isinstance(each, tirx.Var)))
    numbers = {abs(each.value) for each in parts if isinstance(each, tirx.IntImm)} | {0, 5, 100}
    edges = {a + b for a in numbers for b in numbers} | {
        abs(a - b) for a in numbers for b in numbers
    }
    samples = sorted({edge + step for edge in edges if edge < 2**31 for step in (0, 1, 2)})
    drawn = random.Random(0)
    points = [[each] * len(variables) for each in samples]
    points += [
        drawn.choices(samples, k=len(variables)) for _ in range(_SAMPLES * (len(variables) > 1))
    ]
    analyzer = tvm.sym.Analyzer()

    def is_zero_at(point: list[int]) -> bool:
        values = {x: tirx.IntImm("int64", n) for x, n in zip(variables, point, strict=True)}
        at_point = tvm_ffi.structural_map(difference, (tirx.Var, values.__getitem__))
        return bool(analyzer.can_prove_equal(at_point, tirx.IntImm("int64", 0)))

    return all(map(is_zero_at, points))


def _atom_to_expr(atom: Atom) -> tirx.Expr:
    if isinstance(atom, Binary):
        return _TO_TVM[type(atom)](to_expr(atom.left), to_expr(atom.right))
    assert isinstance(atom, Symbol) and isinstance(atom.origin, Origin), f"{atom} is not fixed"
    expr = atom.origin.expr
    return expr if str(expr.ty.dtype) == "int64" else tirx.Cast("int64", expr)


def tensor_type(shape: Shape, dtype: str, like: relax.Type | None = None) -> relax.TensorType:
    """A tensor type, on the same device as `like`."""
    return relax.TensorType(
        [to_expr(size) for size in shape], dtype, getattr(like, "vdevice", None)
    )


def is_integer(expr: object) -> bool:
    return bool(tvm.ir.is_prim_expr(expr)) and "int" in str(getattr(expr, "ty", ""))


def as_type(spec: Any) -> relax.Type:
    """A Relax type, which may be written as TVMScript does: `R.Tensor([2, 3])`."""
    ty = spec() if callable(spec) and not isinstance(spec, relax.Type) else spec
    ty = ty.asobject() if hasattr(ty, "asobject") else ty
    if not isinstance(ty, relax.Type):
        raise TypeError(f"expected a Relax type, such as R.Tensor([2, 3]), not {spec!r}")
    return ty
