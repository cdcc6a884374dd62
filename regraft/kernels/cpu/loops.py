"""Running a part of a loop nest, and sharing out the parts among threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.access import extents
from regraft.indexing.integers.algebra import Loop, product
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.cpu.threads import THREAD_COUNT


def quotient(size: Expr, divisor: Expr | int) -> Expr:
    """For sizes, which are never negative. A divisor is zero only if the answer goes unused."""
    return tirx.truncdiv(size, tirx.max(int64(divisor), int64(1)))


def blocks(size: Expr, block: Expr | int) -> Expr:
    """How many blocks it takes to cover `size`."""
    return quotient(size + block - 1, block)


def choice(condition: Expr, then: Expr | int, otherwise: Expr | int) -> Expr:
    if isinstance(condition, tirx.IntImm):
        return int64(then if condition.value else otherwise)
    return tirx.Select(condition, int64(then), int64(otherwise))


@dataclass(frozen=True)
class Span:
    """The numbers from `begin` up to `end`, if there are any."""

    begin: Expr
    end: Expr

    @staticmethod
    def below(end: Expr | int) -> "Span":
        return Span(int64(0), int64(end))

    @property
    def length(self) -> Expr:
        return self.end - self.begin

    def within(self, other: "Span") -> "Span":
        return Span(tirx.max(self.begin, other.begin), tirx.min(self.end, other.end))

    def named(self, code: Code, name: str) -> "Span":
        return Span(code.let(f"{name}_begin", self.begin), code.let(f"{name}_end", self.end))

    @contextmanager
    def each(self, code: Code, name: str) -> Iterator[Expr]:
        with code.loop(name, self.length) as counter:
            yield self.begin + counter

    @contextmanager
    def in_blocks(self, code: Code, name: str, size: Expr | int) -> Iterator["Span"]:
        with code.loop(name, blocks(self.length, size)) as block:
            begin = self.begin + block * size
            yield Span(begin, tirx.min(begin + size, self.end)).named(code, name)


@dataclass(frozen=True)
class Worker:
    """Thread `number` of `count`."""

    number: Expr
    count: Expr

    @property
    def is_alone(self) -> bool:
        return isinstance(self.count, tirx.IntImm)

    def share(self, size: Expr, unit: Expr | int = 1) -> Span:
        """This thread's part of `size` things. Parts begin at multiples of `unit`."""
        if self.is_alone:
            return Span.below(size)
        units = blocks(size, unit)
        begin, end = (quotient(units * (self.number + at), self.count) * unit for at in (0, 1))
        return Span(begin, tirx.min(end, size))

    def split(self, code: Code, condition: Expr) -> tuple["Worker", "Worker"]:
        """Two ways to share. `condition` picks the first; in the other, a thread takes all."""

        def either(first: Worker, second: Worker) -> Worker:
            number = code.let("number", choice(condition, first.number, second.number))
            return Worker(number, code.let("count", choice(condition, first.count, second.count)))

        return either(self, _ALONE), either(_ALONE, self)


_ALONE = Worker(int64(0), int64(1))


@contextmanager
def workers(code: Code, threaded: bool = True) -> Iterator[Worker]:
    """Run the body once on each thread, however many there are at run time."""
    if not threaded:
        yield _ALONE
        return
    count = code.let("threads", tirx.call_packed(THREAD_COUNT).astype("int64"))
    with code.loop("thread", count, tirx.ForKind.PARALLEL) as number:
        yield Worker(number, count)


def count_of(scope: Scope, loops: Sequence[Loop]) -> Expr:
    return scope.value(product(extents(loops)))


def at_iteration(code: Code, scope: Scope, loops: Sequence[Loop], number: Expr) -> Scope:
    """`scope` with the counters of `loops` in their iteration `number`."""
    counters = {}
    for loop in reversed(loops[1:]):
        extent = scope.value(loop.extent)
        outer = code.let("outer", quotient(number, extent))
        counters[loop], number = code.let(str(loop), number - outer * extent), outer
    return scope.given([*counters.items(), *((loop, number) for loop in loops[:1])])


@contextmanager
def nest(code: Code, scope: Scope, loops: Sequence[Loop]) -> Iterator[Scope]:
    """Every iteration of `loops`, in order."""
    if not loops:
        yield scope
        return
    with (
        code.loop(str(loops[0]), scope.value(loops[0].extent)) as counter,
        nest(code, scope.given({loops[0]: counter}), loops[1:]) as inner,
    ):
        yield inner


@contextmanager
def runs(
    code: Code, scope: Scope, loops: Sequence[Loop], iterations: Span | None
) -> Iterator[tuple[Scope, Span]]:
    """Some consecutive `iterations` of `loops`, or all of them, as runs of the innermost loop.

    The scope of a run knows the counters of the other loops.
    """
    *outer, inner = loops
    whole = Span.below(scope.value(inner.extent))
    if iterations is None:
        with nest(code, scope, outer) as known:
            yield known, whole
    elif not outer:
        yield scope, iterations
    else:
        touched = Span(quotient(iterations.begin, whole.end), blocks(iterations.end, whole.end))
        with touched.named(code, "runs").each(code, "run") as run:
            left = Span(iterations.begin - run * whole.end, iterations.end - run * whole.end)
            yield at_iteration(code, scope, outer, run), left.within(whole).named(code, "steps")
