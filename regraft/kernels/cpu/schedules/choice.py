"""The schedule for a product, or a gather with a body: by its form and by the cost model."""

from dataclasses import dataclass, replace

from regraft.indexing.access import extents
from regraft.indexing.analysis.dependence import colliding_loops
from regraft.indexing.analysis.folds import Scan, likely_steps, scan_in, segment_loops
from regraft.indexing.fusion.blocks import Blocking, blocking_of
from regraft.indexing.fusion.cost import Form, Plan, best_product
from regraft.indexing.fusion.lanes import is_regular, lane_stride
from regraft.indexing.fusion.pieces import pieces_of
from regraft.indexing.fusion.unpacking import split_along
from regraft.indexing.integers.algebra import Loop, linear_form, loops_in, product
from regraft.indexing.integers.nonlinear import maximum
from regraft.indexing.nests import estimate, likely_length
from regraft.indexing.operations import Operation, as_scatter
from regraft.indexing.scalars import Fold
from regraft.kernels.cpu.evaluation.windows import may_fit_a_window
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.schedules.pairs import in_pairs
from regraft.kernels.cpu.schedules.schedule import (
    Block,
    Operands,
    Schedule,
    Segments,
    Tiling,
    counting,
    parts,
)
from regraft.kernels.cpu.schedules.tiling import Tile
from regraft.kernels.cpu.schedules.widths import fitted, most_totals, width_for
from regraft.kernels.elements import Element

_MANY_ROWS = 256
"""Threads share out whole rows if there are this many, and otherwise single vectors."""
_LONG_SEGMENT = 4096
_PASS = 2
"""Going through a segment once more costs as much as this many vectors of totals."""
_MOST_BLOCKED_ROWS = 16
_FEWEST_TILES = 4
"""In a block, however long the rows are."""
_FEWEST_PAIRED = 8
"""With fewer rows, packing a panel in pairs costs more than it saves."""


