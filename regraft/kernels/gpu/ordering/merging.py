"""A stable merge sort of integer keys, in which each thread moves one key to its rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.access import loops_over
from regraft.indexing.integers.algebra import Index, Loop
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.code import GpuCode, count_of, load

# Each launch merges this many runs. More would save launches and add searches.
_FAN_IN_BITS = 3
_FAN_IN = 2**_FAN_IN_BITS


@dataclass(frozen=True)
class Keyed:
    """Rows of `count` keys and their numbers, which lie in two arrays from `start` on."""

    keys: Buffer
    numbers: Buffer
    start: Expr
    count: Expr

    def row(self, number: Expr) -> "Keyed":
        return replace(self, start=self.start + number.astype(self.count.ty) * self.count)

    def key(self, position: Expr) -> Expr:
        return load(self.keys, self.start + position)

    def number(self, position: Expr) -> Expr:
        return load(self.numbers, self.start + position)

    def set(self, code: GpuCode, position: Expr, key: Expr, number: Expr) -> None:
        code.store(self.keys, self.start + position, key)
        code.store(self.numbers, self.start + position, number.astype(self.numbers.dtype))

    def first_not(
        self, code: GpuCode, is_before: Callable[[Expr], Expr], begin: Expr, end: Expr
    ) -> Expr:
        """A binary search of a sorted run for the first key of which `is_before` is false."""
        low, high = code.variable("low", begin), code.variable("high", end)
        with code.repeat_while(low.get() < high.get()):
            middle = code.let("middle", (low.get() + high.get()) >> 1)
            with code.when(is_before(code.let("key", self.key(middle)))):
                low.set(middle + 1)
            with code.otherwise():
                high.set(middle)
        return code.let("found", low.get())


def merge_sort(
    code: GpuCode,
    rows: Sequence[Loop],
    loops: Sequence[Loop],
    key: Callable[[Scope], Expr],
    key_type: str,
    kept: Index | None = None,
) -> Keyed:
    """Sorts the iterations of `loops` in each of `rows`, or only finds the first `kept`.

    The keys go from one half of the arrays into the other and back.
    """
    length, size = count_of(loops), count_of([*rows, *loops])
    dtype = code.scope.width(2 * _FAN_IN * size)
    count, half = (code.scope.value(each).astype(dtype) for each in (length, size))
    limit = None if kept in (None, length) else code.scope.value(kept or 0).astype(dtype)
    keys, numbers = code.array("keys", key_type, 2 * size), code.array("numbers", dtype, 2 * size)

    def after(merges: Expr) -> Keyed:
        return Keyed(keys, numbers, tirx.truncmod(merges, 2) * half, count)

    with code.each([*rows, *loops]) as piece:
        at, value = piece.number.astype(dtype), code.keep("key", key(piece.scope))
        number = tirx.truncmod(at, tirx.max(count, 1)) if rows else at
        after(tirx.IntImm(dtype, 0)).set(code, at, value, number)
    merges, nest = _merge_count(code, length).astype(dtype), loops_over([count_of(rows), length])
    with code.steps("merge", merges) as done, code.each(nest) as piece:
        row, position = (piece.scope.value(loop).astype(dtype) for loop in nest)
        run = tirx.IntImm(dtype, 1) << done * _FAN_IN_BITS
        with code.when(tirx.const(True) if limit is None else position & (run - 1) < limit):
            _merge(code, after(done).row(row), after(done + 1).row(row), position, run, limit)
    return after(merges)


def _merge_count(code: GpuCode, size: Index) -> Expr:
    runs = (2**bits for bits in range(0, 48, _FAN_IN_BITS))
    return sum(code.at_most(run + 1, size).astype("int32") for run in runs)


def _merge(
    code: GpuCode, source: Keyed, merged: Keyed, position: Expr, run: Expr, limit: Expr | None
) -> None:
    """Moves one key to its rank among `_FAN_IN` runs, each sorted as far as `limit`."""
    key = code.let("key", source.key(position))
    start, own_start = position & -(run * _FAN_IN), position & -run
    rank = code.variable("rank", start + position - own_start)
    with code.steps("other", tirx.IntImm(run.ty, _FAN_IN)) as other:
        begin = start + other * run
        end = tirx.min(begin + (run if limit is None else tirx.min(run, limit)), source.count)

        def is_before(theirs: Expr) -> Expr:
            """Equal keys come first only from earlier runs, which keeps the sort stable."""
            return tirx.any(theirs < key, tirx.all(tirx.EQ(theirs, key), begin < own_start))

        with code.when(tirx.all(tirx.NE(begin, own_start), begin < source.count)):
            rank.set(rank.get() + source.first_not(code, is_before, begin, end) - begin)
    merged.set(code, rank.get(), key, source.number(position))
