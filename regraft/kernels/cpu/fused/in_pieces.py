"""The strategy for a gather whose rows have seams: each piece of a row in a loop of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.fusion.pieces import Piece
from regraft.indexing.operations import stores_of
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
        code, scope = at.code, at.scope
        at.hoist(self.gather.body, [self.row])
        for start, loop, body in self.pieces:
            width, stores = at.width_for(loop, body), stores_of(replace(self.gather, body=body))
            edges = (tirx.max(edge - scope.value(start), 0) for edge in (span.begin, span.end))
            own = Span(*(blocks(edge, width) * width for edge in edges))
            own = own.within(Span.below(scope.value(loop.extent))).named(code, "piece")
            for _ in code.provided(own.begin < own.end):
                for vector in at.each_vector(loop, own, width):
                    for target, value in stores:
                        moved = target.at_iteration({self.row: start + loop})
                        vector.write(moved, vector.stored(value))
