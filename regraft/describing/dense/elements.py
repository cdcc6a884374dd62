"""What the describers of dense operators share."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from tvm import tirx

from regraft.graph.sizes import is_integer
from regraft.graph.value import Value
from regraft.indexing.access import Access, broadcast_positions, extents
from regraft.indexing.analysis.composition import broadcasts_to
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.scalars import Scalar, cast, integer, number
from regraft.tvm_helpers.expressions import CONSTANT

Describer: TypeAlias = Callable[[Value, Sequence[Loop]], Scalar]
"""The element of a call's result at the counters of one loop for each axis."""

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = ("bool", *FLOATS, *INTEGERS)
"""The types that kernels compute with."""


class Undescribed(Exception):
    """A call has operands or attributes that no body can express. It is left to TVM."""


def expect(condition: object) -> None:
    if not condition:
        raise Undescribed


def shape_of(x: Value) -> tuple[Index, ...]:
    expect(x.known_shape is not None and 0 not in x.shape and x.dtype in NUMBERS)
    return x.shape


def element(x: Value, positions: Sequence[Index]) -> Scalar:
    """`x[positions]`. A constant with one element is a number."""
    access = Access.at(x, positions, shape_of(x))
    if x.op == CONSTANT and product(x.shape) == 1 and not access.guards:
        assert x.array is not None
        return number(x.array.item(), x.dtype)
    return access


def broadcast(x: Value, loops: Sequence[Loop]) -> Scalar:
    expect(broadcasts_to(shape_of(x), extents(loops)))
    return element(x, broadcast_positions(loops, x.shape))


def literal(x: Value, dtype: str) -> Scalar:
    """An operand that is a number or a size, and no tensor."""
    if isinstance(x.leaf, tirx.FloatImm):
        return cast(number(x.leaf.value, str(x.leaf.ty.dtype)), dtype)
    expect(is_integer(x.leaf))
    return cast(integer(x.scope.index(x.leaf)), dtype)


def is_held_by(dtype: str, x: Value) -> bool:
    """Whether the operand `x` is a number or a size that the integer type `dtype` can hold."""
    if dtype not in INTEGERS or not is_integer(x.leaf):
        return False
    limits = np.iinfo(dtype)
    is_small = isinstance(x.leaf, tirx.IntImm) and limits.min <= x.leaf.value <= limits.max
    return is_small or dtype == "int64"


def widened(x: Scalar) -> Scalar:
    """Operators of several steps work in float32 on narrower floats, as PyTorch's do."""
    return cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x
