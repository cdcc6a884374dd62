"""Writes without a scatter: the result is put together from the base and the values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from regraft.describing.indexed import as_value
from regraft.indexing.access import Coordinate, Load, checked, extents
from regraft.indexing.integers.algebra import Index, Loop, atoms, loops_in, product, stride_of
from regraft.indexing.integers.nonlinear import exact_quotient, maximum, minimum
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.operations import Reduction
from regraft.indexing.reference import Array
from regraft.indexing.tensors.layouts import Layout, Run, as_run
from regraft.onnx_rewriting.emit import reads, terms
from regraft.onnx_rewriting.emit.context import Context
from regraft.onnx_rewriting.emit.terms import (
    Term,
    Unwritable,
    concat,
    constant,
    elementwise,
    gather,
    number,
    reshape,
    sliced,
)

_MOST_LANES = 8
_MOST_ROUNDS = 256
_COMBINERS = {"add": "Add", "mul": "Mul", "min": "Min", "max": "Max"}
_ON_BOOLS = {"add": "Or", "mul": "And", "min": "And", "max": "Or"}


@dataclass(frozen=True)
class Write:
    """A scatter into `base`, which has the shape of `layout`."""

    base: Term
    layout: Layout
    loops: Sequence[Loop]
    values: Callable[[Sequence[Loop]], Term]
    """What is written, with an axis for each of the loops, in the order given."""
    reduction: Reduction
    is_distinct: bool

    @property
    def covers_base(self) -> bool:
        """Whether it writes every element, once."""
        return not self.layout.indexed and len(self.layout.loops()) == len(self.loops)

    def into(self, part: Term, axis: int, loop: Loop | None = None) -> "Write":
        """The same write into the `part` of the base that `loop` runs over on one axis."""
        whole = (1, 0) if loop is None else (loop.extent, loop)
        return replace(self, base=part, layout=self.layout.replaced(axis, whole))

    def combined(self, old: Term, new: Term) -> Term:
        if self.reduction == "update":
            return new
        names = _ON_BOOLS if new.dtype == "bool" else _COMBINERS
        return elementwise(names[self.reduction], old, new)


def overwritten(write: Write) -> Term:
    values = reshape(write.values(write.layout.loops()), write.layout.shape)
    return write.combined(write.base, values)


def as_slices(write: Write) -> Term | None:
    """A slice assignment, by Slice and Concat alone."""
    if write.covers_base:
        return overwritten(write)
    layout = write.layout
    if not layout.indexed or not layout.is_separate(axis := layout.indexed[0]):
        return None
    position = layout[axis][1]
    may_overrun = isinstance(position, Coordinate) and not position.wraps
    run = as_run(position.index if isinstance(position, Coordinate) and may_overrun else position)
    if run is None or (may_overrun and (run.step != 1 or not at_most(0, run.start))):
        return None
    old = sliced(write.base, axis, run.start, run.length, run.step)
    new = as_slices(write.into(old, axis, run.loop))
    return new and spliced(write.base, new, axis, run, may_overrun)


def spliced(base: Term, part: Term, axis: int, run: Run, may_overrun: bool = False) -> Term | None:
    """`base` with `part` in place of a slice, by Slice and Concat."""
    size, step = base.shape[axis], abs(run.step)
    start = run.start + (run.length - 1) * min(run.step, 0)
    part = sliced(part, axis, run.length - 1, run.length, -1) if run.step < 0 else part
    if step == 1:
        stop = start + run.length
        # Slice would clamp an end past the axis, where the write was an error.
        end = stop * minimum(run.length, 1)
        resumed = stop - end + checked(end, size + 1, wraps=False) if may_overrun else stop
        rest = sliced(base, axis, resumed, size - stop)
        return concat([sliced(base, axis, 0, start), part, rest], axis)
    count = exact_quotient(size, step)
    if count is None or not isinstance(start, int) or step > _MOST_LANES:
        return None
    # Each `base[lane::step]` is cut out, and they are interleaved again.
    lanes = [sliced(base, axis, lane, count, step) for lane in range(step)]
    written = spliced(lanes[start % step], part, axis, Run(start // step, 1, run.loop))
    assert written is not None
    lanes[start % step] = written
    shape = terms.with_size(base.shape, axis, count, 1)
    return reshape(concat([reshape(lane, shape) for lane in lanes], axis + 1), base.shape)


def as_selection(c: Context, write: Write) -> Term | None:
    """Appends the values to the base, and gathers each slice from the one or the other."""
    layout = write.layout
    axis, last = layout.span
    if last - axis > 1:
        return None
    size, position = layout[axis]
    points, held, shape = reads.along_axis(layout, axis, write.loops)
    values, count = reshape(write.values(held), shape), shape[axis]
    table = reads.index_table(position, points)
    if table is not None and isinstance(size, int):
        return _at_constant_positions(write, axis, size, table.reshape(-1), values)
    positions = reshape(reads.indices(c, (size, position), points), [count])
    if not (write.is_distinct or write.reduction == "update"):
        return _one_by_one(c, write, axis, points, values)
    values = write.combined(gather(write.base, positions, axis), values)
    if (step := _step_of(position, points)) is not None:
        start = first_positions(c, position, [], points)
        return _picked(write.base, values, axis, _sources_of_run(size, start, step, count))
    _require_static(position)
    wrapped = reshape(_checked(c, position, points), [count])
    return _picked(write.base, values, axis, _sources_by_search(size, wrapped))


def _picked(base: Term, values: Term, axis: int, sources: Term) -> Term:
    return gather(concat([base, values], axis), sources, axis)


def _require_static(position: Index) -> None:
    loads = (atom for atom in atoms(position) if isinstance(atom, Load))
    if any(as_value(load.tensor).array is None for load in loads):
        raise Unwritable("only a scatter can write to places that are computed from data")


def _at_constant_positions(
    write: Write, axis: int, size: int, positions: Array, values: Term
) -> Term:
    result = write.base
    is_at_once = write.reduction == "update" or len(set(positions.tolist())) == len(positions)
    for chosen in [np.arange(len(positions))] if is_at_once else _rounds(positions):
        new = values if is_at_once else gather(values, constant(chosen), axis)
        new = write.combined(gather(result, constant(positions[chosen]), axis), new)
        sources = np.arange(size)
        sources[positions[chosen]] = size + np.arange(len(chosen))  # The last write wins.
        result = _picked(result, new, axis, constant(sources))
    return result


def _rounds(positions: Array) -> Iterator[Array]:
    """The first write to each position, then the second, and so on."""
    left = np.arange(len(positions))
    for _ in range(_MOST_ROUNDS):
        first = np.unique(positions[left], return_index=True)[1]
        yield left[first]
        if not len(left := np.delete(left, first)):
            return
    raise Unwritable(f"one element is reduced more than {_MOST_ROUNDS} times")


def _one_by_one(c: Context, write: Write, axis: int, points: Sequence[Loop], values: Term) -> Term:
    """A reduction on an axis of symbolic length, where any two positions might coincide."""
    (size, position), count, result = write.layout[axis], values.shape[axis], write.base
    _require_static(position)
    if not isinstance(count, int) or count > _MOST_ROUNDS:
        raise Unwritable("too many of the positions that it reduces into may coincide")
    positions = reshape(_checked(c, position, points), [count])
    for point in range(count):
        at = sliced(positions, 0, point, 1)
        new = write.combined(gather(result, at, axis), sliced(values, axis, point, 1))
        result = _picked(result, new, axis, _sources_of_run(size, at, 1, 1))
    return result


def _step_of(position: Index, points: Sequence[Loop]) -> int | None:
    """The step of positions that are evenly spaced, wherever they start."""
    if not points:
        return 1
    index = position.index if isinstance(position, Coordinate) else position
    step = stride_of(index, points[0])
    is_even = len(points) == 1 and not loops_in(index - step * points[0])
    return step if is_even and isinstance(step, int) and step != 0 else None


def _checked(c: Context, position: Index, loops: Sequence[Loop]) -> Term:
    return terms.expand(reads.index_tensor(c, position, loops), extents(loops))


def first_positions(
    c: Context, position: Index, batch: Sequence[Loop], window: Sequence[Loop]
) -> Term:
    """Where each window starts, or zero if it is empty. All its positions are checked."""
    shape, axis = extents(batch), len(batch)
    length = product(extents(window))
    positions = reshape(_checked(c, position, [*batch, *window]), [*shape, length])
    if not isinstance(length, int):
        positions = concat([positions, terms.expand(number(0), [*shape, 1])], axis)
    return reshape(sliced(positions, axis, 0, 1), shape)


def _sources_of_run(size: Index, start: Term, step: int, count: Index) -> Term:
    own = terms.ramp(size)
    offset = elementwise("Sub", *((own, start) if step > 0 else (start, own)))
    distance = elementwise("Mod", offset, number(maximum(size, 1)))
    is_written = elementwise("Less", distance, number(count * abs(step)))
    if abs(step) != 1:
        is_on_step = elementwise(
            "Equal", elementwise("Mod", distance, number(abs(step))), number(0)
        )
        is_written = elementwise("And", is_written, is_on_step)
        distance = elementwise("Div", distance, number(abs(step)))
    return elementwise("Where", is_written, elementwise("Add", distance, number(size)), own)


def _sources_by_search(size: Index, positions: Term) -> Term:
    """Compares every position on the axis with every one that is written, the last first."""
    own, (count,) = terms.ramp(size), positions.shape
    backwards = sliced(positions, 0, count - 1, count, -1)
    hits = terms.cast(elementwise("Equal", reshape(own, [size, 1]), backwards), "int32")
    hits = concat([hits, terms.expand(constant(1, "int32"), [size, 1])], 1)
    first = terms.term("ArgMax", [hits], [size], "int64", axis=1, keepdims=0)
    is_written = elementwise("Less", first, number(count))
    return elementwise(
        "Where", is_written, elementwise("Sub", number(size + count - 1), first), own
    )
