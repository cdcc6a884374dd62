"""Run-time checks of values on which the source framework raises an error."""

import math
from collections.abc import Sequence

import tvm
from tvm import relax, tirx

from regraft.frontends import arrays
from regraft.frontends.builder import (
    Builder,
    Expr,
    Size,
    constant,
    dims,
    dtype_of,
    equal,
    is_float,
    prim,
)


def from_start(b: Builder, indices: Expr, size: Size) -> Expr:
    """Indices into an axis of length `size`, of which a negative one is out of range.

    It is moved below `-size`, where it can no longer count from the end. The rules absorb that.
    """
    if isinstance(indices, tvm.ir.GenericConst) and (indices.value.numpy() >= 0).all():
        return indices
    return arrays.wrapped(b, indices, arrays.cast(b, -size, "int64"))


def count_of(b: Builder, flags: Expr, name: str) -> Size:
    """How many elements of a bool tensor are set, as a symbol that error messages call `name`."""
    flags = b.emit(flags)
    if arrays.is_empty(dims(flags)):
        return 0
    return arrays.read_total(b, arrays.cast(b, arrays.reshape(b, flags, [-1]), "int64"), name)


def require_none(b: Builder, flags: Expr, name: str) -> None:
    """Raises if any of `flags` is set. `name` says what they mark, as in "negative_lengths"."""
    b.require(equal(count_of(b, flags, name), 0), always=True)


def require_not_negative(b: Builder, x: Expr, name: str) -> None:
    require_none(b, relax.op.less(x, constant(0, dtype_of(x))), f"negative_{name}")


def require_divisor(b: Builder, divisor: Expr | Size, shape: Sequence[Size] = ()) -> None:
    """Raises if an integer `divisor` holds a zero, unless the quotient's `shape` is empty."""
    if isinstance(divisor, tvm.ir.GenericConst) and divisor.value.numpy().all():
        return
    if not arrays.is_tensor(divisor):
        is_valid = tirx.NE(prim(divisor), prim(0))
    elif is_float(dtype_of(divisor)):
        return
    else:
        zeros = relax.op.equal(divisor, constant(0, dtype_of(divisor)))
        is_valid = tirx.EQ(prim(count_of(b, zeros, "zero_divisors")), prim(0))
    condition = b.simplify(tirx.any(is_valid, tirx.EQ(prim(math.prod(shape)), prim(0))))
    if not b.proves(condition):
        b.check(prim(condition), always=True)


def size_divisor(b: Builder, size: Size) -> Size:
    """`size`, checked not to be zero. TVM computes sizes before it checks them, so 0 becomes 1."""
    require_divisor(b, size)
    return b.most(size, 1) if b.proves(size >= 0) else b.choose(equal(size, 0), 1, size)


def require_position_among_empty(b: Builder, x: Expr, axis: int, index: Size) -> None:
    """Raises for an `index` outside an axis whose rows are empty, which no kernel would read."""
    length, row = prim(dims(x)[axis]), math.prod(dims(x)[:axis] + dims(x)[axis + 1 :])
    is_inside = tirx.all(-length <= prim(index), prim(index) < length)
    if not b.proves(condition := b.simplify(tirx.any(is_inside, tirx.NE(prim(row), prim(0))))):
        b.check(prim(condition), always=True)


def require_values_for(b: Builder, mask: Expr, count: Size, may_broadcast: bool = False) -> None:
    """Raises unless there are `count` positions set in `mask`, one for each value to write."""
    is_matched = equal(count_of(b, mask, "positions_in_mask"), count)
    b.require(tirx.any(prim(is_matched), prim(may_broadcast and equal(count, 1))), always=True)
