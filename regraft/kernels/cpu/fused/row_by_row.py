"""The strategy that suits any gather with a body: each row of the result in vectors."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from regraft.indexing.access import extents
from regraft.indexing.folds import likely_steps
from regraft.indexing.integers.algebra import Loop, product
from regraft.indexing.integers.arithmetic import divide
from regraft.indexing.nests import likely_length
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import Fold
from regraft.kernels.cpu.fused.balance import balanced_share
from regraft.kernels.cpu.fused.tiling import evenly
from regraft.kernels.cpu.fused.vectors import Vectors
from regraft.kernels.cpu.loops import Span, Worker, count_of, runs, workers

# Threads share out whole rows if there are this many, and otherwise single vectors.
_MANY_ROWS = 256
_LONG_SEGMENT = 4096


@dataclass(frozen=True)
class RowByRow:
    """What a row's elements share, such as the mean in a norm, is computed once, before them."""

    gather: Gather
    start: Vectors
    is_threaded: bool

    cuts_rows: ClassVar[bool] = True
    """Whether two threads may share a row."""

    def __str__(self) -> str:
        sharing = "threads take ranges" if self.is_threaded else "on one thread"
        return f"rows of {self.row.extent} in vectors of {self.width}, {sharing}"

    @cached_property
    def row(self) -> Loop:
        return self.gather.loops[-1] if self.gather.loops else Loop(0, 1)

    @cached_property
    def outer(self) -> tuple[Loop, ...]:
        return self.gather.loops[:-1]

    @cached_property
    def width(self) -> int:
        return self.start.width_for(self.row, self.gather.body)

    @cached_property
    def shared_loops(self) -> tuple[Loop, ...]:
        """The loops whose iterations the threads share out."""
        row, rows = self.row, likely_length(product(extents(self.outer)))
        are_many = isinstance(row.extent, int) and rows >= min(row.extent, _MANY_ROWS)
        if not self.cuts_rows or (self.outer and are_many):
            return self.outer or (Loop.named("once", 1),)
        return (*self.outer, self.vectors)

    @cached_property
    def vectors(self) -> Loop:
        return replace(self.row, extent=divide(self.row.extent + self.width - 1, self.width)[0])

    def share_of(self, worker: Worker) -> Span:
        return worker.share(count_of(self.start.scope, self.shared_loops))

    def emit(self) -> None:
        code, scope, loops = self.start.code, self.start.scope, self.shared_loops
        whole = Span.below(scope.value(self.row.extent))
        with workers(code, self.is_threaded) as worker:
            share = None if worker.is_alone else self.share_of(worker).named(code, "share")
            with runs(code, scope, loops, share) as (at, steps):
                if loops[-1] != self.vectors:
                    with steps.each(code, "row") as step:
                        self.emit_row(self.start.at(at.given({loops[-1]: step})), whole)
                    return
                span = Span(steps.begin * self.width, steps.end * self.width).within(whole)
                for _ in code.provided(span.begin < span.end):
                    self.emit_row(self.start.at(at), span.named(code, "span"))

    def emit_row(self, at: Vectors, span: Span) -> None:
        at.hoist(self.gather.body, [self.row])
        for vector in at.each_vector(self.row, span, self.width):
            vector.store_results(self.gather)


@dataclass(frozen=True)
class BySegment(RowByRow):
    """A row's totals stay in registers while its segment is read, so each item is read once."""

    fold: Fold

    def __str__(self) -> str:
        balance = " of equal work" if self.is_threaded and self._can_balance else ""
        return f"segments into {super().__str__()}{balance}"

    @cached_property
    def _bounding_loops(self) -> frozenset[Loop]:
        return frozenset().union(*(bound.free_loops for bound in self.fold.bounds))

    @cached_property
    def _can_balance(self) -> bool:
        return self._bounding_loops == {self.shared_loops[0]}

    @cached_property
    def width(self) -> int:
        """Long segments are cut into more columns, which several threads can take."""
        machine, extent = self.start.machine, self.row.extent
        if self.row in self._bounding_loops:
            return 1
        if likely_steps(self.fold) >= _LONG_SEGMENT or not isinstance(extent, int):
            return self.start.fitted(self.row, 2 if isinstance(extent, int) else 4)
        vectors = evenly(-(-extent // machine.lanes), machine.registers // 4)
        return vectors * machine.lanes if vectors > 1 else self.start.fitted(self.row)

    @cached_property
    def shared_loops(self) -> tuple[Loop, ...]:
        is_one_vector = self.outer and self.vectors.extent == 1
        return self.outer if is_one_vector else (*self.outer, self.vectors)

    def share_of(self, worker: Worker) -> Span:
        if not self._can_balance:
            return super().share_of(worker)
        return balanced_share(self.start, self.fold, self.shared_loops, worker)
