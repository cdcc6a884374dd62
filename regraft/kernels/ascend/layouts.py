"""An access in the terms of an aclnn operator: a view, and coordinates into it.

The host computes the coordinates, so any offset can be expressed. The aim is to leave as many
loops as possible to the view, since each of the others multiplies the indices to be sent. But an
operator first copies a strided view whole, so a view that it indexes is always dense.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from regraft.indexing.access import Access, extents, flatten, strides
from regraft.indexing.analysis.dependence import is_injective
from regraft.indexing.integers.algebra import Index, Loop, Shape, linear_form, loops_in, product
from regraft.indexing.integers.nonlinear import exact_quotient
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import estimate
from regraft.indexing.tensors import layouts
from regraft.indexing.tensors.axes import axes_of

Loops = tuple[Loop, ...]

# A read may fetch this many times the elements that it needs, rather than send an index for each.
_MOST_WASTE = 4


@dataclass(frozen=True)
class View:
    """Part of a contiguous tensor. Strides and offset count elements, and are never negative."""

    shape: Shape
    strides: Shape
    offset: Index = 0

    @staticmethod
    def dense(shape: Shape, offset: Index = 0) -> "View":
        return View(shape, strides(shape), offset)


@dataclass(frozen=True)
class Layout:
    """Each iteration of `points` has `coordinates` on the axes of `view` from `axis` on.

    What is read or written forms a dense tensor of `shape`, in the order of the loops in `order`.
    """

    view: View
    order: Loops
    shape: Shape
    axis: int = 0
    points: Loops = ()
    coordinates: tuple[Index, ...] = ()
    wanted: Index = 0
    """Where each iteration's element lies in what a read has fetched, which may be whole rows."""


@dataclass(frozen=True)
class _Axis:
    size: Index
    position: Index
    window: Loop | None
    """The loop that steps along this axis, forwards, and has no other part in the access."""

    @property
    def is_whole(self) -> bool:
        return self.window is not None and self.is_spanned_by(self.window)

    def is_spanned_by(self, loop: Loop) -> bool:
        return self.position == loop and self.size == loop.extent


def strided(access: Access, loops: Loops) -> Layout | None:
    """No coordinates at all: every loop steps forwards by a fixed stride."""
    steps, start = linear_form(access.offset)
    if access.guards or not all(part in loops and at_most(0, step) for part, step in steps.items()):
        return None
    view = View(extents(loops), tuple(steps.get(loop, 0) for loop in loops), start)
    return Layout(view, loops, view.shape)


def distinct_strided(access: Access, loops: Loops) -> Layout | None:
    return strided(access, loops) if is_injective(access, loops) else None


def rows(access: Access, loops: Loops) -> Layout:
    """`data[at]`, for writes: whole trailing axes make a row, and the others are folded."""
    if window := distinct_strided(access, loops):  # A single row, so its copy is no waste.
        steps = (product(access.tensor.shape), *window.view.strides)
        view = View((1, *window.shape), steps, window.view.offset)
        return Layout(view, loops, view.shape, coordinates=(0,))
    indexed, inner = _split_off_row(_axes(access))
    return _layout([], indexed, inner, loops, folds=True)


def slices(access: Access, loops: Loops) -> Layout:
    """`data[:, at]`, for reads: whole leading axes stay axes of the view too."""
    others, inner = _split_off_row(_axes(access), _MOST_WASTE)
    outer = list(takewhile(lambda axis: axis.is_whole, others))
    return _layout(outer, others[len(outer) :], inner, loops, folds=True)


def points(access: Access, loops: Loops) -> Layout | None:
    """`data[a, b]`, for reads: several leading axes, each with a coordinate of its own."""
    indexed, inner = _split_off_row(_axes(access), _MOST_WASTE)
    if sum(not axis.window for axis in indexed) < 2 or indexed[0].window:
        return None
    return _layout([], indexed, inner, loops, folds=False)


def elements(access: Access, loops: Loops) -> Layout | None:
    """`data[i, at[i, j]]`: one axis is indexed, and anew for each element."""
    axes = _axes(access)
    plain = [axis.position for axis in axes if isinstance(axis.position, Loop)]
    if not plain or len(set(plain)) != len(axes) - 1 or any(axis.window for axis in axes):
        return None
    at = next((at for at, axis in enumerate(axes) if axis.position not in plain), None)
    if at is None:
        return None
    before, picks, after = plain[:at], _without(loops, plain), plain[at:]
    order = (*before, *picks, *after)

    def around(size: Index) -> Shape:
        return (*extents(before), size, *extents(after))

    view = View(around(axes[at].size), strides(_sizes(axes)))
    if view != View.dense(view.shape):
        return None
    shape, wanted = around(product(extents(picks))), flatten(order, extents(order))
    return Layout(view, order, shape, at, order, (axes[at].position,), wanted)


