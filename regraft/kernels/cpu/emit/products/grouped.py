"""A product in which an index picks the matrix for each row, as it picks a token's expert.

The rows are grouped by that index first. Each matrix is then read once for all of its rows, and
not at all if it has none.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from regraft.indexing.access import Coordinate
from regraft.indexing.integers.algebra import Loop, Symbol
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Expr
from regraft.kernels.cpu.counting import Counters, Team
from regraft.kernels.cpu.emit.products.tiles import Tiles
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import (
    Span,
    at_iteration,
    blocks,
    choice,
    count_of,
    nest,
    runs,
    workers,
)
from regraft.kernels.cpu.schedules.schedule import Schedule, parts
from regraft.kernels.cpu.scratch import Array, Scratch, Variable


@dataclass(frozen=True)
class GroupedTiles(Tiles):
    order: Array | None = None
    """The numbers of the rows, group by group."""

    def emit(self, schedule: Schedule) -> None:
        with Scratch(self.start.code) as scratch:
            starts, order = self._grouped(scratch)
            tiles = replace(self, order=order)
            tiles._emit_groups(starts, schedule.is_threaded)
            if self._selector in self.product.nest.guards:
                tiles._emit_strays(starts)

    def row(self, at: Vectors, number: Expr) -> Vectors:
        assert self.order is not None
        return super().row(at, at.code.let("row", self.order[number]))

    @property
    def _selector(self) -> Coordinate:
        assert self.product.selector is not None
        return self.product.selector

    def _grouped(self, scratch: Scratch) -> tuple[Array, Array]:
        """Where each group starts, and the rows. Those whose index is out of range come last."""
        code, scope, selector = self.start.code, self.start.scope, self._selector
        rows, groups = scope.value(self.product.row_count), scope.value(selector.size)
        starts, order = (
            scratch.array("starts", "int64", groups + 1),
            scratch.array("order", "int64", rows),
        )

        def group_of(row: Expr) -> Expr:
            at = at_iteration(code, scope, self.product.rows, row)
            return choice(at.is_inside(selector), at.value(selector), groups)

        counters = Counters.new(Team.alone(code), scratch, groups + 1, "int64")
        counters.count(rows, groups + 1, group_of)
        counters.accumulate(groups + 1, starts)
        counters.deal(rows, lambda row: (group_of(row), row), into=order)
        return starts, order

    @contextmanager
    def _each_block(self, starts: Array) -> Iterator[tuple[Scope, Span, Expr]]:
        """Each block of a group's rows that fits in the cache, and how many tiles it has."""
        code, scope, height = self.start.code, self.start.scope, self.tile.rows
        with nest(code, scope, [self.product.group]) as at:
            group = at.value(self.product.group)
            rows = Span(starts[group], starts[group + 1]).named(code, "rows")
            with rows.in_blocks(code, "block", self.tiling.tiles_per_block * height) as block:
                yield at, block, code.let("tiles", blocks(block.length, height))

    def _emit_groups(self, starts: Array, is_threaded: bool) -> None:
        """Threads take equal ranges of all groups' tiles."""
        each, code, scope, tile = self.product, self.start.code, self.start.scope, self.tile
        panel = Loop.named("panel", parts(each.column.extent, tile.columns))
        outer, step = [*each.batches, *each.panels, panel], Loop.named("tile", _TILES)
        panels, total = code.let("panels", count_of(scope, outer)), Variable(code, "total", 0)
        with self._each_block(starts) as (_, _, tiles):
            total.value += tiles * panels
        count = code.let("count", total.value)
        with workers(code, is_threaded) as worker, self.sums.on_a_thread():
            share, done = worker.share(count).named(code, "share"), Variable(code, "done", 0)
            with self._each_block(starts) as (at, block, tiles):
                before = code.let("before", done.value)
                done.value += tiles * panels
                own = Span(share.begin - before, share.end - before)
                own = own.within(Span.below(tiles * panels)).named(code, "own")
                with code.when(own.begin < own.end):
                    self._emit_block(at.given({_TILES: tiles}), [*outer, step], block, own)

    def _emit_block(self, scope: Scope, loops: Sequence[Loop], rows: Span, own: Span) -> None:
        """The iterations `own` of `loops`, the last two of which count panels and tiles."""
        code = self.start.code
        with runs(code, scope, loops, own) as (at, steps):
            columns = self.columns(at, loops[-2])
            self.sums.start_panel(columns)
            with steps.each(code, "tile") as number:
                first = code.let("row", rows.begin + number * self.tile.rows)
                self.emit_tile(columns, first, rows.end)

    def _emit_strays(self, starts: Array) -> None:
        """The rows of no group, one at a time. Their reads of the matrix give zeros."""
        each, code, scope = self.product, self.start.code, self.start.scope
        others = [loop for loop in each.nest.loops if loop not in each.rows]
        strays = Span(starts[scope.value(self._selector.size)], scope.value(each.row_count))
        with strays.named(code, "strays").each(code, "stray") as number:
            row = self.row(self.start.at(scope), number)
            with nest(code, row.scope, others) as inner:
                row.at(inner).store_results(each.nest)


_TILES = Symbol("tiles", origin=GroupedTiles)
"""How many tiles the present block has."""
