"""Kernels for LLVM targets.

A small job is one plain loop nest. A large one gets the strategy that `_strategy_for` picks. If
sizes are symbolic the kernel holds both, and chooses when it is called.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tvm import tirx
from tvm.target import Target

from regraft.indexing.access import Tensor, extents
from regraft.indexing.dependence import colliding_loops
from regraft.indexing.fusion.cost import best_product, cost
from regraft.indexing.fusion.pieces import pieces_of
from regraft.indexing.fusion.processor import Processor, costing_for
from regraft.indexing.integers.algebra import Loop, Symbol, loops_in, product, substitute
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, Operation, Scatter, as_scatter
from regraft.indexing.ordering import Ordering
from regraft.indexing.reference import Array
from regraft.kernels.addressing import Signature, all_of
from regraft.kernels.backend import Backend, NewConstant
from regraft.kernels.bodies import computing_indices
from regraft.kernels.code import Code
from regraft.kernels.cpu import checks
from regraft.kernels.cpu.fused.emitter import emit
from regraft.kernels.cpu.fused.instructions import Instructions
from regraft.kernels.cpu.fused.packing import Packer
from regraft.kernels.cpu.fused.vectors import Vectors
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.moves.direct import Direct, Watch
from regraft.kernels.cpu.moves.job import Job
from regraft.kernels.cpu.moves.sweep import Sweep
from regraft.kernels.cpu.moves.tiles import Tiles
from regraft.kernels.cpu.ordering import build_ordering
from regraft.kernels.cpu.schedules.choice import Scheduler
from regraft.kernels.cpu.schedules.tiling import Tile
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import with_support, wrapping_sum
from regraft.kernels.settings import Kernel, Settings

# What a core copies in a cycle, from its cache.
_BYTES_PER_CYCLE = 16
_FEW_ROWS = 16
_WIDE = 1024


class CpuBackend(Backend):
    has_dense_kernels = True
    grows_caches = True
    maps_weights = True

    @staticmethod
    def accepts(target: Target) -> bool:
        return bool(target.kind.name == "llvm")

    @property
    def processor(self) -> Processor:
        return _processor_of(Machine.of(self.target))

    def kernel(self, operation: Operation, settings: Settings) -> Kernel:
        return build(operation, self.target, settings)

    @property
    def runs_orderings(self) -> bool:
        return True

    def ordering_kernel(self, ordering: Ordering, settings: Settings) -> Kernel:
        return build(ordering, self.target, settings)

    def with_weights_packed(
        self, operation: Operation, weights: Mapping[Tensor, Array], constant: NewConstant
    ) -> Operation:
        if not isinstance(operation, Gather) or operation.is_move or not weights:
            return operation
        return Packer(weights, constant, Machine.of(self.target)).packed(operation)


def build(
    operation: Operation, target: Target, settings: Settings, machine: Machine | None = None
) -> Kernel:
    machine = machine or Machine.of(target)
    with costing_for(_processor_of(machine)):
        if isinstance(operation, Ordering):
            return build_ordering(operation, settings, machine)
        return _build_nest(operation, settings, machine)


def _processor_of(machine: Machine) -> Processor:
    tile = Tile.of(machine, "float32", rows := Symbol("rows"), _WIDE)
    return Processor(machine.lanes, (tile.rows, tile.columns), Tile.of_dots(machine, rows).rows)


def _build_nest(operation: Operation, settings: Settings, machine: Machine) -> Kernel:
    signature, code = Signature(operation, settings, any_alignment=True), StackCode()
    scatter = as_scatter(operation)
    raises = settings.bounds == "error" and bool(checks.strict_guards(scatter))
    checked = checks.once_checked(scatter) if raises else scatter
    scope = computing_indices(
        replace(signature.scope, wrapping_sum=wrapping_sum), Instructions(code)
    )
    start = Vectors(Instructions(code), scope, machine=machine, looks_ahead=True)
    if isinstance(operation, Gather) and (not operation.is_move or _rearranges(operation, start)):
        if raises:
            checks.check_first(code, scope, scatter, machine)
        strategy = _compute(replace(operation, body=checked.body), start)
    else:
        job = Job(checked, colliding_loops(scatter), scope, machine, settings.in_place)
        with _checking(code, scatter, job) if raises else nullcontext() as watch:
            strategy = _move(code, job, watch)
    return Kernel(signature.function(with_support(code.finish())), strategy)


def _rearranges(move: Gather, start: Vectors) -> bool:
    """Whether a large move would go element by element, though it can be done in vectors."""
    is_large = cost(move) * _BYTES_PER_CYCLE >= start.machine.worth_threads
    if not is_large or move.dtype.startswith("float8"):
        return False
    return len(pieces_of(move)) > 1 or Scheduler(move, start.machine, True).in_blocks() is not None


def _compute(gather: Gather, start: Vectors) -> str:
    is_large = cost(gather) * _BYTES_PER_CYCLE >= start.machine.worth_threads
    is_threaded = is_large or bool(gather.symbols)  # Two versions would double the compile time.
    code, scope, described = start.code, start.scope, []
    few = _with_fewest_rows(gather)
    pairs = zip(gather.loops, few.loops, strict=True)
    is_met = [
        tirx.EQ(scope.value(old.extent), scope.value(new.extent))
        for old, new in pairs
        if old != new
    ]
    for are_few in code.either(all_of(is_met) if is_met else tirx.const(False)):
        nest = few if are_few else gather
        schedule = Scheduler(nest, start.machine, is_threaded).best()
        for _ in code.provided(scope.value(gather.iterations) > 0):
            emit(nest, schedule, start.at(scope))
        described.append(str(schedule))
    return "; if each symbolic size of its rows is 1: ".join(reversed(described))


def _with_fewest_rows(gather: Gather) -> Gather:
    """A product as it is when a decoder takes one token. Tiles for many rows would be wasted."""
    new: dict[Loop, Loop] = {}
    for loop in plan.product.rows if (plan := best_product(gather)) else ():
        extent = substitute(loop.extent, lambda atom: 1 if isinstance(atom, Symbol) else None)
        if isinstance(extent, int) and extent > 0:
            new[loop] = Loop(loop.position, extent)
    if not new or estimate(product(extents(new.values()))) > _FEW_ROWS:
        return gather
    return gather.reindexed([new.get(loop, loop) for loop in gather.loops], new)


def _move(code: Code, job: Job, watch: Watch | None) -> str:
    described = []
    for is_large in code.either(job.cost >= job.machine.worth_threads):
        strategy = _strategy_for(job, is_large, watch)
        strategy.emit(code)
        described.append(str(strategy))
    return "; if small: ".join(described)


def _strategy_for(job: Job, is_large: bool, watch: Watch | None) -> Sweep | Tiles | Direct:
    return (_one_pass(job) if is_large else None) or Direct(job, is_large, watch)


def _one_pass(job: Job) -> Sweep | Tiles | None:
    """A way to write the base and the updates together, if the job has both and allows it."""
    return (Sweep.of(job) or Tiles.of(job)) if job.starts_from_base else None


@contextmanager
def _checking(code: Code, scatter: Scatter, job: Job) -> Iterator[Watch | None]:
    """A new result is thrown away after an error, so `Direct` may check its steps as it goes."""
    if job.in_place or _one_pass(job) or not loops_in(*scatter.guards) <= set(job.steps):
        checks.check_first(code, job.scope, scatter, job.machine)
        yield None
    else:
        watch = Watch(checks.strict_guards(scatter), checks.FaultFlag.new(code))
        yield watch
        checks.report(code, job.scope, scatter, watch.flag)
