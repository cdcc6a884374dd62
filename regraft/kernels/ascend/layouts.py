"""An access in the terms of an aclnn operator: a strided view, and coordinates into it.

The host computes the coordinates, so any offset can be expressed. The skill is to leave as many
loops as possible to the view, since each of the others multiplies the indices to be sent.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from regraft.indexing.access import Access, extents, flatten, strides
from regraft.indexing.algebra import Index, Loop, Shape, linear_form, loops_in, product, total
from regraft.indexing.axes import axes_of
from regraft.indexing.proofs import at_most

Loops = tuple[Loop, ...]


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


@dataclass(frozen=True)
class _Axis:
    size: Index
    stride: Index
    position: Index
    window: Loop | None
    """The loop that steps along this axis, forwards, and has no other part in the access."""


def strided(access: Access, loops: Loops) -> Layout | None:
    """No coordinates at all: every loop steps forwards by a fixed stride."""
    steps, start = linear_form(access.offset)
    if access.guards or not all(part in loops and at_most(0, step) for part, step in steps.items()):
        return None
    view = View(extents(loops), tuple(steps.get(loop, 0) for loop in loops), start)
    return Layout(view, loops, view.shape)


def rows(access: Access, loops: Loops) -> Layout:
    """`data[at]`: trailing windows make a row, and all other axes are folded into one."""
    indexed, inner = _split_off_row(_axes(access))
    return _layout([], [_folded(indexed)], inner, loops)


def slices(access: Access, loops: Loops) -> Layout:
    """`data[:, at]`: as `rows`, but leading windows stay axes of the view too."""
    others, inner = _split_off_row(_axes(access))
    outer = list(takewhile(lambda axis: axis.window, others))
    return _layout(outer, [_folded(others[len(outer) :])], inner, loops)


def points(access: Access, loops: Loops) -> Layout | None:
    """`data[a, b]`: several leading axes, each with a coordinate of its own."""
    indexed, inner = _split_off_row(_axes(access))
    if sum(not axis.window for axis in indexed) < 2 or indexed[0].window:
        return None
    return _layout([], indexed, inner, loops)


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

    view = View(around(axes[at].size), tuple(axis.stride for axis in axes))
    return Layout(view, order, around(product(extents(picks))), at, order, (axes[at].position,))


def _axes(access: Access) -> list[_Axis]:
    found = [(size, position) for size, position in axes_of(access) if size != 1]
    steps = strides(tuple(size for size, _ in found))
    axes = []
    for at, (size, position) in enumerate(found):
        elsewhere = loops_in(*access.guards, *(other for _, other in found[:at] + found[at + 1 :]))
        axes.append(_Axis(size, steps[at], position, _window(position, elsewhere)))
    return axes


def _window(position: Index, elsewhere: set[Loop]) -> Loop | None:
    match list(linear_form(position)[0].items()):
        case [(Loop() as loop, step)] if loop not in elsewhere and at_most(1, step):
            return loop
    return None


def _split_off_row(axes: list[_Axis]) -> tuple[list[_Axis], list[_Axis]]:
    start = len(axes) - len(list(takewhile(lambda axis: axis.window, reversed(axes))))
    return axes[:start], axes[start:]


def _folded(axes: Sequence[_Axis]) -> _Axis:
    sizes = tuple(axis.size for axis in axes)
    position = flatten([axis.position for axis in axes], sizes)
    return _Axis(product(sizes), axes[-1].stride if axes else 1, position, None)


def _layout(outer: list[_Axis], indexed: list[_Axis], inner: list[_Axis], loops: Loops) -> Layout:
    before, after = ([axis.window for axis in axes if axis.window] for axes in (outer, inner))
    picks = _without(loops, [*before, *after])
    view = View(
        (*extents(before), *(axis.size for axis in indexed), *extents(after)),
        (*map(_step, outer), *(axis.stride for axis in indexed), *map(_step, inner)),
        total(axis.stride * linear_form(axis.position)[1] for axis in [*outer, *inner]),
    )
    shape = (*extents(before), product(extents(picks)), *extents(after))
    coordinates = tuple(axis.position for axis in indexed)
    return Layout(view, (*before, *picks, *after), shape, len(outer), picks, coordinates)


def _step(axis: _Axis) -> Index:
    [step] = linear_form(axis.position)[0].values()
    return axis.stride * step


def _without(loops: Loops, removed: Iterable[Loop]) -> Loops:
    removed = set(removed)
    return tuple(loop for loop in loops if loop not in removed)
