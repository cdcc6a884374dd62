"""The scans that Relax lacks, written in the loop IR."""

import math
from collections.abc import Callable, Sequence

from regraft.frontends.arithmetic import accumulator
from regraft.indexing.access import Access, Tensor, loops_over
from regraft.indexing.combiners import (
    exponential_sum,
    latest_extreme,
    no_exponentials,
    reducing,
)
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.operations import Gather
from regraft.indexing.reference import identity
from regraft.indexing.scalars import (
    Combiner,
    Reduction,
    Scalar,
    apply,
    cast,
    folded,
    integer,
    number,
)


def _scanned(
    x: Tensor,
    axis: int,
    combiner: Combiner,
    nothing: Sequence[Scalar],
    items: Callable[[Scalar, Loop], Sequence[Scalar]],
    result: Callable[..., Scalar],
) -> Gather:
    """Describes a scan along an axis.

    `items` is given an element and its position, and `result` the state after that element.
    """
    loops = loops_over(x.shape)

    def at(j: Loop) -> Sequence[Scalar]:
        return items(
            cast(Access.at(x, [*loops[:axis], j, *loops[axis + 1 :]]), nothing[0].dtype), j
        )

    state = folded(combiner, nothing, x.shape[axis], at, [0, loops[axis] + 1])
    return Gather(x.shape, loops, result(*state))


def _compared_type(x: Tensor) -> str:
    return "uint8" if x.dtype == "bool" else accumulator(x.dtype)


def running_extreme(x: Tensor, *, how: Reduction, axis: int) -> Gather:
    dtype = _compared_type(x)
    combiner, nothing = reducing(how, dtype, True), [number(identity(how, dtype), dtype)]
    return _scanned(x, axis, combiner, nothing, lambda v, j: [v], lambda v: cast(v, x.dtype))


def running_position(x: Tensor, *, how: Reduction, axis: int) -> Gather:
    """Where the running extreme, or a NaN, was last seen."""
    dtype = _compared_type(x)
    combiner = latest_extreme(how, dtype)
    nothing = number(identity(how, dtype), dtype), number(-1, "int64")
    return _scanned(x, axis, combiner, nothing, lambda v, j: [v, integer(j)], lambda v, at: at)


def running_log_sum_exp(x: Tensor, *, axis: int) -> Gather:
    dtype = accumulator(x.dtype)
    one, least = number(1, dtype), number(-math.inf, dtype)

    def result(high: Scalar, total: Scalar) -> Scalar:
        value = apply("add", high, apply("log", total))
        return cast(apply("where", apply("equal", high, least), least, value), x.dtype)

    combiner, nothing = exponential_sum(dtype), no_exponentials(dtype)
    return _scanned(x, axis, combiner, nothing, lambda v, j: [v, one], result)
