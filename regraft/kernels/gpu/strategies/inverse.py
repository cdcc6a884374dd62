"""A scatter into a new tensor, turned inside out: each element of the result fetches its value.

The result is then written once and in order, instead of being copied and partly overwritten.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.access import Access, extents, flatten, loops_over
from regraft.indexing.integers.algebra import Index, Loop, loops_in, product
from regraft.indexing.tensors.layouts import Layout, as_run
from regraft.kernels.addressing import Scope, all_of
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.code import GpuCode, address, count_of, load
from regraft.kernels.gpu.strategies.collisions import Collisions
from regraft.kernels.gpu.strategies.last_writer import cleared, last_to_first, tag_of
from regraft.kernels.gpu.vectors import Vectors, by_alignment, row_sizes


@dataclass(frozen=True)
class _Slice:
    """The scatter writes position `start + step * loop` of `axis`."""

    axis: Loop
    loop: Loop
    start: Index
    step: int

    def solve(self, scope: Scope) -> tuple[Expr, Expr]:
        """Whether the current position on the axis is written, and by which count of the loop."""
        distance = scope.value((self.axis - self.start) * (1 if self.step > 0 else -1))
        count = tirx.truncdiv(distance, abs(self.step))
        is_on_step = tirx.truncmod(distance, abs(self.step)).equal(0)
        return tirx.all(distance >= 0, is_on_step, count < scope.value(self.loop.extent)), count


@dataclass(frozen=True)
class Inverse:
    """Finds the iteration that writes an element, from its position on each axis of the result.

    The counters of the windows follow by arithmetic. The other axes pick a cell in a table of
    the last point that writes there.
    """

    collisions: Collisions
    axes: tuple[Loop, ...]
    windows: tuple[_Slice, ...]
    keyed: dict[Loop, Index]
    """The remaining axes, and the position that a point writes on each."""

    @staticmethod
    def of(collisions: Collisions) -> "Inverse | None":
        target = collisions.scatter.target
        layout = Layout.of(target)
        shape, positions = layout.shape, layout.positions
        is_whole = product(shape) == product(target.tensor.shape)
        if not is_whole or flatten(positions, shape) != target.offset:
            return None
        axes, windows, keyed = loops_over(shape), [], {}
        for axis, position in zip(axes, positions, strict=True):
            if loops_in(position).isdisjoint(collisions.windows):
                keyed[axis] = position
            elif (run := as_run(position)) and run.loop:
                windows.append(_Slice(axis, run.loop, run.start, run.step))
            else:
                return None
        if Counter(window.loop for window in windows) != Counter(collisions.windows):
            return None  # A diagonal, say.
        return Inverse(collisions, axes, tuple(windows), keyed)

    @property
    def cells(self) -> Index:
        """How many rows the points can choose from."""
        return count_of([*self.keyed])

    def cell(self, positions: Sequence[Index]) -> Index:
        return flatten(positions, extents(self.keyed))

    @property
    def row_sizes(self) -> list[Index]:
        scatter, last = self.collisions.scatter, self.axes[-1]
        for window in self.windows:
            if window.axis == last and window.step == 1:
                return [last.extent, window.start, *row_sizes(scatter, [window.loop])]
        return [1]


def _last_writers(code: GpuCode, inverse: Inverse) -> Buffer:
    """For each cell, the tag of the last point that writes it."""
    collisions, target = inverse.collisions, inverse.collisions.scatter.target
    owners = cleared(code, "owners", inverse.cells)
    with (
        code.unless_empty(collisions.scatter.iterations),
        last_to_first(code, collisions) as point,
    ):
        scope = code.with_indices(code.at(code.scope, collisions.points, point), target.indices)
        with code.when(scope.is_valid(target)), ExitStack() as if_last:
            cell = code.keep("cell", scope.value(inverse.cell([*inverse.keyed.values()])))
            place, tag = address(owners, cell), tag_of(point)
            if collisions.colliding:
                if_last.enter_context(code.when(code.device.is_first_in_warp(cell)))
                if_last.enter_context(code.when(code.device.peek(place, "uint32") < tag))
            code.run(code.device.fetch_max(place, tag))
    return owners


def write_inverted(code: GpuCode, inverse: Inverse) -> str:
    """Writes each element of the result once. For assignments, or if nothing collides."""
    owners = _last_writers(code, inverse) if inverse.collisions.points else None

    def launch(lanes: int) -> None:
        grid = code.grid(inverse.axes, lanes)
        with code.launch(grid) as thread:
            pieces, vectors = code.pieces(grid, thread), Vectors(code, inverse.axes, lanes)
            writers = [_writer(code, inverse, owners, piece.scope) for piece in pieces]
            values = [
                _fetch(vectors, inverse, piece.scope, *writer)
                for piece, writer in zip(pieces, writers, strict=True)
            ]
            result = Access(inverse.collisions.scatter.target.tensor, _offset(inverse.axes))
            for piece, value in zip(pieces, values, strict=True):
                with code.when(piece.exists):
                    vectors.store(piece.scope, result, value)

    moved = by_alignment(code, inverse.row_sizes, launch)
    return f"{'last writer found, ' if owners is not None else ''}result written once, {moved}"


def _offset(axes: Sequence[Loop]) -> Index:
    return flatten(axes, extents(axes))


def _writer(
    code: GpuCode, inverse: Inverse, owners: Buffer | None, place: Scope
) -> tuple[Expr, Scope]:
    """Whether an iteration writes the element at `place`, and if so the scope of that iteration."""
    collisions = inverse.collisions
    solved = {window.loop: window.solve(place) for window in inverse.windows}
    hits = [is_hit for is_hit, _ in solved.values()]
    scope = code.scope.given((loop, count) for loop, (_, count) in solved.items())
    if owners is None:
        return all_of([*hits, _is_only_point_at(code, inverse, place)]), scope
    tag = code.let("tag", load(owners, place.value(inverse.cell([*inverse.keyed]))))
    point = tag.astype(scope.width(collisions.point_count)) - 1
    return all_of([*hits, point >= 0]), code.at(scope, collisions.points, point)


def _is_only_point_at(code: GpuCode, inverse: Inverse, place: Scope) -> Expr:
    scatter, scope = inverse.collisions.scatter, code.scope
    matches = (scope.value(at).equal(place.value(axis)) for axis, at in inverse.keyed.items())
    is_here = all_of([scope.is_valid(scatter.target), *matches])
    # An empty nest may have no index to read.
    is_here = tirx.if_then_else(code.at_most(1, scatter.iterations), is_here, False)
    return code.let("is_here", is_here)


def _fetch(
    on_axes: Vectors, inverse: Inverse, place: Scope, is_written: Expr, writer: Scope
) -> Buffer:
    code, scatter = on_axes.code, inverse.collisions.scatter
    assert scatter.base is not None
    base = Access(scatter.base, _offset(inverse.axes) if scatter.copies_base else 0)
    on_loops = Vectors(code, [window.loop for window in inverse.windows], on_axes.lanes)
    value = on_axes.new()
    with code.when(is_written):
        read = [index for access in scatter.accesses[1:] for index in access.indices]
        writer = code.with_indices(writer, read)
        update = on_loops.values(writer, scatter)
        if scatter.reduction != "update":
            on_axes.load(place, base, value)
        on_axes.combine(scatter.reduction, value, update)
    with code.otherwise():
        on_axes.load(place, base, value)
    return value
