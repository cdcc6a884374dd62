"""The strategy for a gather whose rows have seams: each piece of a row in a loop of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.fusion.pieces import Piece
from regraft.indexing.operations import as_scatter
from regraft.kernels.cpu.fused.row_by_row import RowByRow
from regraft.kernels.cpu.fused.vectors import Vectors
from regraft.kernels.cpu.loops import Span, blocks


@dataclass(frozen=True)
class InPieces(RowByRow):
    """A vector belongs to the thread in whose share it starts."""

    pieces: Sequence[Piece]

    def __str__(self) -> str:
        return f"{len(self.pieces)} pieces of {super().__str__()}"

    def emit_row(self, at: Vectors, span: Span) -> None:
        code, scope, target = at.code, at.scope, as_scatter(self.gather).target
        at.hoist(self.gather.body, [self.row])
        for start, loop, body in self.pieces:
            width, moved = at.width_for(loop, body), target.at_iteration({self.row: start + loop})
            edges = (tirx.max(edge - scope.value(start), 0) for edge in (span.begin, span.end))
            own = Span(*(blocks(edge, width) * width for edge in edges))
            own = own.within(Span.below(scope.value(loop.extent))).named(code, "piece")
            for _ in code.provided(own.begin < own.end):
                for vector in at.each_vector(loop, own, width):
                    vector.write(moved, vector.stored(body))
