"""A stable counting sort, on one thread or shared among several."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tvm import tirx

from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.cpu.loops import Worker
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.scratch import Array, Scratch, Variable
from regraft.kernels.cpu.threads import THREAD_COUNT


@dataclass(frozen=True)
class Team:
    """The threads that go through the phases of one job together."""

    code: Code
    size: Expr

    @staticmethod
    def alone(code: Code) -> "Team":
        return Team(code, int64(1))

    @staticmethod
    def of_at_most(code: Code, most: Expr) -> "Team":
        if isinstance(most, tirx.IntImm) and most.value <= 1:
            return Team.alone(code)
        threads = code.let("threads", tirx.call_packed(THREAD_COUNT).astype("int64"))
        return Team(code, code.let("team", tirx.max(tirx.min(threads, most), int64(1))))

    @property
    def is_alone(self) -> bool:
        return isinstance(self.size, tirx.IntImm)

    @contextmanager
    def phase(self) -> Iterator[Worker]:
        """Runs the body once for each member, and waits for them all."""
        if self.is_alone:
            yield Worker(int64(0), self.size)
            return
        with self.code.loop("member", self.size, tirx.ForKind.PARALLEL) as number:
            yield Worker(number, self.size)

    @contextmanager
    def each(self, count: Expr) -> Iterator[Expr]:
        """A phase that shares out the numbers below `count`."""
        with self.phase() as worker, self.share(worker, count) as item:
            yield item

    @contextmanager
    def others(self) -> Iterator[Worker]:
        """A loop, on the calling thread, over the members after the first."""
        with self.code.loop("member", self.size - 1) as number:
            yield Worker(number + 1, self.size)

    def share(self, worker: Worker, count: Expr) -> AbstractContextManager[Expr]:
        """A loop over one member's range of the numbers below `count`."""
        return worker.share(count).named(self.code, "share").each(self.code, "item")


@dataclass(frozen=True)
class Counters:
    """One counter for each bucket and each member of a team, which takes a range of the items."""

    team: Team
    table: Array
    stride: Expr

    @staticmethod
    def new(team: Team, scratch: Scratch, buckets: Expr | int, dtype: str) -> "Counters":
        stride = team.code.let("stride", int64(buckets) + LINE)  # No two members share a line.
        return Counters(team, scratch.array("counters", dtype, team.size * stride), stride)

    def count(self, items: Expr, buckets: Expr, bucket_of: Callable[[Expr], Expr]) -> None:
        code = self.team.code
        with self.team.phase() as worker:
            own = self._of(worker.number)
            with code.loop("bucket", buckets) as bucket:
                own[bucket] = 0
            with self.team.share(worker, items) as item:
                bucket = code.let("bucket", bucket_of(item))
                own[bucket] += 1

    def accumulate(self, buckets: Expr, starts: Array | None = None) -> None:
        """Turns each count into the place of its first item, and notes where buckets start."""
        code = self.team.code
        total = Variable(code, "total", tirx.const(0, self.table.dtype))
        with code.loop("bucket", buckets) as bucket:
            if starts is not None:
                starts[bucket] = total.value
            with code.loop("member", self.team.size) as member:
                own = self._of(member)
                count = code.let("count", own[bucket])
                own[bucket] = total.value
                total.value += count

    def deal(self, items: Expr, entry: Callable[[Expr], tuple[Expr, Expr]], into: Array) -> None:
        """Puts each item in its place. `entry` gives its bucket, and what to store."""
        code = self.team.code
        with self.team.phase() as worker:
            own = self._of(worker.number)
            with self.team.share(worker, items) as item:
                bucket, stored = (code.let("entry", each) for each in entry(item))
                place = code.let("place", own[bucket])
                own[bucket] = place + 1
                into[place] = stored

    def _of(self, member: Expr) -> Array:
        return self.table.after(member * self.stride)
