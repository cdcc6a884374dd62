"""The code for a gather and its schedule."""

from collections.abc import Iterator
from contextlib import nullcontext

from regraft.indexing.folds import Scan
from regraft.indexing.operations import Gather
from regraft.kernels.cpu.fused import rows, scans
from regraft.kernels.cpu.fused.balance import balanced_share
from regraft.kernels.cpu.fused.blocks import Strips
from regraft.kernels.cpu.fused.grouped import GroupedTiles
from regraft.kernels.cpu.fused.products import Tiles
from regraft.kernels.cpu.fused.vectors import Vectors
from regraft.kernels.cpu.loops import Span, Worker, count_of, runs, workers
from regraft.kernels.cpu.schedules.schedule import Block, Schedule, Segments, Tiling, counting


def emit(gather: Gather, schedule: Schedule, start: Vectors) -> None:
    """Each thread takes its share of the parallel loops, as runs of the last of them."""
    code, inner = start.code, schedule.inner
    if isinstance(inner, Tiling) and inner.product.selector is not None:
        GroupedTiles(inner, start).emit(schedule)  # Its loops are known only once it has grouped.
        return
    tiles = Tiles(inner, start) if isinstance(inner, Tiling) else None
    with (
        workers(code, schedule.is_threaded) as worker,
        tiles.sums.on_a_thread() if tiles else nullcontext(),
        runs(code, start.scope, schedule.parallel, _share(schedule, start, worker)) as (at, steps),
    ):
        if tiles is not None:
            tiles.emit_run(schedule, at, steps)
            return
        for row, span in _spans(schedule, start.at(at), steps):
            _emit_span(gather, schedule, row, span)


def _share(schedule: Schedule, start: Vectors, worker: Worker) -> Span | None:
    if worker.is_alone:
        return None
    if isinstance(schedule.inner, Segments) and schedule.inner.is_balanced:
        share = balanced_share(start, schedule.inner.fold, schedule.parallel, worker)
    else:
        share = worker.share(count_of(start.scope, schedule.parallel))
    return share.named(start.code, "share")


def _spans(schedule: Schedule, at: Vectors, steps: Span) -> Iterator[tuple[Vectors, Span]]:
    """A run as parts of rows: one, if its steps are vectors, and otherwise a whole row for each."""
    code, last, width = at.code, schedule.parallel[-1], schedule.width
    whole = Span.below(at.scope.value(schedule.vector.extent))
    if last == counting(schedule.vector, width):
        span = Span(steps.begin * width, steps.end * width).within(whole)
        for _ in code.provided(span.begin < span.end):
            yield at, span.named(code, "span")
    else:
        with steps.each(code, "row") as step:
            yield at.given({last: step}), whole


def _emit_span(gather: Gather, schedule: Schedule, at: Vectors, span: Span) -> None:
    match schedule.inner:
        case Block() as block:
            Strips(gather, block, schedule.width).emit(at, span)
        case Scan() as scan if scan.loop == schedule.vector:
            scans.along_row(gather, scan, at, span, schedule.width)
        case Scan() as scan:
            scans.down_columns(gather, scan, at, span, schedule.width)
        case tuple(pieces):
            rows.in_pieces(gather, pieces, at, span)
        case _:
            rows.in_vectors(gather, schedule.vector, at, span, schedule.width)
