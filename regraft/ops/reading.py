"""Emits an access or an index as a plain Relax tensor with an element for each iteration."""

import functools
from collections.abc import Sequence

from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.indexing.access import Access, Coordinate, Load, extents
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    factors,
    linear_form,
    product,
)
from regraft.indexing.integers.nonlinear import Binary, Maximum, Minimum, Quotient, Remainder
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.tensors.axes import Axis, axes_of
from regraft.indexing.tensors.layouts import Layout, Run, as_run, side_by_side, used
from regraft.ops.shaping import aligned, broadcast, cast, reshaped

_OPERATORS = {
    Quotient: build.floor_divide,
    Remainder: build.floor_mod,
    Minimum: build.minimum,
    Maximum: build.maximum,
}


def read(access: Access, loops: Sequence[Loop]) -> Value:
    """What `access` reads, with an axis for each loop, of length one if the loop is unused."""
    assert isinstance(access.tensor, Value)
    layout = Layout(axes_of(access))
    data = reshaped(access.tensor, layout.shape)
    if layout.is_slice:
        runs = [run for position in layout.positions if (run := as_run(position))]
        return aligned(_slice(data, runs), [run.loop for run in runs if run.loop], loops)

    first, end = layout.span
    points = used(loops, *layout.positions[first:end])
    if end - first == 1:
        indices = broadcast(index_tensor(layout[first][1], points), extents(points))
        picked = build.take(data, indices, first)
    else:
        first, points = 0, used(loops, *layout.positions[:end])
        picked = build.gather_nd(data, coordinate_rows(layout[:end], points))
    return aligned(picked, [*layout.loops(0, first), *points, *layout.loops(end)], loops)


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
    wrapped = [each.index for each in positions if isinstance(each, Coordinate) and each.wraps]
    sizes, column = [size for size, _ in axes], Loop.named("column", len(axes))
    stored = side_by_side(wrapped, column)
    if stored is None or not all(isinstance(size, int) for size in sizes):
        return None
    return _wrapped(cast(read(stored, [*points, column]), "int64"), build.const(sizes, "int64"))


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


def index_vector(index: Index, loops: Sequence[Loop]) -> Value:
    """`index` in each iteration of `loops`, in order."""
    spread = broadcast(index_tensor(index, loops), extents(loops))
    return reshaped(spread, [product(extents(loops))])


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
