"""The strategy for a gather whose rows are not contiguous in what it reads: a few rows at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from regraft.indexing.fusion.blocks import Blocking, blocking_of
from regraft.indexing.fusion.lanes import is_regular, lane_stride
from regraft.indexing.fusion.unpacking import split_along
from regraft.indexing.integers.algebra import Loop, linear_form, loops_in
from regraft.indexing.integers.arithmetic import divide
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, as_scatter
from regraft.indexing.scalars import Scalar
from regraft.kernels.code import Buffer, Expr, int64
from regraft.kernels.cpu.fused.look_ahead import prefetch_run
from regraft.kernels.cpu.fused.vectors import Vectors
from regraft.kernels.cpu.fused.windows import may_fit_a_window
from regraft.kernels.cpu.loops import Span, count_of, runs, workers
from regraft.kernels.elements import Element, splat

_MOST_ROWS = 16


@dataclass(frozen=True)
class Blocks:
    """Each vector of columns is computed for a block of rows before the next.

    The rows share the work on their indices. What lies side by side in memory down the rows is
    computed in vectors that way, and transposed in registers.
    """

    gather: Gather
    blocking: Blocking
    height: int
    start: Vectors
    is_threaded: bool

    @staticmethod
    def of(gather: Gather, start: Vectors, is_threaded: bool) -> "Blocks | None":
        if blocking := blocking_of(gather):
            height = start.width_for(blocking.row, gather.body)
        elif (height := _rows_sharing_indices(gather, start)) > 1:
            blocking = Blocking(gather.loops[-2], ())
        return blocking and Blocks(gather, blocking, height, start, is_threaded)

    def __str__(self) -> str:
        sharing = "threads take ranges" if self.is_threaded else "on one thread"
        how = "transposed in registers" if self.blocking.transposed else "that share their indices"
        return f"blocks of {self.height} x {self._width} {how}, {sharing}"

    @property
    def _column(self) -> Loop:
        return self.gather.loops[-1]

    @cached_property
    def _width(self) -> int:
        return self.start.width_for(self._column, self.gather.body)

    def emit(self) -> None:
        code, scope, row, column = (
            self.start.code,
            self.start.scope,
            self.blocking.row,
            self._column,
        )
        block = Loop(row.position, divide(row.extent + self.height - 1, self.height)[0])
        vectors = Loop(column.position, divide(column.extent + self._width - 1, self._width)[0])
        loops = [*(block if each == row else each for each in self.gather.loops[:-1]), vectors]
        with workers(code, self.is_threaded) as worker:
            share = None if worker.is_alone else worker.share(count_of(scope, loops))
            with runs(code, scope, loops, share and share.named(code, "share")) as (at, steps):
                first = at.value(block) * self.height
                rows = Span(first, tirx.min(first + self.height, scope.value(row.extent)))
                columns = Span(steps.begin * self._width, steps.end * self._width)
                columns = columns.within(Span.below(scope.value(column.extent)))
                for _ in code.provided(columns.begin < columns.end):
                    self._emit_strip(self.start.at(at), rows.named(code, "rows"), columns)

    def _emit_strip(self, at: Vectors, rows: Span, columns: Span) -> None:
        code, row = at.code, self.blocking.row
        target = as_scatter(self.gather).target
        for vector in at.each_vector(self._column, columns.named(code, "columns"), self._width):
            tiles = {node: self._tile(vector, rows, node) for node in self.blocking.transposed}
            with code.loop("row", self._count(rows)) as number:
                inner = vector.given({row: rows.begin + number})
                for node, tile in tiles.items():
                    stored = inner.arithmetic.keep(_vector_in(tile, number, self._width))
                    inner.known[node] = inner.arithmetic.loaded(stored, node.dtype)
                inner.store_results(self.gather)
                if not tiles:  # The hardware does not foresee writes down a column.
                    later = target.at_iteration({row: row + self.height}).offset
                    prefetch_run(code, inner.scope, target.tensor, later, self._width)

    def _count(self, rows: Span) -> Expr:
        is_whole = divide(self.blocking.row.extent, self.height)[1] == 0
        return int64(self.height) if is_whole else rows.length

    def _tile(self, at: Vectors, rows: Span, node: Scalar) -> Buffer:
        """The values of `node` in this block, row by row."""
        assert at.lanes is not None
        code, height, width, count = at.code, self.height, self._width, self._count(rows)
        tile = code.local("tile", Element(node.dtype).storage, height * width)
        first = at.scope.value(self._column)
        existing = None if isinstance(count, tirx.IntImm) else count
        with code.loop("column", width if at.lanes.count is None else at.lanes.count) as number:
            column = at.along(self._column, first + number, 1)
            down = column.along(self.blocking.row, rows.begin, height, existing)
            code.store(tile, _lanes(number, height), splat(down.stored(node), height))
        columns = [at.arithmetic.keep(_vector_in(tile, int64(n), height)) for n in range(width)]
        for _ in range(width.bit_length() - 1):
            columns = list(map(at.arithmetic.keep, _interleaved(columns, height)))
        for number, values in enumerate(columns):
            code.store(tile, _lanes(int64(number), height), values)
        return tile


def _rows_sharing_indices(gather: Gather, start: Vectors) -> int:
    """How many of the last rows to take at once, if they read by the same pattern.

    The pattern may jump about, so all that these rows read has to fit into the cache.
    """
    if len(gather.loops) < 2 or gather.body.height:
        return 1
    (*_, row, column), machine = gather.loops, start.machine
    width, longest = start.width_for(column, gather.body), 0
    for read in (each for each in gather.reads if not is_regular(each, column, width)):
        shared, varying = split_along(read.offset, column)
        if lane_stride(varying, column, width) is not None or row in loops_in(varying):
            return 1
        if not may_fit_a_window(read, column, width, machine):
            return 1
        steps = (abs(estimate(stride)) for stride in linear_form(shared)[0].values())
        longest = max(longest, min(steps, default=1) * Element(read.dtype).size)
    return min(machine.batch // longest, _MOST_ROWS) if longest else 1


def _lanes(number: Expr, length: int) -> Expr:
    return tirx.Ramp(number * length, int64(1), length)


def _vector_in(tile: Buffer, number: Expr, length: int) -> Expr:
    return tirx.BufferLoad(tile, [_lanes(number, length)])


def _interleaved(vectors: Sequence[Expr], length: int) -> Iterator[Expr]:
    """A perfect shuffle of all the lanes. With 2**n vectors, n of these transpose them."""
    order = [tirx.const(at // 2 + at % 2 * length, "int32") for at in range(2 * length)]
    for pair in zip(vectors, vectors[len(vectors) // 2 :], strict=False):
        yield from (tirx.Shuffle(pair, lanes) for lanes in (order[:length], order[length:]))
