"""Finding an index that is out of range, and raising the error for it.

Threads only set a flag. One thread then looks for the first bad index, so that the message
is the same on every run, and so that the error cannot be lost in the thread pool.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.access import Access, Coordinate, Outside
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    linear_form,
    loops_in,
    outermost_first,
    substitute,
)
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.operations import Scatter
from regraft.indexing.reference import fault_message
from regraft.indexing.scalars import Fold, folds_in, integer
from regraft.kernels.addressing import Scope, any_of
from regraft.kernels.code import Buffer, Code, Expr, int64
from regraft.kernels.cpu.loops import Span, Worker, choice, count_of, nest, runs, workers
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.support import raise_error

_BYTES_PER_INDEX = 8


@dataclass(frozen=True)
class FaultFlag:
    """A flag that any thread may set."""

    memory: Buffer

    @staticmethod
    def new(code: Code) -> "FaultFlag":
        flag = FaultFlag(code.local("flag", "int32"))
        code.store(flag.memory, 0, tirx.const(0, "int32"))
        return flag

    def set(self, code: Code) -> None:
        code.store(self.memory, 0, tirx.const(1, "int32"))

    def set_if(self, code: Code, condition: Expr) -> None:
        """Has no branch, and so is safe only for a flag that one thread keeps to itself."""
        code.store(self.memory, 0, self.memory[0] | condition.astype("int32"))

    @property
    def is_set(self) -> Expr:
        return self.memory[0] != 0


@dataclass(frozen=True)
class Watch:
    """Guards that are checked along the way, which saves reading the indices twice."""

    guards: Sequence[Coordinate]
    flag: FaultFlag

    def unless_faulty(self, code: Code, scope: Scope) -> AbstractContextManager[None]:
        with code.when(any_of(map(scope.is_fault, self.guards))):
            self.flag.set(code)
        return code.otherwise()

    def with_faults_at_zero(self, code: Code, scope: Scope) -> Scope:
        """`scope`, in which a bad index sets the flag and reads at 0. No axis may be empty."""
        positions = []
        for guard in self.guards:
            position = code.let("position", scope.value(guard).astype("int64"))
            is_fault = code.let("is_fault", scope.given({guard: position}).is_fault(guard))
            with code.when(is_fault):
                self.flag.set(code)
            positions.append((guard, code.let("safe", choice(is_fault, 0, position))))
        return scope.given(positions)


def strict_guards(scatter: Scatter) -> list[Coordinate]:
    """The guards that can raise an error."""
    return [guard for guard in scatter.guards if guard.outside is not Outside.SKIP]


def _window_guards(scatter: Scatter) -> list[Coordinate]:
    """The guards that follow the innermost loop in a straight line, as in `x[start + i]`."""
    return [
        guard
        for guard in scatter.guards
        if guard.outside is Outside.FAULT and set(scatter.loops[-1:]) & _linear_loops(guard)
    ]


def once_checked(scatter: Scatter) -> Scatter:
    """`scatter` as it is when no error is raised. Its windows become rows again."""
    windows = _window_guards(scatter)

    def unguarded(atom: Atom) -> Index | None:
        return atom.index if isinstance(atom, Coordinate) and atom in windows else None

    def relaxed(access: Access) -> Access:
        kept = (guard for guard in access.guards if guard.outside is not Outside.FAULT)
        return Access(access.tensor, substitute(access.offset, unguarded), tuple(kept))

    return scatter.map_accesses(relaxed)


def check_first(code: Code, scope: Scope, scatter: Scatter, machine: Machine) -> None:
    """Raise for the first bad index, if there is one, before anything is written."""
    guards, flag = strict_guards(scatter), FaultFlag.new(code)
    count = sum(count_of(scope, [*_probes(guard).values()]) for guard in guards)
    for _ in code.provided(scope.value(scatter.iterations) > 0):
        for is_many in code.either(count * _BYTES_PER_INDEX >= machine.worth_threads):
            with workers(code, is_many) as worker:
                own = FaultFlag.new(code)
                for guard in guards:
                    _scan(code, scope, guard, worker, own)
                with code.when(own.is_set):
                    flag.set(code)
    report(code, scope, scatter, flag)


def watching_segments(code: Code, scope: Scope, scatter: Scatter, fold: Fold) -> Watch | None:
    """A watch by which `fold` checks each index as it reads it, or None if it cannot.

    Each segment has to begin where the one before it ends. Only the items before the first and
    after the last are then never read, and this emits their checks.
    """
    guards, (begin, end) = strict_guards(scatter), fold.bounds
    if (
        not isinstance(begin, Access)
        or begin != integer(begin.offset)
        or len(begin.free_loops) != 1
    ):
        return None
    [row] = begin.free_loops
    is_chain = begin.at_iteration({row: row + 1}) == end and scatter.body.height == 1
    # A fold without bounds may run in vectors, where nothing watches its items.
    are_stepwise = all(isinstance(x, Fold) and x.bounds for x in folds_in(scatter.body))
    if not is_chain or not are_stepwise or not all(_is_on_items(guard, fold) for guard in guards):
        return None
    watch, extent = Watch(guards, FaultFlag.new(code)), scope.value(fold.loop.extent)
    for _ in code.provided(scope.value(scatter.iterations) > 0):
        edges = (scope.value(begin.at_iteration({row: at}).offset) for at in (0, row.extent))
        first, last = (code.let("edge", tirx.max(tirx.min(x, extent), int64(0))) for x in edges)
        for outside in (Span(int64(0), first), Span(last, extent)):
            with outside.each(code, "item") as item:
                watch.with_faults_at_zero(code, scope.given({fold.loop: item}))
    return watch


def _is_on_items(guard: Coordinate, fold: Fold) -> bool:
    is_plain = guard.outside is Outside.FAULT and at_most(1, guard.size)
    return is_plain and loops_in(guard) == {fold.loop}


def report(code: Code, scope: Scope, scatter: Scatter, flag: FaultFlag) -> None:
    """Raise for the first bad index. The flag is never set in an empty nest."""
    blamed = {guard: access for access in reversed(scatter.accesses) for guard in access.guards}
    with code.when(flag.is_set):
        for guard in strict_guards(scatter):
            form = fault_message(guard, blamed[guard], "%lld", "%lld")
            with nest(code, scope, _loops_of(guard)) as at, code.when(at.is_fault(guard)):
                raise_error(code, "IndexError", form, at.value(guard.index), at.value(guard.size))


def _scan(code: Code, scope: Scope, guard: Coordinate, worker: Worker, flag: FaultFlag) -> None:
    """Without an early exit, this loop becomes vector code."""
    probes = _probes(guard)
    loops = [*probes.values()] or [Loop(0, 1)]
    share = worker.share(count_of(scope, loops)).named(code, "share")
    with runs(code, scope, loops, share) as (outer, steps), steps.each(code, "probe") as step:
        at = outer.given({loops[-1]: step})
        ends = {loop: end * (loop.extent - 1) for loop, end in probes.items() if end != loop}
        at = at.given({loop: at.value(counter) for loop, counter in ends.items()})
        flag.set_if(code, at.is_fault(guard))


def _probes(guard: Coordinate) -> dict[Loop, Loop]:
    """The loop to run for each that `guard` depends on. A straight line is tried at its ends."""
    linear = _linear_loops(guard)
    return {loop: replace(loop, extent=2) if loop in linear else loop for loop in _loops_of(guard)}


def _linear_loops(guard: Coordinate) -> set[Loop]:
    parts = linear_form(guard.index)[0]
    others = loops_in(guard.size, *(part for part in parts if not isinstance(part, Loop)))
    return set() if guard.wraps else loops_in(guard) - others


def _loops_of(guard: Coordinate) -> list[Loop]:
    return outermost_first(loops_in(guard))
