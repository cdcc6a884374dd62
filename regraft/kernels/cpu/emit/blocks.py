"""A gather whose rows are not contiguous in what it reads: a few rows at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.integers.algebra import Loop
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.operations import Operation, as_scatter
from regraft.indexing.scalars import Scalar
from regraft.kernels.code import Buffer, Expr, int64
from regraft.kernels.cpu.evaluation.look_ahead import prefetch_run
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span
from regraft.kernels.cpu.schedules.schedule import Block, counting
from regraft.kernels.elements import Element, splat


@dataclass(frozen=True)
class Strips:
    """Each vector of columns is computed for a block of rows before the next.

    The rows share the work on their indices. What lies side by side in memory down the rows is
    computed in vectors that way, and transposed in registers.
    """

    nest: Operation
    block: Block
    width: int

    @property
    def _column(self) -> Loop:
        return self.nest.loops[-1]

    def emit(self, at: Vectors, columns: Span) -> None:
        """These `columns` of the block of rows that `at` is at."""
        code, row, height = at.code, self.block.blocking.row, self.block.height
        first = at.scope.value(counting(row, height)) * height
        rows = Span(first, tirx.min(first + height, at.scope.value(row.extent))).named(code, "rows")
        target = as_scatter(self.nest).target
        for vector in at.each_vector(self._column, columns, self.width):
            tiles = {
                node: self._tile(vector, rows, node) for node in self.block.blocking.transposed
            }
            with code.loop("row", self._count(rows)) as number:
                inner = vector.given({row: rows.begin + number})
                for node, tile in tiles.items():
                    stored = inner.arithmetic.keep(_vector_in(tile, number, self.width))
                    inner.known[node] = inner.arithmetic.loaded(stored, node.dtype)
                inner.store_results(self.nest)
                if not tiles:  # The hardware does not foresee writes down a column.
                    later = target.at_iteration({row: row + self.block.height}).offset
                    prefetch_run(code, inner.scope, target.tensor, later, self.width)

    def _count(self, rows: Span) -> Expr:
        is_whole = divide(self.block.blocking.row.extent, self.block.height)[1] == 0
        return int64(self.block.height) if is_whole else rows.length

    def _tile(self, at: Vectors, rows: Span, node: Scalar) -> Buffer:
        """The values of `node` in this block, row by row."""
        assert at.lanes is not None
        code, height, width, count = at.code, self.block.height, self.width, self._count(rows)
        tile = code.local("tile", Element(node.dtype).storage, height * width)
        first = at.scope.value(self._column)
        existing = None if isinstance(count, tirx.IntImm) else count
        with code.loop("column", width if at.lanes.count is None else at.lanes.count) as number:
            column = at.along(self._column, first + number, 1)
            down = column.along(self.block.blocking.row, rows.begin, height, existing)
            code.store(tile, _lanes(number, height), splat(down.stored(node), height))
        columns = [at.arithmetic.keep(_vector_in(tile, int64(n), height)) for n in range(width)]
        for _ in range(width.bit_length() - 1):
            columns = list(map(at.arithmetic.keep, _interleaved(columns, height)))
        for number, values in enumerate(columns):
            code.store(tile, _lanes(int64(number), height), values)
        return tile


def _lanes(number: Expr, length: int) -> Expr:
    return tirx.Ramp(number * length, int64(1), length)


def _vector_in(tile: Buffer, number: Expr, length: int) -> Expr:
    return tirx.BufferLoad(tile, [_lanes(number, length)])


def _interleaved(vectors: Sequence[Expr], length: int) -> Iterator[Expr]:
    """A perfect shuffle of all the lanes. With 2**n vectors, n of these transpose them."""
    order = [tirx.const(at // 2 + at % 2 * length, "int32") for at in range(2 * length)]
    for pair in zip(vectors, vectors[len(vectors) // 2 :], strict=False):
        yield from (tirx.Shuffle(pair, lanes) for lanes in (order[:length], order[length:]))
