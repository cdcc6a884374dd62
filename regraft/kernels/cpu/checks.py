"""Finding an index that is out of range, and raising the error for it.

Threads only sound an alarm. One thread then looks for the first bad index, so that the message
is the same on every run, and so that the error cannot be lost in the thread pool.
"""

from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.access import Access, Coordinate, Outside
from regraft.indexing.algebra import Loop, loops_in
from regraft.indexing.axes import axis_of
from regraft.indexing.operations import Scatter
from regraft.indexing.reference import OUT_OF_RANGE
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Code, Expr
from regraft.kernels.cpu.loops import count_of, nest, runs, workers
from regraft.kernels.cpu.machine import Machine, raise_error

_BYTES_PER_INDEX = 8


@dataclass(frozen=True)
class Alarm:
    """A flag that any thread may set."""

    flag: Buffer

    @staticmethod
    def new(code: Code) -> "Alarm":
        alarm = Alarm(code.local("alarm", "int32"))
        code.store(alarm.flag, 0, tirx.const(0, "int32"))
        return alarm

    def sound(self, code: Code, condition: Expr | None = None) -> None:
        heard = tirx.const(1, "int32") if condition is None else condition.astype("int32")
        code.store(self.flag, 0, heard if condition is None else self.flag[0] | heard)

    @property
    def has_sounded(self) -> Expr:
        return self.flag[0] != 0


def strict_guards(scatter: Scatter) -> list[Coordinate]:
    """The guards that can raise an error."""
    return [guard for guard in scatter.guards if guard.outside is not Outside.SKIP]


def once_checked(scatter: Scatter) -> Scatter:
    """`scatter` without the guards that hold whenever no error is raised."""

    def relaxed(access: Access) -> Access:
        kept = (guard for guard in access.guards if guard.outside is not Outside.FAULT)
        return replace(access, guards=tuple(kept))

    return scatter.map_accesses(relaxed)


def check_first(code: Code, scope: Scope, scatter: Scatter, machine: Machine) -> None:
    """Raise for the first bad index, if there is one, before anything is written."""
    guards = [guard for guard in strict_guards(scatter) if _loops_of(guard, scatter)]
    count = sum(count_of(scope, _loops_of(guard, scatter)) for guard in guards)
    alarm = Alarm.new(code)
    is_many = count * _BYTES_PER_INDEX >= machine.worth_threads if guards else tirx.const(False)
    for _ in code.provided(scope.value(scatter.iterations) > 0):
        for scans in code.either(is_many):
            if scans:
                _scan(code, scope, scatter, alarm)
            else:
                alarm.sound(code)
    report(code, scope, scatter, alarm)


def report(code: Code, scope: Scope, scatter: Scatter, alarm: Alarm) -> None:
    """Raise for the first bad index. The alarm never sounds in an empty nest."""
    strict = strict_guards(scatter)
    blamed = {guard: access for access in reversed(scatter.accesses) for guard in access.guards}
    with code.when(alarm.has_sounded):
        for guard in strict:
            axis = axis_of(guard, blamed[guard])
            form = OUT_OF_RANGE.format(index="%lld", axis=axis, size="%lld")
            with nest(code, scope, _loops_of(guard, scatter)) as at, code.when(at.is_fault(guard)):
                raise_error(code, "IndexError", form, at.value(guard.index), at.value(guard.size))


def _scan(code: Code, scope: Scope, scatter: Scatter, alarm: Alarm) -> None:
    """Without an early exit, these loops become vector code."""
    with workers(code) as worker:
        own = Alarm.new(code)
        for guard in strict_guards(scatter):
            loops = _loops_of(guard, scatter) or [Loop(len(scatter.loops), 1)]
            share = worker.share(count_of(scope, loops)).named(code, "share")
            with runs(code, scope, loops, share) as (outer, steps), steps.each(code, "i") as step:
                own.sound(code, outer.given({loops[-1]: step}).is_fault(guard))
        with code.when(own.has_sounded):
            alarm.sound(code)


def _loops_of(guard: Coordinate, scatter: Scatter) -> list[Loop]:
    used = loops_in(guard)
    return [loop for loop in scatter.loops if loop in used]
