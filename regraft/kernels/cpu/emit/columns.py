"""Writing columns into a copy or a fill, as in `canvas[:, cell] = features.T`.

Taken in order, each element would cost a cache miss. So the points are sorted by the tile of a
plane that they fall in. Each tile is put together in the cache, and goes to memory once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from regraft.indexing.access import Operand
from regraft.indexing.integers.algebra import Loop, product, stride_of
from regraft.indexing.operations import Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Expr, int64
from regraft.kernels.cpu.emit.lines import Run, copying
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, blocks, count_of, nest, quotient, workers
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.schedules.schedule import Columns
from regraft.kernels.cpu.scratch import Array, Scratch
from regraft.kernels.cpu.support import bytes_to_next_line, streaming
from regraft.kernels.elements import Element


class Sorted(NamedTuple):
    """The points of tile `t` are those from `bounds[t]` to `bounds[t + 1]`, in index order."""

    bounds: Array
    places: Array
    sources: Array


@dataclass(frozen=True)
class ColumnWriter:
    write: Scatter
    columns: Columns
    start: Vectors

    def emit(self) -> None:
        code, scope, element = self.start.code, self.start.scope, Element(self.write.dtype)
        planes = scope.value(self.columns.plane.extent)
        streams = self.start.machine.streams(scope.value(product(self.write.shape) * element.size))
        with Scratch(code) as scratch:
            points = self._sorted(scratch)
            with workers(code) as worker, streaming(code, streams):
                room = code.local("tile", element.storage, self._length + LINE)
                padding = bytes_to_next_line(tirx.address_of(room[0])) // element.size
                aligned = Run(Operand(-1, (), element.dtype), code.let("padding", padding))
                start = self.start.at(scope.with_buffer(aligned.tensor, room))
                with worker.share(self._count * planes).named(code, "part").each(code, "at") as at:
                    tile = code.let("tile", quotient(at, planes))
                    self._write(start, points, tile, at - tile * planes, aligned, streams)

    @property
    def _length(self) -> int:
        """Of a tile, in elements."""
        return max(self.start.machine.page // Element(self.write.dtype).size, 1)

    @property
    def _per_plane(self) -> Expr:
        return blocks(self.start.scope.value(self.columns.width), self._length)

    @property
    def _count(self) -> Expr:
        return self.start.scope.value(self.columns.groups) * self._per_plane

    @property
    def _point_loops(self) -> list[Loop]:
        return [loop for loop in self.write.loops if loop != self.columns.plane]

    @contextmanager
    def _each_point(self) -> Iterator[tuple[Scope, Expr, Expr]]:
        """The scope of each point that is written, its tile, and its place in that."""
        code, first = self.start.code, self.start.scope.given({self.columns.plane: int64(0)})
        with (
            code.when(first.value(self.write.iterations) > 0),
            nest(code, first, self._point_loops) as scope,
            code.when(scope.is_valid(self.write.target)),
        ):
            column = code.let("column", scope.value(self.columns.column))
            tile = scope.value(self.columns.group) * self._per_plane + column // self._length
            yield scope, code.let("tile", tile), column % self._length

    def _sorted(self, scratch: Scratch) -> Sorted:
        """A counting sort, which is stable."""
        code, count = self.start.code, count_of(self.start.scope, self._point_loops)
        bounds = scratch.array("bounds", "int64", self._count + 2)
        places, sources = (scratch.array(name, "int64", count) for name in ("places", "sources"))
        with code.loop("tile", self._count + 2) as tile:
            bounds[tile] = 0
        with self._each_point() as (_, tile, _):
            bounds[tile + 2] += 1
        with code.loop("tile", self._count) as tile:
            bounds[tile + 2] += bounds[tile + 1]
        # Now bounds[t + 1] is where tile t begins. Placing its points moves that to where it ends.
        with self._each_point() as (scope, tile, place):
            rank = code.let("rank", bounds[tile + 1])
            places[rank], sources[rank] = place, scope.value(self.write.source.offset)
            bounds[tile + 1] = rank + 1
        return Sorted(bounds, places, sources)

    def _write(
        self, at: Vectors, points: Sorted, tile: Expr, plane: Expr, scratch: Run, streams: Expr
    ) -> None:
        code, write, value = at.code, self.write, at.scope.value
        planes, width = value(self.columns.plane.extent), value(self.columns.width)
        group = code.let("group", quotient(tile, self._per_plane))
        column = code.let("column", (tile - group * self._per_plane) * self._length)
        start = code.let("start", (group * planes + plane) * width + column)
        whole = Span.below(code.let("length", tirx.min(width - column, int64(self._length))))
        shift = code.let("shift", plane * value(stride_of(write.source.offset, self.columns.plane)))

        copying(at, scratch, Run.of_base(write, start)).emit(whole)
        ranks = Span(points.bounds[tile], points.bounds[tile + 1]).named(code, "ranks")
        with ranks.each(code, "rank") as rank:
            source = Run(write.source.tensor, points.sources[rank] + shift)
            target = Run(scratch.tensor, scratch.start + points.places[rank])
            copying(at, target, source, write.reduction).emit(Span.below(1))
        copying(at, Run(write.target.tensor, start), scratch).emit(whole, streams)
