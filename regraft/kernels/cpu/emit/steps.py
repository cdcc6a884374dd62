"""The steps of a scatter or of a plain gather, in order. Each finds a row, and writes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.access import Coordinate
from regraft.indexing.integers.algebra import atoms, loops_in
from regraft.indexing.operations import Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Expr
from regraft.kernels.cpu.emit.lines import NEVER, Lines
from regraft.kernels.cpu.emit.shares import Share, owned_steps
from regraft.kernels.cpu.evaluation.look_ahead import prefetcher, steps_ahead
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, count_of, nest
from regraft.kernels.cpu.schedules.schedule import Schedule, Steps
from regraft.kernels.cpu.support import streaming
from regraft.kernels.elements import Element

Later = Callable[[Expr], Expr]
"""The step that this thread will take so many steps from now, or its last one."""


@dataclass(frozen=True)
class Stepper:
    write: Scatter
    schedule: Schedule
    steps: Steps
    start: Vectors
    share: Share

    @contextmanager
    def on_a_thread(self) -> Iterator[Callable[[Scope, Span], None]]:
        code, scope, machine = self.start.code, self.start.scope, self.start.machine
        size, streams = Element(self.write.dtype).size, NEVER
        if self.steps.may_stream:
            total, row = (
                scope.value(n * size) for n in (self.write.iterations, self.schedule.vector.extent)
            )
            streams = code.let("streams", tirx.all(machine.streams(total), machine.is_lined(row)))
        moved = self.share.columns.length * count_of(scope, self.steps.bands) * size
        distance = steps_ahead(code, moved, machine)
        with streaming(code, streams):
            yield lambda outer, run: self._emit_run(outer, run, distance, streams)

    def _emit_run(self, outer: Scope, run: Span, distance: Expr, streams: Expr) -> None:
        code, last, row = self.start.code, self.schedule.parallel[-1], self.schedule.vector
        with self._each_step(outer, run) as (step, later):
            scope, ahead = self._at_step(outer, step), code.let("later", later(distance))
            watch = self.start.watch
            watching = watch.unless_faulty(code, scope) if watch else nullcontext()
            with watching, nest(code, scope, self.steps.bands) as at:
                future = outer.given({last: ahead} | {x: at.value(x) for x in self.steps.bands})
                prefetch = prefetcher(code, future, self.steps.prefetched, row)
                for _ in code.provided(at.is_valid(self.write.target)):
                    self._lines(at, prefetch).emit(self.share.columns, streams)

    def _lines(self, scope: Scope, prefetch: Callable[[Expr], None]) -> Lines:
        write, row = self.write, self.schedule.vector
        at = replace(self.start.at(scope), looks_ahead=0)
        if not write.is_move:
            at.hoist(write.body, [row])
        unguarded = replace(write, target=replace(write.target, guards=()))
        return Lines(unguarded, row, self.schedule.width, at, prefetch)

    @contextmanager
    def _each_step(self, scope: Scope, run: Span) -> Iterator[tuple[Expr, Later]]:
        code, owner = self.start.code, self.share.owner
        if owner is None:
            with run.each(code, "step") as step:
                yield step, lambda distance: tirx.min(step + distance, run.end - 1)
            return
        at = self.start.at(scope)
        with (
            owned_steps(self.write, self.schedule, at, run, owner) as (queue, count),
            code.loop("place", count) as place,
        ):
            step = code.let("step", queue[place])
            yield step, lambda distance: queue[tirx.min(place + distance, count - 1)]

    def _at_step(self, outer: Scope, step: Expr) -> Scope:
        """The scope of `step`, with each of its coordinates computed once."""
        code, loops = self.start.code, self.schedule.parallel
        scope, found = outer.given({loops[-1]: step}), dict.fromkeys(atoms(*self.write.indices))
        coordinates = [x for x in found if isinstance(x, Coordinate) and loops_in(x) <= {*loops}]
        return scope.given({each: code.let("position", scope.value(each)) for each in coordinates})
