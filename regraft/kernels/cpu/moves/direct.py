"""The strategy that suits any description: start from the base, then take the steps in order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from regraft.indexing.access import Access, Coordinate
from regraft.indexing.integers.algebra import atoms, loops_in, stride_of
from regraft.kernels.addressing import Scope, any_of
from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.cpu.checks import FaultFlag
from regraft.kernels.cpu.fused.instructions import Instructions
from regraft.kernels.cpu.fused.vectors import Vectors
from regraft.kernels.cpu.loops import Span, Worker, count_of, nest, runs, workers
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.moves.job import Job
from regraft.kernels.cpu.moves.prefetching import row_ahead, steps_ahead, unforeseeable
from regraft.kernels.cpu.moves.rows import ComputedRow, Move, Row
from regraft.kernels.cpu.moves.sharing import Share, Sharing, owned_steps, share_of, sharing_for
from regraft.kernels.cpu.support import streaming

# A write is sparse if it touches less than one element in this many.
_SPARSE = 4

Later = Callable[[Expr], Expr]
"""The step that this thread will take so many steps from now, or its last one."""


@dataclass(frozen=True)
class Watch:
    """Guards that are checked along the way, which saves reading the indices twice."""

    guards: Sequence[Coordinate]
    flag: FaultFlag


@dataclass(frozen=True)
class Direct:
    """Unless the job `is_large`, this is one plain loop nest, which is also quick to compile."""

    job: Job
    is_large: bool
    watch: Watch | None = None

    def __str__(self) -> str:
        job = self.job
        start = ["copy" if job.scatter.copies_base else "fill"] if job.starts_from_base else []
        unit = "elements" if job.row.extent == 1 else f"rows of {job.width}"
        words = [", then ".join([*start, unit]), self._sharing.value]
        words += ["in blocks"] if self._transposes else []
        return ", ".join(words + (["prefetched"] if self._prefetched else []))

    def emit(self, code: Code) -> None:
        job = self.job
        if job.starts_from_base:
            self._start_from_base(code)
        for _ in code.provided(job.scope.value(job.scatter.iterations) > 0):
            with workers(code, self._sharing is not Sharing.NONE) as worker:
                self._work(code, worker)

    @cached_property
    def _sharing(self) -> Sharing:
        return sharing_for(self.job) if self.is_large else Sharing.NONE

    @cached_property
    def _transposes(self) -> bool:
        """Whether single elements are read from lines that an outer loop will come back for."""
        job, (*outer, inner) = self.job, self.job.steps
        if not self.is_large or job.row.extent != 1 or set(outer) & set(job.colliding):
            return False
        offset = job.scatter.reads[0].offset
        return inner in loops_in(offset) and any(stride_of(offset, loop) == 1 for loop in outer)

    @cached_property
    def _prefetched(self) -> list[Access]:
        return unforeseeable(self.job, self._sharing is Sharing.OWNERS) if self.is_large else []

    @cached_property
    def _streams(self) -> Expr:
        job, scatter = self.job, self.job.scatter
        if not self.is_large or scatter.reduction != "update" or job.stride(scatter.target) != 1:
            return tirx.const(False)
        is_long = job.suits_streaming(job.scope.value(job.row.extent))
        return tirx.all(job.machine.streams(job.bytes(scatter.iterations)), is_long)

    def _start_from_base(self, code: Code) -> None:
        job, size = self.job, self.job.scope.value(self.job.size)
        streams = tirx.const(False)
        if self.is_large:
            # What the steps are about to read again is better left in the cache.
            is_sparse = job.scope.value(_SPARSE * job.scatter.iterations) < size
            streams = tirx.all(job.machine.streams(job.bytes(job.size)), is_sparse)
        with workers(code, self.is_large) as worker, streaming(code, streams):
            part = worker.share(size, LINE).named(code, "part")
            move = Move(job.element, job.result.after(part.begin), job.base.after(part.begin))
            move.emit(code, part.length, streams)

    def _work(self, code: Code, worker: Worker) -> None:
        job = self.job
        share = share_of(code, job, self._sharing, worker)
        streams = code.let("streams", self._streams)
        distance = steps_ahead(code, job, share.columns.length * count_of(job.scope, job.bands))
        with streaming(code, streams), self._each_step(code, share) as (outer, step, later):
            scope, ahead_by = self._at_step(code, outer, step), code.let("later", later(distance))
            with self._watching(code, scope), nest(code, scope, job.bands) as at:
                bands = {loop: at.value(loop) for loop in job.bands}
                future = outer.given({job.steps[-1]: ahead_by} | bands)
                ahead = [row_ahead(code, job, future, access) for access in self._prefetched]
                self._move(code, at, share.columns, ahead, streams)

    @contextmanager
    def _each_step(self, code: Code, share: Share) -> Iterator[tuple[Scope, Expr, Later]]:
        job = self.job
        whole = Span.below(job.scope.value(job.steps[-1].extent))
        size = max(job.machine.batch // LINE, 1)
        blocked = whole.in_blocks(code, "block", size) if self._transposes else nullcontext()
        with blocked as block, runs(code, job.scope, job.steps, share.steps) as (scope, steps):
            steps = steps.within(block).named(code, "steps") if block else steps
            if share.owner is None:
                with steps.each(code, "step") as step:
                    yield scope, step, lambda distance: tirx.min(step + distance, steps.end - 1)
                return
            with (
                owned_steps(code, job, scope, steps, share.owner) as (queue, count),
                code.loop("place", count) as place,
            ):
                step = code.let("step", queue[place])
                yield scope, step, lambda distance: queue[tirx.min(place + distance, count - 1)]

    def _at_step(self, code: Code, outer: Scope, step: Expr) -> Scope:
        """The scope of `step`, with each of its coordinates computed once."""
        scope = outer.given({self.job.steps[-1]: step})
        found = dict.fromkeys(atoms(*self.job.scatter.indices))
        steps = set(self.job.steps)
        coordinates = [x for x in found if isinstance(x, Coordinate) and loops_in(x) <= steps]
        return scope.given({each: code.let("position", scope.value(each)) for each in coordinates})

    @contextmanager
    def _watching(self, code: Code, scope: Scope) -> Iterator[None]:
        if self.watch is None:
            yield
            return
        with code.when(any_of(map(scope.is_fault, self.watch.guards))):
            self.watch.flag.set(code)
        with code.otherwise():
            yield

    def _move(
        self, code: Code, scope: Scope, columns: Span, ahead: list[Row], streams: Expr
    ) -> None:
        job, scatter = self.job, self.job.scatter
        for _ in code.provided(scope.is_valid(scatter.target)):
            target = job.row_of(code, scope, replace(scatter.target, guards=()))
            source = self._source(code, scope)
            ahead = [each.after(columns.begin) for each in ahead]
            rows = target.after(columns.begin), source.after(columns.begin)
            Move(job.element, *rows, scatter.reduction, ahead).emit(code, columns.length, streams)

    def _source(self, code: Code, scope: Scope) -> Row | ComputedRow:
        job, body = self.job, self.job.scatter.body
        if job.scatter.is_move:
            return job.row_of(code, scope, job.scatter.source)
        at = Vectors(Instructions(code), scope, machine=job.machine)
        at.hoist(body, [job.row])
        return ComputedRow(at, body, job.row, int64(0))
