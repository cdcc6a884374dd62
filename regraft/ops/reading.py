"""An access or an index expression, for every iteration of some loops, as a plain Relax tensor."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.indexing.access import Access, Coordinate, Load, extents
from regraft.indexing.axes import Axis, axes_of
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    factors,
    is_fixed,
    linear_form,
    loops_in,
)
from regraft.indexing.integers.arithmetic import Binary, Maximum, Minimum, Quotient, Remainder
from regraft.indexing.integers.proofs import at_most
from regraft.ops.shaping import aligned, broadcast, cast, reshaped

_OPERATORS = {
    Quotient: build.floor_divide,
    Remainder: build.floor_mod,
    Minimum: build.minimum,
    Maximum: build.maximum,
}


class Run(NamedTuple):
    """The position `start + step * loop` on an axis; without a loop, just `start`."""

    start: Index
    step: int = 1
    loop: Loop | None = None


def read(access: Access, loops: Sequence[Loop]) -> Value:
    """What `access` reads, with an axis for each loop, of length one if the loop is unused."""
    assert isinstance(access.tensor, Value)
    axes = axes_of(access)
    data = reshaped(access.tensor, [size for size, _ in axes])
    runs = [run for _, position in axes if (run := _as_run(position))]
    held = [run.loop for run in runs if run.loop]
    if len(runs) == len(axes) and len(held) == len(set(held)):
        return aligned(_slice(data, runs), held, loops)

    whole = whole_axes(axes)
    indexed = [axis for axis in range(len(axes)) if axis not in whole]
    first = indexed[0] if len(indexed) == 1 else 0
    coordinates = axes[first : indexed[-1] + 1]
    used = loops_in(*(position for _, position in coordinates))
    points = [loop for loop in loops if loop in used]
    if len(indexed) == 1:
        indices = broadcast(index_tensor(coordinates[0][1], points), extents(points))
        picked = build.take(data, indices, first)
    else:
        picked = build.gather_nd(data, coordinate_rows(coordinates, points))
    before = [loop for axis, loop in whole.items() if axis < first and loop]
    after = [loop for axis, loop in whole.items() if axis > indexed[-1] and loop]
    return aligned(picked, [*before, *points, *after], loops)


def whole_axes(axes: Sequence[Axis]) -> dict[int, Loop | None]:
    """The axes that are taken in full and in order, each with the loop that does nothing else."""
    whole: dict[int, Loop | None] = {}
    for axis, (size, position) in enumerate(axes):
        elsewhere = loops_in(*(other for at, (_, other) in enumerate(axes) if at != axis))
        if (size, position) == (1, 0):
            whole[axis] = None
        elif isinstance(position, Loop) and position.extent == size and position not in elsewhere:
            whole[axis] = position
    return whole


def _as_run(position: Index) -> Run | None:
    strides, start = linear_form(position)
    if not strides:
        return Run(start)
    (loop, step), *others = strides.items()
    is_run = not others and isinstance(loop, Loop) and isinstance(step, int)
    return Run(start, step, loop) if is_run else None  # type: ignore[arg-type]


def _slice(data: Value, runs: Sequence[Run]) -> Value:
    cuts = []
    for axis, (start, step, loop) in enumerate(runs):
        span = (loop.extent - 1) * abs(step) if loop else 0
        low = start if step > 0 else start - span
        if (low, span + 1, abs(step)) != (0, data.shape[axis], 1):
            cuts.append((axis, low, low + span + 1, abs(step)))
    if cuts:
        data = build.strided_slice(data, *zip(*cuts, strict=True), assume_inbound=True)
    for axis, run in enumerate(runs):
        if run.step < 0:
            data = build.flip(data, axis)
    return data


def coordinate_rows(axes: Sequence[Axis], points: Sequence[Loop]) -> Value:
    """The positions on `axes` in the row layout of `gather_nd` and `scatter_nd`."""
    shape = extents(points) or (1,)
    if (rows := _stored_rows(axes, points)) is not None:
        return broadcast(rows, (*shape, len(axes)))
    columns = [broadcast(index_tensor(position, points), shape) for _, position in axes]
    columns = [reshaped(column, (*shape, 1)) for column in columns]
    return columns[0] if len(columns) == 1 else build.concat(columns, axis=len(shape))


def _stored_rows(axes: Sequence[Axis], points: Sequence[Loop]) -> Value | None:
    """The rows as one view of the tensor that holds them, if they are stored side by side."""
    positions = [position for _, position in axes]
    loads = [each.index for each in positions if isinstance(each, Coordinate) and each.wraps]
    loads = [load for load in loads if isinstance(load, Load)]
    sizes = [size for size, _ in axes]
    if len(axes) < 2 or len(loads) < len(axes) or not all(isinstance(n, int) for n in sizes):
        return None
    first, second = loads[:2]
    assert isinstance(first, Load) and isinstance(second, Load)
    step = second.offset - first.offset
    spaced = [Load(first.tensor, first.offset + step * k) for k in range(len(loads))]
    if loads != spaced or not is_fixed(step):
        return None
    column = Loop.named("column", len(loads))
    rows = read(Access(first.tensor, first.offset + step * column), [*points, column])
    return _wrapped(cast(rows, "int64"), build.const(sizes, "int64"))


def _wrapped(index: Value, size: Value) -> Value:
    """`index`, counted from the end if negative. Stock operators do not do that themselves."""
    return build.where(build.less(index, _number(0)), build.add(index, size), index)


def index_tensor(index: Index, loops: Sequence[Loop]) -> Value:
    """`index` as an int64 tensor that broadcasts to the extents of `loops`."""
    strides, constant = linear_form(index)
    addends = []
    for part, stride in strides.items():
        operands = [_atom(atom, loops) for atom in factors(part)]
        operands += [] if stride == 1 else [_number(stride)]
        addends.append(functools.reduce(build.multiply, operands))
    if constant != 0 or not addends:
        addends.append(_number(constant))
    return functools.reduce(build.add, addends)


def _number(size: Index) -> Value:
    if isinstance(size, int):
        return build.const(size, "int64")
    return reshaped(build.arange(size, size + 1, 1, "int64"), ())


def _atom(atom: Atom, loops: Sequence[Loop]) -> Value:
    if isinstance(atom, Loop):
        return aligned(build.arange(0, atom.extent, 1, "int64"), [atom], loops)
    if isinstance(atom, Load):
        return cast(read(Access(atom.tensor, atom.offset), loops), "int64")
    if isinstance(atom, Coordinate):
        index = index_tensor(atom.index, loops)
        if atom.wraps:
            return _wrapped(index, _number(atom.size))
        # A negative index is moved out of reach, or a later `Lower` would count it from the end.
        return index if at_most(0, atom.index) else _wrapped(index, _number(-atom.size))
    assert isinstance(atom, Binary)
    return _OPERATORS[type(atom)](*(index_tensor(part, loops) for part in atom.parts))
