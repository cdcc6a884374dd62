"""Collisions resolved in index order, without atomics: bit for bit what NumPy gives."""

from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.access import loops_over
from regraft.indexing.algebra import Index
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.collisions import Collisions
from regraft.kernels.gpu.program import Program, count_of, load
from regraft.kernels.gpu.pushing import write_alone
from regraft.kernels.gpu.vectors import Vectors, by_alignment, row_sizes

# Each launch of the sort merges so many runs. More would save launches and add searches.
_FAN_IN = 8
_FAN_IN_BITS = 3


def in_order(program: Program, collisions: Collisions) -> str:
    limits = program.limits
    independent = count_of(collisions.groups + collisions.windows)
    is_parallel_enough = tirx.any(
        program.at_most(count_of(collisions.rivals), limits.serial_steps),
        program.at_most(limits.resident_threads, independent),
    )
    return program.choose(
        is_parallel_enough,
        lambda: one_by_one(program, collisions),
        lambda: _sort_and_fold(program, collisions),
    )


def one_by_one(program: Program, collisions: Collisions) -> str:
    """One launch, in which each thread goes through all the rivals of its own columns."""
    scatter, rivals = collisions.scatter, collisions.rivals
    loops = [loop for loop in scatter.loops if loop not in rivals]

    def launch(lanes: int) -> None:
        vectors, count = Vectors(program, loops, lanes), program.scope.value(count_of(rivals))
        with program.each(loops, lanes) as piece, program.steps("rival", count) as rival:
            scope = program.with_indices(program.at(piece.scope, rivals, rival), scatter.indices)
            with program.when(scope.is_valid(scatter.target)):
                operands = vectors.read_operands(scope, scatter, tirx.const(True))
                write_alone(vectors, scope, scatter, vectors.product(operands))

    return f"indices taken in order, {by_alignment(program, row_sizes(scatter, loops), launch)}"


@dataclass(frozen=True)
class _Points:
    """`count` points and their keys, which lie in two arrays from `start` on."""

    keys: Buffer
    numbers: Buffer
    start: Expr
    count: Expr

    def key(self, position: Expr) -> Expr:
        return load(self.keys, self.start + position)

    def number(self, position: Expr) -> Expr:
        return load(self.numbers, self.start + position)

    def set(self, program: Program, position: Expr, key: Expr, number: Expr) -> None:
        program.store(self.keys, self.start + position, key)
        program.store(self.numbers, self.start + position, number.astype(self.numbers.dtype))

    def first_above(self, program: Program, key: Expr, begin: Expr, end: Expr) -> Expr:
        """Where the keys exceed `key`, within a sorted run."""
        low, high = program.variable("low", begin), program.variable("high", end)
        with program.repeat_while(low.get() < high.get()):
            middle = program.let("middle", (low.get() + high.get()) >> 1)
            with program.when(self.key(middle) <= key):
                low.set(middle + 1)
            with program.otherwise():
                high.set(middle)
        return program.let("found", low.get())


def _sort_and_fold(program: Program, collisions: Collisions) -> str:
    """Sort the points by row. The first point of each row then folds all of them into it."""
    scatter = collisions.scatter
    loops = (*collisions.points, *collisions.windows)

    def fold(lanes: int) -> None:
        vectors = Vectors(program, loops, lanes)
        with program.each(loops, lanes) as piece:
            first = piece.scope.value(collisions.point).astype(points.count.ty)
            key = program.let("key", points.key(first))
            is_first = tirx.any(first <= 0, points.key(tirx.max(first - 1, 0)) < key)
            with program.when(tirx.all(key >= 0, is_first)):
                end = points.first_above(program, key, first + 1, points.count)
                row, total = (
                    program.at(piece.scope, collisions.points, points.number(first)),
                    vectors.new(),
                )
                row = program.with_indices(row, scatter.target.indices)
                vectors.load(row, scatter.target, total)
                with program.steps("rival", end - first) as rival:
                    point = program.let("point", points.number(first + rival))
                    scope = program.at(piece.scope, collisions.points, point)
                    scope = program.with_indices(scope, scatter.indices)
                    operands = vectors.read_operands(scope, scatter, tirx.const(True))
                    vectors.combine(scatter.reduction, total, vectors.product(operands))
                vectors.store(row, scatter.target, total)

    with program.unless_empty(scatter.iterations):
        points = _sorted_points(program, collisions)
        moved = by_alignment(
            program, row_sizes(scatter, loops) if collisions.windows else [1], fold
        )
    return f"indices sorted, {moved}"


def _sorted_points(program: Program, collisions: Collisions) -> _Points:
    """A stable merge sort, from one half of the arrays into the other and back."""
    size = collisions.point_count
    dtype = program.scope.width(2 * _FAN_IN * size)
    count = program.scope.value(size).astype(dtype)
    keys = program.array("keys", collisions.key_type, 2 * size)
    numbers = program.array("numbers", dtype, 2 * size)

    def after(merges: Expr) -> _Points:
        return _Points(keys, numbers, tirx.truncmod(merges, 2) * count, count)

    with program.each(collisions.points) as piece:
        key = program.keep("key", collisions.key(program, piece.scope))
        after(tirx.IntImm(dtype, 0)).set(program, piece.number, key, piece.number)
    merges = _merge_count(program, size).astype(dtype)
    with program.steps("merge", merges) as done, program.each(loops_over([size])) as piece:
        run = tirx.IntImm(dtype, 1) << done * _FAN_IN_BITS
        _merge(program, after(done), after(done + 1), piece.number.astype(dtype), run)
    return after(merges)


def _merge_count(program: Program, size: Index) -> Expr:
    runs = (2**bits for bits in range(0, 48, _FAN_IN_BITS))
    return sum(program.at_most(run + 1, size).astype("int32") for run in runs)


def _merge(program: Program, source: _Points, merged: _Points, position: Expr, run: Expr) -> None:
    """Move one point to its rank among `_FAN_IN` sorted runs."""
    key = program.let("key", source.key(position))
    start = position & -(run * _FAN_IN)
    own_start = position & -run
    rank = program.variable("rank", start + position - own_start)
    with program.steps("other", tirx.IntImm(run.ty, _FAN_IN)) as other:
        begin = start + other * run
        with program.when(tirx.all(tirx.NE(begin, own_start), begin < source.count)):
            # Equal keys come first only from earlier runs, which keeps the sort stable.
            bound = program.let("bound", tirx.Select(begin < own_start, key, key - 1))
            end = tirx.min(begin + run, source.count)
            rank.set(rank.get() + source.first_above(program, bound, begin, end) - begin)
    merged.set(program, rank.get(), key, source.number(position))
