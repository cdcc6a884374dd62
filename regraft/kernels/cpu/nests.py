"""The kernel for a gather or a scatter: its checks, its base, and its loops.

If the best schedule depends on symbolic sizes, the kernel holds several and chooses when called.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.access import Access, extents, loops_over
from regraft.indexing.analysis.dependence import colliding_loops, shows_base
from regraft.indexing.fusion.cost import best_product, cost
from regraft.indexing.fusion.pieces import pieces_of
from regraft.indexing.integers.algebra import Loop, Symbol, loops_in, product, substitute
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, Operation, Scatter, as_scatter
from regraft.kernels.addressing import Signature, any_of
from regraft.kernels.bodies import computing_indices
from regraft.kernels.cpu import checks
from regraft.kernels.cpu.emit.copies import UPDATES_PER_COPIED
from regraft.kernels.cpu.emit.emitter import emit
from regraft.kernels.cpu.evaluation.instructions import Instructions
from regraft.kernels.cpu.evaluation.look_ahead import indexed_reads
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.schedules.choice import Scheduler
from regraft.kernels.cpu.schedules.moves import MoveScheduler
from regraft.kernels.cpu.schedules.one_pass import in_one_pass
from regraft.kernels.cpu.schedules.schedule import Columns, Schedule, Segments, Steps, Sweep
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import with_support, wrapping_sum
from regraft.kernels.settings import Kernel, Settings

# What a core copies in a cycle, from its cache.
_BYTES_PER_CYCLE = 16
_FEW_ROWS = 16
# A write is sparse if it touches less than one element in this many.
_SPARSE = 4


@dataclass(frozen=True)
class _Version:
    """One branch of a kernel. `condition` is the text by which `explain` introduces it."""

    nest: Operation
    schedule: Schedule
    is_large: bool
    condition: str


def build_nest(operation: Operation, settings: Settings, machine: Machine) -> Kernel:
    signature, code = Signature(operation, settings, any_alignment=True), StackCode()
    scope = replace(signature.scope, wrapping_sum=wrapping_sum)
    scope = computing_indices(scope, Instructions(code))
    start = Vectors(
        Instructions(code), scope, machine=machine, looks_ahead=indexed_reads(operation)
    )
    write = as_scatter(operation)
    raises = settings.bounds == "error" and bool(checks.strict_guards(write))
    checked = checks.once_checked(write) if raises else write
    has_base = not settings.in_place and shows_base(write)
    if _is_computed(nest := replace(operation, body=checked.body), machine):
        versions = _computing(nest, start)
    else:
        versions = _moving(MoveScheduler(checked, colliding_loops(write), machine), has_base, start)

    words: list[str] = []
    for version in versions:
        # A new result is thrown away after an error, so its steps may be checked as they go.
        watch = _checks(write, version.schedule, start, not settings.in_place) if raises else None
        words += [f"; {version.condition}: "] if words else []
        words += [_start_from_base(write, version, start)] if has_base else []
        is_one_pass = isinstance(version.schedule.inner, Sweep | Columns)
        for _ in code.provided(
            tirx.any(tirx.const(is_one_pass), scope.value(write.iterations) > 0)
        ):
            emit(version.nest, version.schedule, replace(start, watch=watch))
        if watch:
            checks.report(code, scope, write, watch.flag)
        words.append(str(version.schedule))
    return Kernel(signature.function(with_support(code.finish())), "".join(words))


def _is_large(nest: Operation, machine: Machine) -> bool:
    return cost(nest) * _BYTES_PER_CYCLE >= machine.worth_threads


def _is_computed(nest: Operation, machine: Machine) -> bool:
    """Whether `Scheduler` takes it: a product, a body, or a large join or transposition."""
    if not isinstance(nest, Gather):
        return not nest.is_move and best_product(nest) is not None
    if not nest.is_move:
        return True
    if not _is_large(nest, machine) or nest.dtype.startswith("float8"):
        return False
    return len(pieces_of(nest)) > 1 or Scheduler(nest, machine, True).in_blocks() is not None


def _computing(nest: Operation, start: Vectors) -> Iterator[_Version]:
    # A version for small symbolic sizes would double the compile time.
    is_large, value = _is_large(nest, start.machine) or bool(nest.symbols), start.scope.value
    few = _with_fewest_rows(nest)
    pairs = zip(nest.loops, few.loops, strict=True)
    differ = [value(old.extent) != value(new.extent) for old, new in pairs if old != new]
    for are_many in start.code.either(any_of(differ) if differ else tirx.const(True)):
        chosen = nest if are_many else few
        schedule = Scheduler(chosen, start.machine, is_large).best()
        yield _Version(chosen, schedule, is_large, "if each symbolic size of its rows is 1")


def _with_fewest_rows(nest: Operation) -> Operation:
    """A product as it is when a decoder takes one token. Tiles for many rows would be wasted."""
    new: dict[Loop, Loop] = {}
    for loop in plan.product.rows if (plan := best_product(nest)) else ():
        extent = substitute(loop.extent, lambda atom: 1 if isinstance(atom, Symbol) else None)
        if isinstance(extent, int) and extent > 0:
            new[loop] = Loop(loop.position, extent)
    if not new or estimate(product(extents(new.values()))) > _FEW_ROWS:
        return nest
    few = nest.reindexed([new.get(loop, loop) for loop in nest.loops], new)
    return few if isinstance(few, Gather) or best_product(few) else nest


def _moving(scheduler: MoveScheduler, has_base: bool, start: Vectors) -> Iterator[_Version]:
    code, value, machine, write = start.code, start.scope.value, start.machine, scheduler.write
    size = product(write.shape)
    for is_large in code.either(value(scheduler.work(size * has_base)) >= machine.worth_threads):
        if not is_large:
            yield _Version(write, scheduler.small(), False, "if small")
            continue
        one_pass = in_one_pass(write, scheduler.small(), machine) if has_base else None
        on_copies = None if one_pass else scheduler.on_copies()
        is_crowded = tirx.all(
            tirx.const(on_copies is not None),
            value(2 * UPDATES_PER_COPIED * size) <= value(write.iterations),
        )
        for has_copies in code.either(is_crowded):
            schedule = (on_copies if has_copies else one_pass) or scheduler.large()
            yield _Version(write, schedule, True, "if the result is large")


def _checks(
    write: Scatter, schedule: Schedule, start: Vectors, may_watch: bool
) -> checks.Watch | None:
    """Checks all indices now, unless the loops of `schedule` can do that along the way."""
    if isinstance(schedule.inner, Segments) and (
        watch := checks.watching_segments(start.code, start.scope, write, schedule.inner.fold)
    ):
        return watch
    is_stepwise = isinstance(schedule.inner, Steps)
    if may_watch and is_stepwise and loops_in(*write.guards) <= set(schedule.parallel):
        return checks.Watch(checks.strict_guards(write), checks.FaultFlag.new(start.code))
    checks.check_first(start.code, start.scope, write, start.machine)
    return None


def _start_from_base(write: Scatter, version: _Version, start: Vectors) -> str:
    """Copies the base into the result, or fills it, unless the schedule does that too."""
    assert write.base is not None
    word = "copy" if write.copies_base else "fill"
    if isinstance(version.schedule.inner, Sweep | Columns):
        return f"{word} and "
    [element] = loops = loops_over([size := product(write.shape)])
    copy = as_scatter(Gather(write.shape, loops, Access(write.base, element * write.copies_base)))
    scheduler = MoveScheduler(copy, (), start.machine)
    # What the steps are about to read again is better left in the cache.
    is_sparse = _SPARSE * estimate(write.iterations) < estimate(size)
    emit(copy, scheduler.large(is_sparse) if version.is_large else scheduler.small(), start)
    return f"{word}, then "
