"""Scans: a part of one row of the result, with the state of the folds carried in registers."""

from regraft.indexing.analysis.folds import Scan
from regraft.indexing.operations import Operation
from regraft.indexing.scalars import Fold
from regraft.kernels.bodies import State
from regraft.kernels.code import Expr
from regraft.kernels.cpu.evaluation.vectors import Vectors, shuffled
from regraft.kernels.cpu.loops import Span
from regraft.kernels.elements import splat


def down_columns(nest: Operation, scan: Scan, at: Vectors, span: Span, width: int) -> None:
    """The scan runs across the rows, so each lane of a vector has a state of its own."""
    for vector in at.each_vector(nest.loops[-1], span, width):
        states = [State.of(vector, fold, width) for fold in scan.folds]
        with at.code.loop("step", at.scope.value(scan.loop.extent)) as counter:
            step = vector.given({scan.loop: counter})
            step.advance(scan, states)
            step.store_results(nest)


def along_row(nest: Operation, scan: Scan, at: Vectors, span: Span, width: int) -> None:
    """Each vector of items is scanned within itself, and then combined with the state before it."""
    at.hoist(nest.body, [scan.loop])
    states = [State.of(at, fold) for fold in scan.folds]
    for vector in at.each_vector(scan.loop, span, width):
        for fold, state in zip(scan.folds, states, strict=True):
            values = vector.combined(fold, state.get(), _prefixes(vector, scan, fold, width))
            state.set([shuffled([each], [width - 1]) for each in values])
            vector.ended(fold, values)
        vector.store_results(nest)


def _prefixes(at: Vectors, scan: Scan, fold: Fold, width: int) -> list[Expr]:
    """In each lane, the items up to that lane, combined. The distance doubles at each step."""
    values = [splat(at.value(item), width) for item in scan.items_of(fold)]
    for distance in (2**level for level in range(width.bit_length() - 1)):
        lanes = range(width - distance, 2 * width - distance)
        pairs = zip(fold.initial, values, strict=True)
        earlier = [shuffled([splat(at.value(x), width), own], lanes) for x, own in pairs]
        values = at.combined(fold, earlier, values)
    return values
