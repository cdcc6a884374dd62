"""Matrix products and convolutions, a tile of results at a time.

A thread takes consecutive tiles. They go down a block of rows, which stays in the second-level
cache, beside one panel of the right operand's columns. The rest of the body, such as a bias and an
activation, is applied to each tile before it leaves the first-level cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from tvm import tirx

from regraft.indexing.fusion.products import Product
from regraft.indexing.integers.algebra import Loop, stride_of
from regraft.indexing.integers.nonlinear import divide, minimum
from regraft.indexing.operations import as_scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Code, Expr, int64
from regraft.kernels.cpu.emit.products.sums import (
    DirectProducts,
    DotProducts,
    PackedProducts,
    PairedProducts,
    Sums,
)
from regraft.kernels.cpu.evaluation.look_ahead import may_miss, prefetch_run
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, at_iteration
from regraft.kernels.cpu.schedules.schedule import Operands, Schedule, Tiling, parts
from regraft.kernels.cpu.schedules.tiling import Tile

_SUMS: dict[Operands, type[Sums]] = {
    Operands.DIRECT: DirectProducts,
    Operands.PACKED: PackedProducts,
    Operands.PAIRED: PairedProducts,
    Operands.DOT: DotProducts,
}


@dataclass(frozen=True)
class Tiles:
    tiling: Tiling
    start: Vectors

    @property
    def product(self) -> Product:
        return self.tiling.product

    @property
    def tile(self) -> Tile:
        return self.tiling.tile

    @property
    def _code(self) -> Code:
        return self.start.code

    @cached_property
    def sums(self) -> Sums:
        summed = self.tiling.paired or self.product
        return _SUMS[self.tiling.operands](summed, self.tile, self.start)

    @contextmanager
    def on_a_thread(self, schedule: Schedule) -> Iterator[Callable[[Scope, Span], None]]:
        with self.sums.on_a_thread():
            yield partial(self._emit_run, schedule)

    def _emit_run(self, schedule: Schedule, at: Scope, steps: Span) -> None:
        """Some consecutive tiles of the block and the panel that `at` knows."""
        code, rows, height = self._code, self.product.row_count, self.tile.rows
        named = {loop.scope: loop for loop in schedule.parallel}
        block, panel, step = named["block"], named["panel"], named["tile"]
        columns, first = self.columns(at, panel), code.let("first", at.value(block * step.extent))
        mine = Span(first + steps.begin, tirx.min(first + steps.end, at.value(parts(rows, height))))
        end = None if divide(rows, height)[1] == 0 else at.value(rows)
        with code.when(mine.begin < mine.end):
            self.sums.start_panel(columns)
            with mine.named(code, "tiles").each(code, "tile") as number:
                self.emit_tile(columns, code.let("row", number * height), end)

    def columns(self, scope: Scope, panel: Loop) -> Vectors:
        """An evaluator whose lanes are the columns of a panel."""
        column, width = self.product.column, self.tile.columns
        first, count = self._code.let("column", scope.value(panel * width)), None
        if divide(column.extent, width)[1] != 0:
            left = minimum(column.extent - panel * width, width)
            count = self._code.let("columns", scope.value(left))
        return self.start.at(scope).along(column, first, width, count)

    def row(self, at: Vectors, number: Expr) -> Vectors:
        scope = at_iteration(self._code, at.scope, self.product.rows, number)
        return at.given({loop: scope.value(loop) for loop in self.product.rows})

    def emit_tile(self, columns: Vectors, first: Expr, end: Expr | None) -> None:
        """Rows past the `end` repeat the last one, and are not written."""
        code, tile = self._code, self.tile
        numbers = [first + at for at in range(tile.rows)]
        numbers = numbers if end is None else [tirx.min(number, end - 1) for number in numbers]
        rows = [self.row(columns, code.let("row", number)) for number in numbers]
        self._prefetch_results(rows)
        totals = self.sums.emit(columns, rows)
        with code.loop("row", tile.rows if end is None else tirx.min(end - first, tile.rows)) as at:
            self._finish(self.row(columns, code.let("row", first + at)), totals, at * tile.columns)

    def _prefetch_results(self, rows: Sequence[Vectors]) -> None:
        """Their lines then arrive while the sums are taken."""
        each, target = self.product, as_scatter(self.product.nest).target
        is_large = may_miss(target.tensor, self.start.machine)
        for row in rows if is_large and stride_of(target.offset, each.column) == 1 else ():
            prefetch_run(self._code, row.scope, target.tensor, target.offset, self.tile.columns)

    def _finish(self, row: Vectors, tile: Buffer, start: Expr) -> None:
        """Apply the rest of the body to one row of a tile, and write that."""
        each = self.product
        assert row.lanes is not None
        first, count = row.scope.value(each.column), row.lanes.count
        width = min(self.start.machine.lanes, self.tile.columns)
        span = Span(first, first + (self.tile.columns if count is None else count))
        for at in row.each_vector(each.column, span, width):
            place = self._code.let("place", start + at.scope.value(each.column) - first)
            totals = tirx.BufferLoad(tile, [tirx.Ramp(place, int64(1), width)])
            at.known[each.total] = at.arithmetic.keep(totals)
            at.store_results(each.nest)
