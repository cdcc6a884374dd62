"""Scans: each row of the result in turn, with the state of the folds carried along in registers."""

from dataclasses import dataclass
from functools import cached_property

from regraft.indexing.folds import Scan
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.scalars import Fold
from regraft.kernels.bodies import State
from regraft.kernels.code import Expr
from regraft.kernels.cpu.fused.row_by_row import RowByRow
from regraft.kernels.cpu.fused.vectors import Vectors, shuffled
from regraft.kernels.cpu.loops import Span
from regraft.kernels.elements import splat


@dataclass(frozen=True)
class ScanDownColumns(RowByRow):
    """The scan runs across the rows, so each lane of a vector has a state of its own."""

    scan: Scan

    def __str__(self) -> str:
        return f"scan down the columns of {super().__str__()}"

    @cached_property
    def outer(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.gather.loops[:-1] if loop != self.scan.loop)

    def emit_row(self, at: Vectors, span: Span) -> None:
        loop = self.scan.loop
        for vector in at.each_vector(self.row, span, self.width):
            states = [State.of(vector, fold, self.width) for fold in self.scan.folds]
            with at.code.loop("step", at.scope.value(loop.extent)) as counter:
                step = vector.given({loop: counter})
                step.advance(self.scan, states)
                step.store_results(self.gather)


@dataclass(frozen=True)
class ScanAlongRows(RowByRow):
    """Each vector of items is scanned within itself, and then combined with the state before it."""

    scan: Scan

    cuts_rows = False

    def __str__(self) -> str:
        return f"scan along {super().__str__()}"

    @cached_property
    def width(self) -> int:
        may_reorder = all(fold.combiner.may_reorder for fold in self.scan.folds)
        return self.start.fitted(self.row) if may_reorder else 1

    def emit_row(self, at: Vectors, span: Span) -> None:
        at.hoist(self.gather.body, [self.row])
        states = [State.of(at, fold) for fold in self.scan.folds]
        for vector in at.each_vector(self.row, span, self.width):
            for fold, state in zip(self.scan.folds, states, strict=True):
                values = vector.combined(fold, state.get(), self._prefixes(vector, fold))
                state.set([shuffled([each], [self.width - 1]) for each in values])
                vector.known.update(zip(fold.fields, values, strict=True))
            vector.store_results(self.gather)

    def _prefixes(self, at: Vectors, fold: Fold) -> list[Expr]:
        """In each lane, the items up to that lane, combined. The distance doubles at each step."""
        width = self.width
        values = [splat(at.value(item), width) for item in self.scan.items_of(fold)]
        for distance in (2**level for level in range(width.bit_length() - 1)):
            lanes = range(width - distance, 2 * width - distance)
            pairs = zip(fold.initial, values, strict=True)
            earlier = [shuffled([splat(at.value(x), width), own], lanes) for x, own in pairs]
            values = at.combined(fold, earlier, values)
        return values
