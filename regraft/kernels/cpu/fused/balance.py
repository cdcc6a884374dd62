"""Sharing out segments of unequal lengths, so that each thread gets as many of their items."""

from collections.abc import Sequence

from tvm import tirx

from regraft.indexing.integers.algebra import Loop
from regraft.indexing.scalars import Fold
from regraft.kernels.bodies import Evaluator
from regraft.kernels.code import Expr, int64
from regraft.kernels.cpu.loops import Span, Worker, choice, count_of, quotient

# Starting a segment and storing its result take about as long as this many items.
_ITEMS_PER_START = 2


def balanced_share(at: Evaluator, fold: Fold, loops: Sequence[Loop], worker: Worker) -> Span:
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
