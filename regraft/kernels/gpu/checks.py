"""Bounds checks on the device. They fill in a fault record, which the host reads later.

A thread that meets a bad index searches for the first one, so the message is the CPU's. All
such threads store the same numbers, so they need no atomics.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.access import Coordinate, Outside
from regraft.indexing.integers.algebra import Index, Loop, loops_in, outermost_first, total
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.operations import Gather, Operation
from regraft.indexing.reference import fault_message
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Expr
from regraft.kernels.gpu.code import GpuCode, Thread, Variable, count_of, divide_up
from regraft.kernels.gpu.record import Record
from regraft.kernels.gpu.widths import width
from regraft.kernels.settings import Settings

# Up to this many indices, testing them all in every thread costs less than another launch.
_FEW = 8


@dataclass(frozen=True)
class Check:
    guard: Coordinate
    message: str
    """With a `%lld` for the index and another for the size."""

    @property
    def loops(self) -> list[Loop]:
        return outermost_first(loops_in(self.guard))

    @property
    def count(self) -> Index:
        return count_of(self.loops)


def checks_of(operation: Operation, settings: Settings) -> list[Check]:
    """The guards that can raise, in the order in which the CPU tries them."""
    checks: dict[Coordinate, Check] = {}
    for access in operation.accesses if settings.bounds == "error" else ():
        for guard in access.guards:
            if guard.outside is not Outside.SKIP and guard not in checks:
                checks[guard] = Check(guard, fault_message(guard, access, "%lld", "%lld"))
    return list(checks.values())


def _count(checks: Sequence[Check]) -> Index:
    return total(each.count for each in checks)


@contextmanager
def checking(
    code: GpuCode, operation: Operation, settings: Settings, record: Record
) -> Iterator[None]:
    """Adds the checks of `operation` to the launches inside, or runs them first.

    A write in place does nothing once `record` holds a fault, its own or an earlier kernel's.
    """
    checker = _Checker(code, checks_of(operation, settings), record)
    if isinstance(operation, Gather):  # One launch, which reads zero for a bad index.
        with code.around_launches(checker.sharing_checks):
            yield
    elif settings.in_place and at_most(_count(checker.checks), _FEW):
        with code.around_launches(lambda _: checker.if_all_pass()):
            yield
    else:
        checker.launch(operation)
        if settings.in_place:
            with code.around_launches(lambda _: code.when(record.is_clear)):
                yield
        else:
            yield


@dataclass(frozen=True)
class _Checker:
    code: GpuCode
    checks: Sequence[Check]
    record: Record

    def launch(self, operation: Operation) -> None:
        """One launch for all checks, with a thread for each index."""
        code = self.code
        if self.checks:
            tiles = code.scope.value(divide_up(_count(self.checks), code.limits.threads))
            blocks = tirx.max(tiles, 1)
            with code.unless_empty(operation.iterations), code.launch_blocks(blocks) as thread:
                self._share(thread)

    @contextmanager
    def sharing_checks(self, thread: Thread) -> Iterator[None]:
        if self.checks:
            self._share(thread)
        yield

    def if_all_pass(self) -> AbstractContextManager[None]:
        """Has each thread test every index, and run the body only if there is no fault."""
        code, has_failed = self.code, self._flag()
        for check in self.checks:
            with code.steps("probe", code.scope.value(check.count)) as number:
                self._probe(check, number, has_failed)
        self._search_if(has_failed)
        return code.when(tirx.all(tirx.EQ(has_failed.get(), 0), self.record.is_clear))

    def _share(self, thread: Thread) -> None:
        """Has each block test one range of the indices, as a rule those that it is about to use."""
        code, has_failed, threads = self.code, self._flag(), self.code.limits.threads
        for check in self.checks:
            is_narrow = width(2 * check.count) == str(thread.block.ty.dtype) == "int32"
            dtype = "int32" if is_narrow else "int64"
            count, rank = code.scope.value(check.count).astype(dtype), thread.rank.astype(dtype)
            block, blocks = thread.block.astype(dtype), thread.blocks.astype(dtype)
            tiles = tirx.truncdiv(count + (threads - 1), threads)
            turns = code.keep("turns", tirx.truncdiv(tiles + blocks - 1, tirx.max(blocks, 1)))
            with code.steps("turn", turns) as turn:
                tile = code.keep("tile", block * turns + turn)
                with code.when(tile < tiles):
                    number = code.keep("probe", tile * threads + rank)
                    with code.when(number < count):
                        self._probe(check, number, has_failed)
        self._search_if(has_failed)

    def _flag(self) -> Variable:
        return self.code.variable("has_failed", tirx.const(0, "int32"))

    def _probe(self, check: Check, number: Expr, has_failed: Variable) -> None:
        with self.code.when(self._at(check, number).is_fault(check.guard)):
            has_failed.set(tirx.const(1, "int32"))

    def _search_if(self, has_failed: Variable) -> None:
        """Records the first bad index, unless there is a fault already."""
        code, record = self.code, self.record
        if not self.checks:
            return
        with code.when(has_failed.get() > 0):
            for check in self.checks:
                count = code.scope.value(check.count)
                number = code.variable("number", tirx.const(0, count.ty))
                with code.repeat_while(tirx.all(number.get() < count, record.is_clear)):
                    at, guard = self._at(check, code.let("number", number.get())), check.guard
                    with code.when(at.is_fault(guard)):
                        record.store(
                            code, check.message, at.value(guard.index), at.value(guard.size)
                        )
                    number.set(number.get() + 1)

    def _at(self, check: Check, number: Expr) -> Scope:
        scope = self.code.scope
        return self.code.at(scope, check.loops, number.astype(scope.width(check.count)))