@dataclass(frozen=True)
class Scheduler:
    nest: Operation
    machine: Machine
    is_threaded: bool

    def best(self) -> Schedule:
        nest = self.nest
        if plan := best_product(nest):
            return self.in_tiles(plan)
        if scan := scan_in(nest):
            return self.scanning(scan)
        if segments := segment_loops(nest.body):
            return self.by_segment(max(segments, key=lambda fold: fold.size))
        if len(pieces := pieces_of(nest)) > 1:
            return replace(self.row_by_row(), inner=tuple(pieces))
        return self.in_blocks() or self.row_by_row()

    @property
    def _row(self) -> Loop:
        return self.nest.loops[-1] if self.nest.loops else Loop(0, 1)

    @property
    def _width(self) -> int:
        return width_for(self.machine, self._row, self.nest.body)

    def row_by_row(self, inside: Loop | None = None) -> Schedule:
        """The schedule that suits any gather. The loop `inside` is left to each thread."""
        row, outer = self._row, tuple(x for x in self.nest.loops[:-1] if x != inside)
        rows = likely_length(product(extents(outer)))
        are_many = outer and isinstance(row.extent, int) and rows >= min(row.extent, _MANY_ROWS)
        parallel = outer if are_many else (*outer, counting(row, self._width))
        return Schedule(parallel, self.is_threaded, row, self._width)

    def scanning(self, scan: Scan) -> Schedule:
        if scan.loop != self._row:
            return replace(self.row_by_row(inside=scan.loop), inner=scan)
        may_reorder = all(fold.combiner.may_reorder for fold in scan.folds)
        width = fitted(self.machine, self._row) if may_reorder else 1
        rows = self.nest.loops[:-1] or (Loop.named("once", 1),)
        return Schedule(rows, self.is_threaded, self._row, width, scan)

    def by_segment(self, fold: Fold) -> Schedule:
        """A row's totals stay in registers while its segment is read, so that is read once."""
        bounding = frozenset().union(*(bound.free_loops for bound in fold.bounds))
        width = 1 if self._row in bounding else self._width_of_totals(fold)
        outer, vectors = self.nest.loops[:-1], counting(self._row, width)
        parallel = outer if outer and vectors.extent == 1 else (*outer, vectors)
        segments = Segments(fold, is_balanced=self.is_threaded and bounding == {parallel[0]})
        return Schedule(parallel, self.is_threaded, self._row, width, segments)

    def _width_of_totals(self, fold: Fold) -> int:
        """Long segments are cut into more columns, which several threads can take."""
        machine, row = self.machine, self._row
        if not isinstance(row.extent, int):
            return fitted(machine, row, 4)
        if likely_steps(fold) >= _LONG_SEGMENT:
            return fitted(machine, row, 2)
        # LLVM makes poor code for a width that is no power of two.
        needed = -(-row.extent // machine.lanes)
        counts = [count for count in (8, 4, 2, 1) if count <= most_totals(machine, fold)]
        vectors = min(counts, key=lambda count: -(-needed // count) * (count + _PASS))
        return vectors * machine.lanes if vectors > 1 else fitted(machine, row)

    def in_blocks(self) -> Schedule | None:
        """A few rows at once, if the rows are not contiguous in what they read."""
        nest = self.nest
        if blocking := blocking_of(nest):
            height = width_for(self.machine, blocking.row, nest.body)
        elif (height := self._rows_sharing_indices()) > 1:
            blocking = Blocking(nest.loops[-2], ())
        else:
            return None
        outer = (counting(x, height) if x == blocking.row else x for x in nest.loops[:-1])
        parallel = (*outer, counting(self._row, self._width))
        return Schedule(parallel, self.is_threaded, self._row, self._width, Block(blocking, height))

    def _rows_sharing_indices(self) -> int:
        """How many of the last rows to take at once, if they read by the same pattern.

        The pattern may jump about, so all that these rows read has to fit into the cache.
        """
        nest, machine = self.nest, self.machine
        if len(nest.loops) < 2 or nest.body.height:
            return 1
        (*_, row, column), width, longest = nest.loops, self._width, 0
        for read in (each for each in nest.reads if not is_regular(each, column, width)):
            shared, varying = split_along(read.offset, column)
            if lane_stride(varying, column, width) is not None or row in loops_in(varying):
                return 1
            if not may_fit_a_window(read, column, width, machine):
                return 1
            steps = (abs(estimate(stride)) for stride in linear_form(shared)[0].values())
            longest = max(longest, min(steps, default=1) * Element(read.dtype).size)
        return min(machine.batch // longest, _MOST_BLOCKED_ROWS) if longest else 1

    def in_tiles(self, plan: Plan) -> Schedule:
        """Three loops of its own count blocks of rows, panels of columns, and a block's tiles."""
        each, machine, operands = plan.product, self.machine, Operands[plan.form.name]
        rows = each.rows_per_matrix
        can_pair = plan.form is Form.PACKED or likely_length(rows) > _FEWEST_PAIRED
        row_bytes = likely_length(each.depth) * Element(each.total.dtype).size
        if paired := in_pairs(each) if can_pair else None:
            operands = Operands.PAIRED
        if operands is Operands.DOT:
            tile = Tile.of_dots(machine, rows)
        else:
            tile = Tile.of(machine, each.total.dtype, rows, each.column.extent)
        most = max(machine.cache // (row_bytes * tile.rows), _FEWEST_TILES)
        tiles = parts(each.row_count, tile.rows)
        block = Loop.named("block", parts(tiles, most))
        panel = Loop.named("panel", parts(each.column.extent, tile.columns))
        step = Loop.named("tile", parts(tiles, maximum(block.extent, 1)))
        colliding = (block, step) if colliding_loops(as_scatter(self.nest)) else ()
        around = (*each.panels, panel, block) if colliding else (block, *each.panels, panel)
        parallel = (*each.batches, *around, step)
        tiling = Tiling(each, operands, tile, most, paired)
        return Schedule(parallel, self.is_threaded, each.column, tile.columns, tiling, colliding)
