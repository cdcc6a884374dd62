"""Pooling regions of an image into bins, by a grid of bilinear samples in each, in the loop IR."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from regraft.describing.dense.elementwise import with_number
from regraft.indexing.access import Access, Load, Tensor, flatten, loops_over
from regraft.indexing.combiners import STEP_OF, reducing
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.integers.nonlinear import maximum, minimum
from regraft.indexing.operations import Gather
from regraft.indexing.reference import identity
from regraft.indexing.scalars import Reduction, Scalar, apply, cast, folded, integer, number


class _Tap(NamedTuple):
    position: Index
    weight: Scalar


def pool_regions(
    images: Tensor,
    owners: Tensor,
    starts: Tensor,
    sizes: Tensor,
    counts: Tensor,
    middles: Tensor,
    *,
    bins: tuple[int, int],
    is_mean: bool,
) -> Gather:
    """For each box, bin and channel: the mean of the samples, or their largest weighted term.

    `images` have their channels last. Along each axis, a box has a start, a size of its bins and a
    count of samples in each. `middles` are 0.5, 1.5 and so on, up to the largest count.
    """
    (batch, *plane, channels), dtype = images.shape, images.dtype
    box, *place, channel = loops = loops_over(shape := (owners.shape[0], *bins, channels))
    image, zero = _clamped(Load(owners, box), batch), number(0, dtype)
    down, across = (Load(counts, flatten([box, axis], counts.shape)) for axis in range(2))
    how: Reduction = "add" if is_mean else "max"

    def taps(axis: int, step: Loop) -> list[_Tap]:
        start, size, count = (Access.at(each, [box, axis]) for each in (starts, sizes, counts))
        corner = apply("add", start, apply("multiply", cast(integer(place[axis]), dtype), size))
        inside = apply("divide", apply("multiply", Access(middles, step), size), cast(count, dtype))
        return _neighbours(apply("add", corner, inside), plane[axis])

    def term(row: _Tap, column: _Tap) -> Scalar:
        pixel = Access.at(images, [image, row.position, column.position, channel])
        return apply("multiply", apply("multiply", row.weight, column.weight), pixel)

    def sample(i: Loop, j: Loop) -> Scalar:
        terms = (term(row, column) for row in taps(0, i) for column in taps(1, j))
        return functools.reduce(functools.partial(apply, STEP_OF[how]), terms)

    def over(count: Index, item: Callable[[Loop], Scalar]) -> Scalar:
        combiner, nothing = reducing(how, dtype, False), number(identity(how, dtype), dtype)
        return folded(combiner, [nothing], middles.shape[0], lambda at: [item(at)], [0, count])[0]

    total = over(down, lambda i: over(across, functools.partial(sample, i)))
    count = apply("multiply", integer(down), integer(across))
    value = apply("divide", total, cast(count, dtype)) if is_mean else total
    return Gather(shape, loops, apply("where", with_number("equal", count, 0), zero, value))


def _clamped(position: Index, size: Index) -> Index:
    return maximum(minimum(position, size - 1), 0)


def _neighbours(at: Scalar, length: Index) -> list[_Tap]:
    """The two positions around a coordinate. Far outside, their weights are zero."""
    zero, one, end = number(0, at.dtype), number(1, at.dtype), cast(integer(length), at.dtype)
    is_above = apply("less_equal", number(-1, at.dtype), at)
    is_near = apply("bitwise_and", is_above, apply("less_equal", at, end))
    inside = apply("minimum", apply("maximum", at, zero), apply("subtract", end, one))
    inside = apply("where", is_near, inside, zero)
    low = Computed(cast(inside, "int64"))
    beyond = apply("subtract", inside, apply("floor", inside))
    before = apply("where", is_near, apply("subtract", one, beyond), zero)
    return [_Tap(_clamped(low, length), before), _Tap(_clamped(low + 1, length), beyond)]
