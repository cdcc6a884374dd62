"""Writes an access or an index as an ONNX tensor with an element for each iteration.

A negative index counts from the end, and one out of range stays an error of the runtime.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from regraft.describing.indexed import arrays_of, tensor_of
from regraft.indexing.access import Access, Coordinate, Load, Outside, extents, unflatten
from regraft.indexing.analysis.tables import is_countable
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    Shape,
    atoms,
    factors,
    linear_form,
    product,
)
from regraft.indexing.integers.nonlinear import (
    Binary,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    maximum,
)
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Operation
from regraft.indexing.reference import Array, Nest
from regraft.indexing.tensors.axes import Axis
from regraft.indexing.tensors.layouts import Layout, as_run, side_by_side, used
from regraft.onnx_rewriting.emit import terms
from regraft.onnx_rewriting.emit.context import Context
from regraft.onnx_rewriting.emit.terms import (
    Term,
    Unwritable,
    aligned,
    elementwise,
    expand,
    number,
    reshape,
    term,
)

Picked = tuple[Term, list[Loop]]
"""A tensor, and the loops over which its elements run."""


def layouts_of(access: Access) -> list[Layout]:
    """The layouts of an access in which each of its indices still gets a bounds check."""
    if any(guard.outside is not Outside.FAULT for guard in access.guards):
        raise Unwritable("ONNX cannot skip an index that is out of range")
    shape = access.tensor.shape
    natural = Layout.of(access)
    own = Layout(zip(shape, unflatten(access.offset, shape), strict=True))
    found = dict.fromkeys([natural, natural.merged(), own or natural])
    return [each for each in found if set(access.guards) <= set(atoms(*each.positions))]


def write_gather(c: Context, gather: Operation) -> Term:
    def finish(values: Term) -> Term:
        return reshape(expand(values, extents(gather.loops)), gather.shape)

    return read(c, gather.source, gather.loops, finish)


def read(
    c: Context, access: Access, loops: Sequence[Loop], finish: Callable[[Term], Term] = lambda x: x
) -> Term:
    """What `access` reads, with an axis for each loop, of length one if the loop is unused."""
    x = c.operand(tensor_of(access))

    def way(pick: Callable[..., Picked | None], layout: Layout) -> Term | None:
        picked = pick(c, reshape(x, layout.shape), layout, loops)
        return picked and finish(aligned(*picked, loops))

    layouts = layouts_of(access)
    picks = [_axis_by_axis, _along_one_axis, _by_points, _by_elements]
    if layouts and (view := layouts[0]).is_slice:
        is_one_position = not used(loops, *(view[axis][1] for axis in view.indexed))
        layouts, picks = [view], picks[: 1 + is_one_position]
    return c.cheapest(partial(way, pick, layout) for layout in layouts for pick in picks)


def _along_one_axis(c: Context, x: Term, layout: Layout, loops: Sequence[Loop]) -> Picked | None:
    if len(layout.indexed) != 1:
        return None
    (axis,) = layout.indexed
    points = used(loops, layout[axis][1])
    picked = terms.gather(x, indices(c, layout[axis], points), axis)
    return picked, [*layout.loops(0, axis), *points, *layout.loops(axis + 1)]


def _axis_by_axis(c: Context, x: Term, layout: Layout, loops: Sequence[Loop]) -> Picked | None:
    """A Slice or a Gather for each axis, starting with the one that keeps least."""
    if not all(map(layout.is_separate, range(len(layout)))):
        return None
    held = [used(loops, position) for position in layout.positions]

    def share(axis: int) -> float:
        return estimate(product(extents(held[axis]))) / max(estimate(layout[axis][0]), 1)

    for axis in sorted(layout.indexed, key=share):
        x = part_along(c, x, axis, layout[axis], held[axis])
    return x, [loop for each in held for loop in each]


def part_along(c: Context, x: Term, axis: int, place: Axis, points: Sequence[Loop]) -> Term:
    """The positions of one axis, which stays one axis."""
    if run := as_run(place[1]):
        return terms.sliced(x, axis, run.start, run.length, run.step)
    return terms.gather(x, reshape(indices(c, place, points), [product(extents(points))]), axis)


def _by_points(c: Context, x: Term, layout: Layout, loops: Sequence[Loop]) -> Picked | None:
    _, last = layout.span
    batch = 0
    while batch < last - 1 and _is_batch(layout, batch) and c.opset >= 12:
        batch += 1
    outer = layout.loops(0, batch)
    points = [loop for loop in used(loops, *layout.positions[batch:last]) if loop not in outer]
    shape = (*layout.shape[:batch], *extents(points))
    rows = reshape(coordinates(c, layout[batch:last], outer + points), [*shape, last - batch])
    attrs = {"batch_dims": batch} if batch else {}
    picked = term("GatherND", [x, rows], [*shape, *layout.shape[last:]], x.dtype, **attrs)
    return picked, [*outer, *points, *layout.loops(last)]


def _is_batch(layout: Layout, axis: int) -> bool:
    return layout.is_swept(axis) and layout[axis][1] not in layout.loops(0, axis)


def _by_elements(c: Context, x: Term, layout: Layout, loops: Sequence[Loop]) -> Picked | None:
    if (axis := layout.element_axis) is None:
        return None
    needed = used(loops, *layout.positions)
    if needed != used(loops, layout[axis][1]):  # The index would have to be expanded.
        return None
    picks, held = element_indices(c, layout, axis, needed)
    return term("GatherElements", [x, picks], picks.shape, x.dtype, axis=axis), held


def along_axis(
    layout: Layout, axis: int, loops: Sequence[Loop]
) -> tuple[list[Loop], list[Loop], Shape]:
    """Lays out the values of an access that indexes `axis` and sweeps all the others.

    Returns the loops that share that axis, all the loops in their order, and the values' shape.
    """
    before, after = layout.loops(0, axis), layout.loops(axis + 1)
    points = [loop for loop in loops if loop not in (*before, *after)]
    shape = terms.with_size(layout.shape, axis, product(extents(points)))
    return points, [*before, *points, *after], shape


def element_indices(c: Context, layout: Layout, axis: int, loops: Sequence[Loop]) -> Picked:
    """The indices of GatherElements and ScatterElements."""
    _, held, shape = along_axis(layout, axis, loops)
    return reshape(indices(c, layout[axis], held), shape), held


def indices(c: Context, axis: Axis, loops: Sequence[Loop]) -> Term:
    """The positions on an axis, for an operator that wraps and checks them itself."""
    size, position = axis
    is_checked = isinstance(position, Coordinate) and position.size == size
    index = position.index if isinstance(position, Coordinate) and is_checked else position
    return expand(index_tensor(c, index, loops), extents(loops))


def coordinates(c: Context, axes: Sequence[Axis], points: Sequence[Loop]) -> Term:
    """The positions on `axes`, as the rows of GatherND and ScatterND."""
    shape = extents(points)

    def stacked() -> Term:
        columns = [reshape(indices(c, axis, points), [*shape, 1]) for axis in axes]
        return terms.concat(columns, len(shape))

    return c.cheapest([partial(_stored_rows, c, axes, points), stacked])


def _stored_rows(c: Context, axes: Sequence[Axis], points: Sequence[Loop]) -> Term | None:
    """The rows as one view of the tensor that holds them all."""
    checked = [at.index for size, at in axes if isinstance(at, Coordinate) and at.size == size]
    loops = [*points, column := Loop.named("column", len(axes))]
    if (stored := side_by_side(checked, column)) is None:
        return None
    rows = read(c, stored, loops)
    return expand(terms.cast(rows, "int64"), extents(loops))


def index_tensor(c: Context, index: Index, loops: Sequence[Loop]) -> Term:
    """`index` as an int64 tensor that broadcasts to the extents of `loops`."""
    needed = used(loops, index)
    is_small = estimate(product(extents(needed))) <= terms.MOST_STORED
    if is_small and (table := index_table(index, needed)) is not None:
        return aligned(terms.constant(table), needed, loops) if needed else terms.constant(table)
    strides, start = linear_form(index)
    addends = [_scaled(c, part, stride, loops) for part, stride in strides.items()]
    addends += [number(start)] if start != 0 or not addends else []
    addends.sort(key=lambda x: (not x.is_constant, estimate(product(x.shape))))
    return functools.reduce(partial(elementwise, "Add"), addends)


def index_table(index: Index, loops: Sequence[Loop]) -> Array | None:
    """`index` in every iteration, if that is known before the model runs."""
    arrays = arrays_of(atom.tensor for atom in atoms(index) if isinstance(atom, Load))
    if arrays is None or not is_countable([index], loops):
        return None
    nest = Nest(tuple(loops), arrays, {})
    for guard in (atom for atom in atoms(index) if isinstance(atom, Coordinate)):
        if ((nest.value(guard) < 0) | (nest.value(guard) >= nest.value(guard.size))).any():
            raise Unwritable("a constant index is out of range")
    return np.asarray(nest.each(index).reshape(nest.shape(extents(loops))))


def _scaled(c: Context, part: Index, stride: Index, loops: Sequence[Loop]) -> Term:
    if isinstance(part, Loop):
        return aligned(terms.ramp(part.extent, stride), [part], loops)
    if isinstance(part, Coordinate):
        return _looked_up(c, terms.ramp(part.size, stride), index_tensor(c, part.index, loops))
    operands = [_atom(c, atom, loops) for atom in factors(part)]
    operands += [] if stride == 1 else [number(stride)]
    return functools.reduce(partial(elementwise, "Mul"), operands)


def _looked_up(c: Context, table: Term, index: Term) -> Term:
    """Wraps, checks and scales an index in one operator, by a read from a table of results."""
    flat = reshape(index, [product(index.shape)])
    picked = term("GatherElements", [table, flat], flat.shape, "int64", axis=0)
    return c.cheapest([lambda: terms.gather(table, index, 0), lambda: reshape(picked, index.shape)])


def _atom(c: Context, atom: Atom, loops: Sequence[Loop]) -> Term:
    if isinstance(atom, Loop | Coordinate):
        return _scaled(c, atom, 1, loops)
    if isinstance(atom, Load):
        return terms.cast(read(c, Access(atom.tensor, atom.offset), loops), "int64")
    assert isinstance(atom, Binary)
    return arithmetic(atom, lambda part: index_tensor(c, part, loops))


def arithmetic(atom: Binary, operand: Callable[[Index], Term]) -> Term:
    if isinstance(atom, Minimum | Maximum):
        return elementwise("Min" if isinstance(atom, Minimum) else "Max", *map(operand, atom.parts))
    assert isinstance(atom, Quotient | Remainder)
    # A divisor is zero only where no loop runs, but the runtime would divide all the same.
    left, right = operand(atom.left), operand(maximum(atom.right, 1))
    rest = elementwise("Mod", left, right)
    if isinstance(atom, Remainder):
        return rest
    return elementwise(
        "Div", left if at_most(0, atom.left) else elementwise("Sub", left, rest), right
    )
