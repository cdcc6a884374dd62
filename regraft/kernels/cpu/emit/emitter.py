"""The code for a nest and its schedule.

Each thread takes its share of the parallel loops, as runs of the last of them. The schedule's
`inner` says what becomes of a run.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from regraft.indexing.analysis.folds import Scan
from regraft.indexing.operations import Operation, as_scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.cpu.emit import rows, scans
from regraft.kernels.cpu.emit.blocks import Strips
from regraft.kernels.cpu.emit.columns import ColumnWriter
from regraft.kernels.cpu.emit.copies import on_copies
from regraft.kernels.cpu.emit.products.grouped import GroupedTiles
from regraft.kernels.cpu.emit.products.tiles import Tiles
from regraft.kernels.cpu.emit.shares import Share, share_of
from regraft.kernels.cpu.emit.steps import Stepper
from regraft.kernels.cpu.emit.sweep import Sweeper
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, Worker, runs, workers
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.schedules.schedule import (
    Block,
    Columns,
    Schedule,
    Sharing,
    Steps,
    Sweep,
    Tiling,
    counting,
)


def emit(nest: Operation, schedule: Schedule, start: Vectors) -> None:
    # The first three sort the iterations, and only then know what there is to share out.
    match schedule.inner:
        case Sweep() as sweep:
            Sweeper(as_scatter(nest), schedule, sweep, start).emit()
        case Columns() as columns:
            ColumnWriter(as_scatter(nest), columns, start).emit()
        case Tiling() as tiling if tiling.product.selector is not None:
            GroupedTiles(tiling, start).emit(schedule)
        case Steps(sharing=Sharing.COPIES):
            with on_copies(as_scatter(nest), start) as (write, at, worker):
                _emit_share(write, schedule, at, worker)
        case _:
            with workers(start.code, schedule.is_threaded) as worker:
                _emit_share(nest, schedule, start, worker)


def _emit_share(nest: Operation, schedule: Schedule, start: Vectors, worker: Worker) -> None:
    code, share = start.code, share_of(nest, schedule, start, worker)
    with (
        _run_emitter(nest, schedule, start, share) as emit_run,
        _each_block(schedule, start) as block,
        runs(code, start.scope, schedule.parallel, share.iterations) as (at, run),
    ):
        emit_run(at, run.within(block).named(code, "run") if block else run)


def _run_emitter(
    nest: Operation, schedule: Schedule, start: Vectors, share: Share
) -> AbstractContextManager[Callable[[Scope, Span], None]]:
    """The function that emits a run, within what a thread sets up for all of its runs."""
    match schedule.inner:
        case Tiling() as tiling:
            return Tiles(tiling, start).on_a_thread(schedule)
        case Steps() as steps:
            return Stepper(as_scatter(nest), schedule, steps, start, share).on_a_thread()
    return nullcontext(partial(_emit_rows, nest, schedule, start))


def _each_block(schedule: Schedule, start: Vectors) -> AbstractContextManager[Span | None]:
    """Parts of the last parallel loop, each of which is finished for all the other loops."""
    if not (isinstance(schedule.inner, Steps) and schedule.inner.is_blocked):
        return nullcontext()
    whole = Span.below(start.scope.value(schedule.parallel[-1].extent))
    return whole.in_blocks(start.code, "block", max(start.machine.batch // LINE, 1))


def _emit_rows(nest: Operation, schedule: Schedule, start: Vectors, at: Scope, run: Span) -> None:
    for row, span in _spans(schedule, start.at(at), run):
        match schedule.inner:
            case Block() as block:
                Strips(nest, block, schedule.width).emit(row, span)
            case Scan() as scan if scan.loop == schedule.vector:
                scans.along_row(nest, scan, row, span, schedule.width)
            case Scan() as scan:
                scans.down_columns(nest, scan, row, span, schedule.width)
            case tuple(pieces):
                rows.in_pieces(nest, pieces, row, span)
            case _:
                rows.in_vectors(nest, schedule.vector, row, span, schedule.width)


def _spans(schedule: Schedule, at: Vectors, run: Span) -> Iterator[tuple[Vectors, Span]]:
    """A run as parts of rows: one, if its steps are vectors, and otherwise a whole row for each."""
    code, last, width = at.code, schedule.parallel[-1], schedule.width
    whole = Span.below(at.scope.value(schedule.vector.extent))
    if last == counting(schedule.vector, width):
        span = Span(run.begin * width, run.end * width).within(whole)
        for _ in code.provided(span.begin < span.end):
            yield at, span.named(code, "span")
    else:
        with run.each(code, "row") as step:
            yield at.given({last: step}), whole
