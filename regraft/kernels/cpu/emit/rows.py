"""A part of one row of a gather's result, in vectors.

What the row's elements share, such as the mean in a norm, is computed once, before them.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from regraft.indexing.fusion.pieces import Piece
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.operations import Operation, stores_of
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, blocks
from regraft.kernels.cpu.schedules.widths import width_for


def in_vectors(nest: Operation, row: Loop, at: Vectors, span: Span, width: int) -> None:
    at.hoist(nest.body, [row])
    for vector in at.each_vector(row, span, width):
        vector.store_results(nest)


def in_pieces(nest: Operation, pieces: Sequence[Piece], at: Vectors, span: Span) -> None:
    """Each piece has a loop of its own. A vector belongs to the thread in whose span it starts."""
    code, scope, row = at.code, at.scope, nest.loops[-1]
    at.hoist(nest.body, [row])
    for start, loop, body in pieces:
        width, stores = width_for(at.machine, loop, body), stores_of(replace(nest, body=body))
        edges = (tirx.max(edge - scope.value(start), 0) for edge in (span.begin, span.end))
        own = Span(*(blocks(edge, width) * width for edge in edges))
        own = own.within(Span.below(scope.value(loop.extent))).named(code, "piece")
        for _ in code.provided(own.begin < own.end):
            for vector in at.each_vector(loop, own, width):
                for target, value in stores:
                    vector.write(target.at_iteration({row: start + loop}), vector.stored(value))
