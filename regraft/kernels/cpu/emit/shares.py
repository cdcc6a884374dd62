"""Sharing out a nest so that no element is written by two threads.

Each element then receives its updates in order, whatever the number of threads, and no atomic
operation is needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.integers.algebra import Loop
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.scalars import Fold
from regraft.kernels.bodies import Evaluator
from regraft.kernels.code import Buffer, Expr, int64
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, Worker, choice, count_of, quotient
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.schedules.schedule import Schedule, Segments, Sharing, Steps
from regraft.kernels.elements import Element

# With this many parts for each thread, it matters little that they do not divide evenly.
_PLENTY = 4
# Starting a segment and storing its result take about as long as this many items.
_ITEMS_PER_START = 2
_HASH_BITS = 16
# Multiples of the golden ratio spread any range of numbers evenly.
_GOLDEN = 40503


@dataclass(frozen=True)
class Share:
    """One thread's work: these `columns` of those rows among `iterations` that `owner` owns."""

    columns: Span
    iterations: Span | None = None
    owner: Worker | None = None


def share_of(nest: Operation, schedule: Schedule, at: Vectors, worker: Worker) -> Share:
    """Cuts very long rows, or else the iterations. Owners are for when neither has enough parts."""
    code, scope, inner, loops = at.code, at.scope, schedule.inner, schedule.parallel
    columns, owner = Span.below(scope.value(schedule.vector.extent)), None
    if worker.is_alone:
        return Share(columns)
    if isinstance(inner, Segments) and inner.is_balanced:
        return Share(columns, _balanced(at, inner.fold, loops, worker).named(code, "share"))
    # The iterations from the first loop that may collide have to stay together.
    cut = next((at for at, loop in enumerate(loops) if loop in schedule.colliding), len(loops))
    parts, together = count_of(scope, loops[:cut]), count_of(scope, loops[cut:])
    if isinstance(inner, Steps) and schedule.vector not in schedule.colliding:
        pages = columns.end * Element(nest.dtype).size // at.machine.page
        are_many = tirx.any(pages >= worker.count * _PLENTY, parts * together <= 1)
        by_columns, worker = worker.split(code, tirx.all(pages >= 2 * _PLENTY, are_many))
        columns = by_columns.share(columns.end, LINE).named(code, "columns")
    if isinstance(inner, Steps) and inner.sharing is Sharing.OWNERS:
        is_even = tirx.any(parts % worker.count == 0, parts >= worker.count * _PLENTY)
        worker, owner = worker.split(code, is_even)
    return Share(columns, worker.share(parts * together, together).named(code, "share"), owner)


def _balanced(at: Evaluator, fold: Fold, loops: Sequence[Loop], worker: Worker) -> Span:
    """A thread's iterations of `loops`, the first of which alone sets the bounds of `fold`.

    A bisection never goes back as its goal rises. So whatever the bounds are, the threads' shares
    follow each other with no gap and no overlap.
    """
    code, count = at.code, at.code.let("count", count_of(at.scope, loops))
    pieces = code.let("pieces", count_of(at.scope, loops[1:]))

    def work_before(number: Expr) -> Expr:
        segment = code.let("segment", quotient(number, pieces))
        begin, length = at.given({loops[0]: segment}).range_of(fold)
        done = begin * pieces + (number - segment * pieces) * length
        return code.let("work", done + number * _ITEMS_PER_START)

    first = work_before(int64(0))
    total = code.let("total", tirx.max(work_before(count - 1) - first, 0))
    ends = code.local("ends", "int64", 2)
    with code.loop("side", 2) as side:
        thread = code.let("thread", worker.number + side)
        goal = code.let("goal", first + quotient(total * thread, worker.count))
        bounds = code.local("bounds", "int64", 2)
        code.store(bounds, 0, choice(thread < worker.count, 0, count))
        code.store(bounds, 1, choice(thread > 0, count, 0))
        with code.repeat_while(bounds[0] < bounds[1]):
            middle = code.let("middle", (bounds[0] + bounds[1]) >> int64(1))
            with code.when(work_before(middle) < goal):
                code.store(bounds, 0, middle + 1)
            with code.otherwise():
                code.store(bounds, 1, middle)
        code.store(ends, side, bounds[0])
    return Span(ends[0], ends[1])


@contextmanager
def owned_steps(
    write: Scatter, schedule: Schedule, at: Vectors, steps: Span, owner: Worker
) -> Iterator[tuple[Buffer, Expr]]:
    """Batch by batch, a queue of the `steps` whose destination `owner` owns, and its length.

    A branch on ownership could not be predicted, so every step is stored and only some are kept.
    """
    code, size = at.code, max(at.machine.batch // 8, 1)
    queue, count = code.local("queue", "int64", size), code.local("count", "int64")
    first = at.scope.given((x, int64(0)) for x in write.loops if x not in schedule.parallel)
    per_page = max(at.machine.page // Element(write.dtype).size, 1)
    with steps.in_blocks(code, "batch", size) as batch:
        code.store(count, 0, int64(0))
        for owns_all in code.either(owner.count <= 1):
            with batch.each(code, "candidate") as step:
                start = first.given({schedule.parallel[-1]: step}).value(write.target.offset)
                is_mine = tirx.const(True) if owns_all else _is_owned(start, per_page, owner)
                kept = code.let("kept", count[0])
                code.store(queue, kept, step)
                code.store(count, 0, kept + is_mine.astype("int64"))
        yield queue, code.let("queued", count[0])


def _is_owned(start: Expr, per_page: int, owner: Worker) -> Expr:
    """Rows that share an element have the same `start`, since the row's loop never collides.

    Pages are dealt out by a hash, so that a few popular rows do not all fall to one thread.
    """
    page, mask = start >> int64(per_page.bit_length() - 1), int64(2**_HASH_BITS - 1)
    hashed = ((page & mask) * _GOLDEN) & mask
    return tirx.EQ((hashed * owner.count) >> int64(_HASH_BITS), owner.number)