def slots(access: Access, loops: Loops) -> Layout | None:
    """`cache[page, slot]`, where a slot is the last two of three or four axes."""
    layout, shape = rows(access, loops), access.tensor.shape
    is_dense = layout.view == View.dense(layout.view.shape)
    if len(shape) not in (3, 4) or not is_dense or layout.view.shape[0] != product(shape[:-2]):
        return None
    if product(layout.view.shape[1:]) != product(shape[-2:]):
        return None
    view = View.dense((shape[0], product(shape[1:-2]), *shape[-2:]))
    return replace(layout, view=view, shape=(layout.shape[0], *shape[-2:]))


def sequences(access: Access, loops: Loops) -> Layout | None:
    """`cache[b, :, at[b]]`, seen as (sequences, heads, positions, depth). There may be no `b`."""
    others, inner = _split_off_row(_axes(access))
    if len(others) < 2 or not inner or others[-1].window:
        return None
    first, *_, last = others
    batch = [loop for loop in loops if first.is_spanned_by(loop) and not first.window]
    heads = others[len(batch) : -1]
    if not all(axis.is_whole for axis in heads):
        return None
    before, after = (*batch, *_windows(heads)), _windows(inner)
    picks = _without(loops, [*before, *after])

    def around(size: Index) -> Shape:
        return (product(extents(batch)), product(_sizes(heads)), size, product(_sizes(inner)))

    view, order = View.dense(around(last.size)), (*before, *picks, *after)
    shape = around(product(extents(picks)))
    return Layout(view, order, shape, 2, (*batch, *picks), (last.position,))


def _axes(access: Access) -> list[_Axis]:
    found = layouts.Layout(axis for axis in axes_of(access) if axis[0] != 1)
    guarded = loops_in(*access.guards)

    def window(axis: int) -> Loop | None:
        loop, step = layouts.sole_loop(found[axis][1]) or (None, 0)
        is_own = found.is_separate(axis) and loop not in guarded
        return loop if is_own and at_most(1, step) else None

    return [_Axis(size, position, window(at)) for at, (size, position) in enumerate(found)]


def _split_off_row(axes: list[_Axis], most_waste: int = 1) -> tuple[list[_Axis], list[_Axis]]:
    """Splits off the trailing axes that make a row, of which 1/`most_waste` or more is used."""

    def is_row(row: list[_Axis]) -> bool:
        if most_waste == 1 or not all(axis.window for axis in row):
            return all(axis.is_whole for axis in row)
        needed = product(extents(_windows(row)))
        return estimate(product(_sizes(row))) <= most_waste * estimate(needed)

    start = next(start for start in range(len(axes) + 1) if is_row(axes[start:]))
    return axes[:start], axes[start:]


def _layout(
    outer: list[_Axis], indexed: list[_Axis], inner: list[_Axis], loops: Loops, folds: bool
) -> Layout:
    before, after, row = _windows(outer), _windows(inner), _sizes(inner)
    picks = points = _without(loops, [*before, *after])
    if indexed and (cut := _in_pieces(indexed[-1])):
        coarse, length = cut
        others = _without(picks, _windows(indexed[-1:]))
        picks, points = (*others, *_windows(indexed[-1:])), (*others, *_windows([coarse]))
        indexed, row = [*indexed[:-1], coarse], (length, *row)
    if folds:
        indexed = [_Axis(product(_sizes(indexed)), _offset(indexed), None)]
    view = View.dense((*extents(before), *_sizes(indexed), *row))
    shape = (*extents(before), product(extents(points)), *row)
    leading = (*before, *picks)
    wanted = flatten(leading, extents(leading)) * product(_sizes(inner)) + _offset(inner)
    coordinates = tuple(axis.position for axis in indexed)
    return Layout(view, (*leading, *after), shape, len(outer), points, coordinates, wanted)


def _in_pieces(axis: _Axis) -> tuple[_Axis, Index] | None:
    """`axis` counted in the longest pieces that its window takes whole, and their length."""
    steps, start = linear_form(axis.position)
    if axis.window is None or steps[axis.window] != 1:
        return None
    sizes = (axis.size, start, axis.window.extent)
    numbers = [size for size in sizes if isinstance(size, int)]
    length = math.gcd(*numbers) if len(numbers) == len(sizes) else axis.window.extent
    size, first, count = (exact_quotient(size, length) for size in sizes)
    if length == 1 or size is None or first is None or count is None:
        return None
    piece = Loop(axis.window.position, count)
    return _Axis(size, first + piece, piece), length


def _offset(axes: Sequence[_Axis]) -> Index:
    return flatten([axis.position for axis in axes], _sizes(axes))


def _sizes(axes: Iterable[_Axis]) -> Shape:
    return tuple(axis.size for axis in axes)


def _windows(axes: Iterable[_Axis]) -> Loops:
    return tuple(axis.window for axis in axes if axis.window)


def _without(loops: Loops, removed: Iterable[Loop]) -> Loops:
    removed = set(removed)
    return tuple(loop for loop in loops if loop not in removed)
