"""Setting rows in a copy or a fill, in one pass that writes each element of the result once.

Each thread first notes which row, if any, lands last in each slot of its part of the result. It
then goes through that part in order, taking those rows from the source and the gaps from the base.
"""

from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.integers.algebra import product
from regraft.indexing.operations import Scatter
from regraft.kernels.code import Expr, int64
from regraft.kernels.cpu.emit.lines import Lines, Run, copying
from regraft.kernels.cpu.evaluation.look_ahead import prefetcher, steps_ahead
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, choice, count_of, nest, quotient, workers
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.schedules.schedule import Schedule, Sweep
from regraft.kernels.cpu.scratch import Array, Scratch, Variable
from regraft.kernels.cpu.support import streaming
from regraft.kernels.elements import Element

_EMPTY = -1
_NOTES_PER_STEP = 4
# Enough for each thread of the largest machine to have a few.
_SPARE_NOTES = 4096


@dataclass(frozen=True)
class Sweeper:
    write: Scatter
    schedule: Schedule
    sweep: Sweep
    start: Vectors

    def emit(self) -> None:
        code, scope = self.start.code, self.start.scope
        size = scope.value(product(self.write.shape))
        # With too few notes for all the slots, each thread reads the indices more than once.
        wanted = count_of(scope, self.schedule.parallel) * _NOTES_PER_STEP
        capacity = code.let("room", tirx.min(quotient(size, self._pitch), wanted) + _SPARE_NOTES)
        streams = code.let("streams", self.start.machine.streams(self._bytes(size)))
        with Scratch(code) as scratch:
            notes = scratch.array("notes", "int64", capacity)
            with workers(code) as worker, streaming(code, streams):
                mine = worker.share(capacity).named(code, "mine")
                part = worker.share(size, LINE).named(code, "part")
                ends = self._slot_of(part.begin), self._slot_of(part.end - 1) + 1
                touched = Span(*ends).named(code, "touched")
                with touched.in_blocks(code, "slots", mine.length - 1) as slots:
                    self._note_rows(noted := notes.after(mine.begin - slots.begin), slots)
                    covered = Span(self._start_of(slots.begin), self._start_of(slots.end))
                    self._write(noted, slots, covered.within(part).named(code, "out"), streams)

    @property
    def _pitch(self) -> Expr:
        return tirx.max(self.start.scope.value(self.sweep.pitch), int64(1))

    def _bytes(self, elements: Expr) -> Expr:
        return elements * Element(self.write.dtype).size

    def _slot_of(self, offset: Expr) -> Expr:
        return (offset - self.start.scope.value(self.sweep.origin)) // self._pitch

    def _start_of(self, slot: Expr) -> Expr:
        return self.start.scope.value(self.sweep.origin) + slot * self._pitch

    def _note_rows(self, notes: Array, slots: Span) -> None:
        """Note where in the source each slot's row is. A later step overwrites an earlier one.

        There is one more note than `slots`. It takes the steps that land elsewhere, which saves a
        branch that could not be predicted, and is then set so that the last gap gets closed.
        """
        code, write = self.start.code, self.write
        first = self.start.scope.given({self.schedule.vector: int64(0)})
        with slots.each(code, "slot") as slot:
            notes[slot] = _EMPTY
        for _ in code.provided(first.value(write.iterations) > 0):
            with nest(code, first, self.schedule.parallel) as scope:
                for _ in code.provided(scope.is_valid(write.target)):
                    slot = code.let("slot", scope.value(self.sweep.slot))
                    place = choice(slot < slots.begin, slots.end, tirx.min(slot, slots.end))
                    notes[place] = scope.value(write.source.offset)
        notes[slots.end] = 0

    def _write(self, notes: Array, slots: Span, out: Span, streams: Expr) -> None:
        """Write the elements `out`: for each row that was noted, the gap before it and the row."""
        code, length = self.start.code, self.start.scope.value(self.schedule.vector.extent)
        distance = steps_ahead(code, self._bytes(length), self.start.machine)
        done = Variable(code, "done", out.begin)
        with Span(slots.begin, slots.end + 1).each(code, "slot") as slot:
            note = code.let("note", notes[slot])
            with code.when(note != _EMPTY):
                start = code.let("start", self._start_of(slot))
                row = Span(*(_clamp(at, out) for at in (start, start + length))).named(code, "row")
                gap = Span(code.let("gap", done.value), row.begin)
                self._emit(self._from(Run.of_base(self.write, int64(0))), gap, streams)
                later = notes[tirx.min(slot + distance, slots.end)]
                own = self._from(self._row(note, start))
                ahead = self._from(self._row(choice(later == _EMPTY, note, later), start))
                prefetch = prefetcher(code, ahead.at.scope, ahead.write.reads, ahead.row)
                self._emit(replace(own, prefetch=prefetch), row, streams)
                done.value = row.end

    def _row(self, note: Expr, start: Expr) -> Run:
        """The source, counted like the result, for the row that lands at `start`."""
        is_repeated = self.schedule.vector not in self.write.source.free_loops
        return Run(self.write.source.tensor, note if is_repeated else note - start, is_repeated)

    def _from(self, source: Run) -> Lines:
        return copying(self.start, Run(self.write.target.tensor, int64(0)), source)

    def _emit(self, lines: Lines, span: Span, streams: Expr) -> None:
        lines.emit(span, tirx.all(streams, self.start.machine.is_lined(self._bytes(span.length))))


def _clamp(offset: Expr, span: Span) -> Expr:
    return tirx.min(tirx.max(offset, span.begin), span.end)
